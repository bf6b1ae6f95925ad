"""Patching a model directory in place, and reverting it. `journal` describes how that survives a crash."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from patchkit.checkpoint import undo
from patchkit.checkpoint.disk import flush_path, flush_tree, require_space
from patchkit.checkpoint.file_layout import CONFIG_FILE, HIDDEN_SUFFIX, get_undo_directory
from patchkit.checkpoint.journal import (
    NEW_DIRECTORY,
    OLD_DIRECTORY,
    SAVED_FILE,
    Journal,
    commit_journal,
    is_pending,
    roll_back_journal,
)
from patchkit.checkpoint.parallel import map_in_parallel
from patchkit.checkpoint.plan import Job, Plan
from patchkit.checkpoint.reader import find_snapshot_origin
from patchkit.checkpoint.record import Step
from patchkit.checkpoint.writer import run_jobs, write_job
from patchkit.errors import InvalidInput, Refused, format_truncated_list
from patchkit.progress import log
from patchkit.storage.atomic import create_directory_atomically
from patchkit.storage.digests import digest_file
from patchkit.storage.permissions import restrict_to_owner, restrict_to_sources


@contextmanager
def lock_model_directory(model: Path) -> Iterator[bool]:
    """Take an exclusive lock on `model`, after checking that it is safe to change.

    Yields whether a killed run left temporary files while the model was consistent. Those are deleted.
    """
    if not model.is_dir():
        raise InvalidInput(f"There is no directory {model}. Only a local directory can be changed in place.")
    if find_snapshot_origin(model):
        raise Refused(f"{model} is in the Hugging Face cache, which other programs trust. Use -o instead.")
    if os.name != "posix":
        raise Refused("Changing a model in place needs Linux or macOS. Use -o instead.")
    import fcntl

    # The lock ends with the process, so a crash leaves none behind.
    descriptor = os.open(model, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refused(f"Another patchkit is changing {model}. Wait for it to finish.") from None
        leftovers = list(get_undo_directory(model).glob(".*.partial"))
        for leftover in leftovers:
            shutil.rmtree(leftover)
        try:
            yield bool(leftovers)
        finally:
            with suppress(OSError):  # It stays unless it is empty.
                get_undo_directory(model).rmdir()
    finally:
        os.close(descriptor)


def recover_interrupted_change(model: Path) -> None:
    """Roll back an interrupted patch or revert, if there was one."""
    entries = _list_entries(model)
    if entries and is_pending(entries[-1]):
        log.warning("An earlier change to %s was interrupted. Restoring the model first.", model)
        revert_last(model)


def revert_last(model: Path) -> Journal:
    """Undo the latest in-place patch, whether or not it finished."""
    entries = _list_entries(model)
    if not entries:
        raise InvalidInput(
            f"There is nothing to revert: {get_undo_directory(model)} holds no journal. "
            "Only `apply --in-place` leaves one."
        )
    journal = Journal.read(entries[-1])
    _refuse_links(model, [f"{region.file}{suffix}" for region in journal.regions for suffix in ("", HIDDEN_SUFFIX)])
    roll_back_journal(journal, model, entries[-1])
    return journal


def patch_in_place(plan: Plan, patch_paths: Sequence[Path]) -> Step:
    """Verify everything and save the undo data, then change the model. The caller holds `lock_model_directory`.

    Files that the model gains are no more readable than its config and `patch_paths`.
    """
    model = plan.checkpoint.directory
    _refuse_links(model, [*plan.checkpoint.weight_files, *plan.side_files])
    if model.stat().st_dev != get_undo_directory(model).parent.stat().st_dev:
        raise Refused(
            f"{model} is a mount point, so files cannot be moved beside it. Use a directory within it, or -o."
        )
    for name in (".", *plan.checkpoint.weight_files):
        if not os.access(model / name, os.W_OK):
            raise Refused(f"{model / name} is read-only. Make it writable, or use -o.")

    entries = _list_entries(model)
    entry = get_undo_directory(model) / str(int(entries[-1].name) + 1 if entries else 1)
    # A file that gains a head is rewritten. The others are overwritten where they differ.
    rewritten_files = {job.source.path for job in plan.jobs if job.is_new}
    jobs = [job for job in plan.jobs if job.source.path not in rewritten_files and job.groups]
    entry.parent.mkdir(mode=0o700, exist_ok=True)
    restrict_to_owner(entry.parent)  # It may exist already, with another mode.
    with create_directory_atomically(entry, owner_only=True) as temporary_directory:
        step, journal = _prepare_journal(plan, jobs, rewritten_files, temporary_directory)
        _set_permissions(temporary_directory, model, patch_paths)
        flush_tree(temporary_directory)
    for directory in (entry.parent, entry.parent.parent):
        flush_path(directory)

    def overwrite_tensor(job: Job) -> None:
        hidden = replace(job.source, path=model / f"{job.source.path.name}{HIDDEN_SUFFIX}")
        write_job(replace(job, source=hidden), hidden.path, hidden.start)

    try:
        commit_journal(journal, model, entry, lambda: map_in_parallel(overwrite_tensor, jobs, "Writing"))
    except BaseException:
        log.warning("Patching was interrupted. Restoring %s.", model)
        roll_back_journal(journal, model, entry)
        raise
    return step


def _prepare_journal(plan: Plan, jobs: list[Job], rewritten_files: set[Path], entry: Path) -> tuple[Step, Journal]:
    model = plan.checkpoint.directory
    new_directory = entry / NEW_DIRECTORY
    for directory in (
        new_directory,
        entry / OLD_DIRECTORY,
        *((entry / OLD_DIRECTORY / name).parent for name in plan.stale),
    ):
        directory.mkdir(parents=True, exist_ok=True)
    require_space(
        entry, sum(job.source.end - job.source.start for job in plan.jobs if job.source.path in rewritten_files)
    )
    results = run_jobs(plan, new_directory, rewritten_files)
    step = plan.write_documents(new_directory, results)

    regions = [(undo.get_edited_region(job, results[job.name].digest), job.source) for job in jobs]
    require_space(entry, sum(region.saved_bytes for region, _ in regions))
    undo.save_regions(regions, entry / SAVED_FILE)
    staged = {path.name: digest_file(path) for path in sorted(new_directory.iterdir())}
    replaced = {name: digest for name, digest in staged.items() if (model / name).exists() and name not in plan.stale}
    journal = Journal(
        patches=[{"id": record.id, "label": record.label} for record in step.patches],
        stale=plan.stale,
        replaced=replaced,
        added={name: digest for name, digest in staged.items() if name not in replaced},
        hidden=[name for name in (CONFIG_FILE, *plan.checkpoint.weight_files) if name not in staged],
        regions=[region for region, _ in regions],
        saved=digest_file(entry / SAVED_FILE),
    )
    journal.write(entry)
    return step, journal


def _set_permissions(entry: Path, model: Path, patch_paths: Sequence[Path]) -> None:
    """Make the undo data owner-only, and give the files in `NEW_DIRECTORY` the modes that they will have in `model`."""
    for path in entry.rglob("*"):
        original = model / path.name
        if path.parent != entry / NEW_DIRECTORY:
            restrict_to_owner(path)
        elif not original.exists():
            restrict_to_sources(path, [model / CONFIG_FILE, *patch_paths])
        else:
            shutil.copymode(original, path)
            if path.stat().st_gid != original.stat().st_gid:
                restrict_to_sources(path, [original])


def _list_entries(model: Path) -> list[Path]:
    """Return the model's journal directories, oldest first."""
    entries = [path for path in get_undo_directory(model).glob("*") if path.name.isdecimal()]
    return sorted(entries, key=lambda path: int(path.name))


def _refuse_links(model: Path, names: Iterable[str]) -> None:
    paths = {name: model / name for name in names if (model / name).exists()}
    linked_names = [name for name, path in paths.items() if path.is_symlink() or path.stat().st_nlink > 1]
    if linked_names:
        raise Refused(
            f"{model} has linked files, and changing one would change its other copies too: "
            f"{format_truncated_list(linked_names)}. "
            "Replace the links with copies, or use -o."
        )
