"""The journal of one in-place patch, and the steps that commit it and roll it back.

`MODEL.undo/1`, `MODEL.undo/2` and so on each hold one journal:

    pending.json   what will be done; renamed to applied.json once all of it is
    saved.bin      the values that are overwritten
    new/           files that will join the model
    old/           files that have left it

A commit is a list of renames, then overwriting tensors, then a second list of renames. Between the two lists the
config and the weights are missing or under other names, so nothing can load the model. A rollback is the exact reverse.
It can start from any point, is idempotent, and makes no file larger.
"""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath

from patchkit.checkpoint.disk import flush_path, flush_periodically
from patchkit.checkpoint.file_layout import CARD_FILE, CONFIG_FILE, HIDDEN_SUFFIX, PENDING_FILE
from patchkit.checkpoint.parallel import map_in_parallel
from patchkit.checkpoint.reader import Location, read_tensor_locations
from patchkit.checkpoint.undo import Region, iterate_restored_blocks
from patchkit.errors import InvalidInput, Refused, format_truncated_list
from patchkit.storage.digests import digest_chunks, digest_file, digest_json
from patchkit.storage.json_files import read_json, write_json

APPLIED_FILE = "applied.json"
SAVED_FILE = "saved.bin"
NEW_DIRECTORY = "new"
OLD_DIRECTORY = "old"
_VERSION = 1


@dataclass(frozen=True)
class Journal:
    """All names are relative to the model's directory."""

    patches: list[dict[str, str]]  # The id and label of each.
    stale: list[str]  # Moved to old/.
    replaced: dict[str, str]  # Moved to old/ and replaced by a file from new/, which has this digest.
    added: dict[str, str]  # Moved in from new/.
    hidden: list[str]  # Renamed for the duration.
    regions: list[Region]
    saved: str  # The digest of saved.bin.

    def write(self, entry: Path) -> None:
        body = asdict(self)
        write_json(entry / PENDING_FILE, {"version": _VERSION, "digest": digest_json(body), "journal": body})

    @classmethod
    def read(cls, entry: Path) -> "Journal":
        path = entry / (PENDING_FILE if is_pending(entry) else APPLIED_FILE)
        match read_json(path):
            case {"version": version, "digest": expected, "journal": dict(body)} if (
                version == _VERSION and digest_json(body) == expected
            ):
                regions = [Region(**region) for region in body.pop("regions")]
                journal = cls(**body, regions=regions)
                files = (region.file for region in journal.regions)
                names = (*journal.stale, *journal.replaced, *journal.added, *journal.hidden, *files)
                if all(map(_is_contained_path, names)):
                    return journal
        raise InvalidInput(f"{path} is damaged, or comes from a newer patchkit. The model was left as it is.")

    def list_renames(self, model: Path, entry: Path) -> tuple[list[tuple[Path, Path]], list[tuple[Path, Path]]]:
        """Return the renames before and after overwriting. The config is removed first and restored last."""
        hidden = {name: model / f"{name}{HIDDEN_SUFFIX}" for name in self.hidden}
        removals = hidden | {name: entry / OLD_DIRECTORY / name for name in self.replaced}
        additions = {name: entry / NEW_DIRECTORY / name for name in (*self.added, *self.replaced)} | hidden
        # Stale copies are moved first, or a loader that missed the weights would fall back on them.
        before = [(model / name, entry / OLD_DIRECTORY / name) for name in self.stale]
        before += [(model / name, removals[name]) for name in sorted(removals, key=lambda name: name != CONFIG_FILE)]
        after = [(additions[name], model / name) for name in sorted(additions, key=lambda name: name == CONFIG_FILE)]
        return before, after


def is_pending(entry: Path) -> bool:
    return (entry / PENDING_FILE).exists()


def commit_journal(journal: Journal, model: Path, entry: Path, overwrite: Callable[[], object]) -> None:
    before, after = journal.list_renames(model, entry)
    for source, target in before:
        _rename(source, target)
    with flush_periodically(_list_overwritten_files(journal, model)):
        overwrite()
    for source, target in after:
        _rename(source, target)
    _rename(entry / PENDING_FILE, entry / APPLIED_FILE)


