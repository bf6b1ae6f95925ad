"""Applying patches to a checkpoint on disk, and reverting an in-place patch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from patchkit.checkpoint.compose import Combination, Overlap
from patchkit.checkpoint.file_layout import get_undo_directory
from patchkit.checkpoint.in_place import lock_model_directory, patch_in_place, recover_interrupted_change, revert_last
from patchkit.checkpoint.plan import Plan
from patchkit.checkpoint.reader import Checkpoint
from patchkit.checkpoint.record import DOCUMENT_FILES, AppliedPatchRecord, Step
from patchkit.checkpoint.resolve import resolve_base, resolve_patch
from patchkit.checkpoint.writer import write_model
from patchkit.errors import InvalidInput
from patchkit.patch import adapter
from patchkit.patch.manifest import EDITS_FILE
from patchkit.patch.store import read_patch
from patchkit.storage.atomic import require_new
from patchkit.storage.files import expand_user_path


@dataclass(frozen=True)
class Applied:
    """The result of `apply`."""

    folder: Path
    identity: str  # Of the patched model.
    patches: list[dict[str, str | None]]  # The id, label and claimed verdict of each, in the order applied.
    tensors: list[str]  # Those that were edited.
    untied: bool
    overlaps: list[Overlap]
    unevaluated_combination: bool  # Each patch's evaluation describes that patch alone.
    left_out: list[str]  # Entries that may hold the unpatched weights. In place, they moved to `undo`.
    differing_files: list[str]  # Config and tokenizer files that are not those which the patches were made with.
    undo: Path | None


@dataclass(frozen=True)
class Reverted:
    """The result of `revert`."""

    folder: Path
    patches: list[dict[str, str]]  # The id and label of each patch that was reverted.
    restored_files: list[str]


def apply(
    patches: str | Path | Sequence[str | Path],
    base: str | Path | None = None,
    output: str | Path | None = None,
    *,
    in_place: bool = False,
) -> Applied:
    """Write `base` with the patches applied to the new directory `output`, or change it `in_place`.

    Without `base`, the model that the patches pin is downloaded. Every tensor of the base and every result is checked
    against the patches' digests. On failure there is no output, and the base is unchanged.
    """
    if in_place == (output is not None):
        raise InvalidInput("Give either an output directory with -o, or --in-place.")
    if output is not None:
        require_new(Path(output))
    references = [patches] if isinstance(patches, str | Path) else patches
    patch_directories = [resolve_patch(reference) for reference in references]
    combination = Combination(read_patch(directory) for directory in patch_directories)
    records = [AppliedPatchRecord.from_directory(directory) for directory in patch_directories]
    patch_paths = [path for directory in patch_directories for path in list_patch_paths(directory)]

    if output is not None:
        plan = Plan(resolve_base(combination.pinned_base, base), combination, records)
        return _build_result(plan, write_model(plan, Path(output), patch_paths), Path(output), None)
    if base is None:
        raise InvalidInput("--in-place needs --base, the directory to change.")
    model = expand_user_path(base)
    with lock_model_directory(model):
        recover_interrupted_change(model)
        plan = Plan(Checkpoint(model), combination, records)
        return _build_result(plan, patch_in_place(plan, patch_paths), model, get_undo_directory(model))


def revert(folder: str | Path) -> Reverted:
    """Undo the latest `apply(..., in_place=True)`, finished or not, restoring the original bytes and files."""
    model = expand_user_path(folder)
    with lock_model_directory(model) as has_leftovers:
        if has_leftovers:
            # That run had not begun to change the directory, or had finished restoring it. Earlier patches stay.
            return Reverted(model, [], [])
        journal = revert_last(model)
    return Reverted(model, journal.patches, journal.stale)


def list_patch_paths(patch_directory: Path) -> list[Path]:
    """Return `patch_directory` and those of its files from which a patched model is derived."""
    names = (EDITS_FILE, adapter.WEIGHTS_FILE, *DOCUMENT_FILES)
    return [patch_directory, *(patch_directory / name for name in names if (patch_directory / name).exists())]


def _build_result(plan: Plan, step: Step, directory: Path, undo_directory: Path | None) -> Applied:
    return Applied(
        folder=directory,
        identity=step.result,
        patches=[{"id": record.id, "label": record.label, "verdict": record.verdict} for record in step.patches],
        tensors=sorted(step.tensors),
        untied=bool(plan.combination.untied),
        overlaps=plan.combination.overlaps,
        unevaluated_combination=len(step.patches) > 1 or plan.is_patched,
        left_out=plan.stale,
        differing_files=plan.differing_files,
        undo=undo_directory,
    )