def roll_back_journal(journal: Journal, model: Path, entry: Path) -> None:
    """Restore the model from any point, and delete the journal. Nothing is touched unless all can be restored."""
    _require_restorable(journal, model, entry)
    if not is_pending(entry):
        _rename(entry / APPLIED_FILE, entry / PENDING_FILE)
    before, after = journal.list_renames(model, entry)
    _reverse_renames(after)

    def restore_region(item: tuple[Region, Location, int]) -> None:
        region, location, start = item
        with location.path.open("r+b") as file:
            file.seek(location.start)
            file.writelines(iterate_restored_blocks(region, location, entry / SAVED_FILE, start))

    with flush_periodically(_list_overwritten_files(journal, model)):
        map_in_parallel(restore_region, _locate_regions(journal, model), "Restoring")
    _reverse_renames(before)
    discarded = entry.with_name(f".{entry.name}.partial")
    _rename(entry, discarded)
    shutil.rmtree(discarded)


def _is_contained_path(name: str) -> bool:
    """Journals exist only on POSIX systems, where a backup's name can contain a colon or a backslash."""
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def _require_restorable(journal: Journal, model: Path, entry: Path) -> None:
    if digest_file(entry / SAVED_FILE) != journal.saved:
        raise InvalidInput(f"{entry / SAVED_FILE} is damaged, so the model cannot be reverted. It was left as it is.")
    is_incomplete = is_pending(entry)

    def has_changed(item: tuple[Region, Location, int]) -> bool:
        region, location, start = item
        is_patched = is_incomplete or location.compute_info().digest == region.after
        return (
            not is_patched
            or digest_chunks(iterate_restored_blocks(region, location, entry / SAVED_FILE, start)) != region.before
        )

    located_regions = _locate_regions(journal, model)
    flags = map_in_parallel(has_changed, located_regions, "Checking")
    changed = [region.key for (region, _, _), flag in zip(located_regions, flags, strict=True) if flag]
    if not is_incomplete:
        changed += _find_changed_files(journal, model)
        missing_names = [
            name for name in (*journal.stale, *journal.replaced) if not os.path.lexists(entry / OLD_DIRECTORY / name)
        ]
        if missing_names:
            raise InvalidInput(
                f"{entry / OLD_DIRECTORY} has lost {format_truncated_list(missing_names)}, "
                "so the model cannot be reverted exactly."
            )
    if changed == [CARD_FILE]:
        raise Refused(f"{model / CARD_FILE} was edited after patching. Move it out of {model}, and revert again.")
    if changed:
        raise Refused(
            f"{model} has changed since it was patched, and reverting would lose that: "
            f"{format_truncated_list(changed)}."
        )


def _find_changed_files(journal: Journal, model: Path) -> Iterator[str]:
    yield from (name for name in journal.stale if name not in journal.added and os.path.lexists(model / name))
    for name, expected in (journal.replaced | journal.added).items():
        if name == CARD_FILE and not os.path.lexists(model / name):
            continue
        if not (model / name).is_file() or digest_file(model / name) != expected:
            yield name


def _locate_regions(journal: Journal, model: Path) -> list[tuple[Region, Location, int]]:
    """Return each region with its tensor, even in a hidden file, and the offset of its saved values."""
    tensors: dict[tuple[str, str], Location] = {}
    for name in {region.file for region in journal.regions}:
        hidden = model / f"{name}{HIDDEN_SUFFIX}"
        tensors |= {
            (name, location.key): location
            for location in read_tensor_locations(hidden if hidden.exists() else model / name)
        }
    located_regions = []
    start = 0
    for region in journal.regions:
        location = tensors.get((region.file, region.key))
        if location is None or not region.matches_location(location):
            raise Refused(f"{model} has changed since it was patched: {region.key} has moved, or is another size.")
        located_regions.append((region, location, start))
        start += region.saved_bytes
    return located_regions


def _list_overwritten_files(journal: Journal, model: Path) -> list[Path]:
    return [model / f"{name}{HIDDEN_SUFFIX}" for name in sorted({region.file for region in journal.regions})]


def _reverse_renames(renames: Sequence[tuple[Path, Path]]) -> None:
    for source, target in reversed(renames):
        if os.path.lexists(target) and not os.path.lexists(source):
            _rename(target, source)


def _rename(source: Path, target: Path) -> None:
    """Rename, and wait for the disk, so that after a power failure the renames that survive are the earliest ones."""
    target.parent.mkdir(parents=True, exist_ok=True)
    source.rename(target)
    for directory in {source.parent, target.parent}:
        flush_path(directory)
