"""The earlier patches that an import carries or builds on, so that importing neither hides nor undoes one."""

from collections.abc import Sequence
from pathlib import Path

from patchkit.checkpoint.compose import format_patch_title
from patchkit.checkpoint.export_files import LINEAGE_FILE
from patchkit.checkpoint.reader import Checkpoint
from patchkit.checkpoint.record import AppliedPatchRecord, read_record
from patchkit.errors import InvalidInput, Refused, format_truncated_list
from patchkit.patch.manifest import Patch
from patchkit.patch.store import MANIFEST_FILE, read_manifest
from patchkit.progress import log
from patchkit.storage.json_files import read_json


def find_adapter_lineage(directory: Path, base: Checkpoint) -> list[dict[str, str]]:
    """Return the id and label of each patch in an adapter. There are none unless it is a patch or an export."""
    if (directory / MANIFEST_FILE).exists():
        read_manifest(directory)
        lineage = list(_index_lineage([AppliedPatchRecord.from_directory(directory)]).values())
    elif (directory / LINEAGE_FILE).exists():
        lineage = _read_adapter_lineage(directory / LINEAGE_FILE)
    else:
        return []
    base_lineage = _index_lineage(_list_applied_patches(base))
    for entry in lineage:
        if entry["id"] in base_lineage:
            raise Refused(f"{base.directory} already holds {entry['label']!r}, so importing would apply it twice.")
    return lineage


def find_model_lineage(edited: Checkpoint, base: Checkpoint) -> list[dict[str, str]]:
    """Return the id and label of each patch that `edited` holds and `base` does not, oldest first."""
    steps = read_record(edited.directory)
    base_patches = _list_applied_patches(base)
    if steps:
        edited_lineage = _index_lineage([record for step in steps for record in step.patches])
        for record in base_patches:
            if record.id not in edited_lineage:
                raise _create_undo_error(record, base, f"the record in {edited.directory} does not list it")
    # The base may be the result of a step even though it has no record.
    base_identity = base.base.identity
    first_index = max((index + 1 for index, step in enumerate(steps) if step.result == base_identity), default=0)
    base_lineage = _index_lineage(base_patches)
    carried_patches = [
        record
        for step in steps[first_index:]
        for record in step.patches
        if record.id not in base_lineage
        and any(edited.base.tensors.get(name) != base.base.tensors.get(name) for name in step.tensors)
    ]
    return list(_index_lineage(carried_patches).values())


def check_base_patches(patch: Patch, base: Checkpoint) -> None:
    """Raise if `patch` restores a tensor that an earlier patch in `base` edited. Otherwise, report those patches."""
    base_patches = _list_applied_patches(base)
    for record in base_patches:
        original_tensors = record.manifest["base"]["tensors"]
        for name in sorted(
            record.manifest["result"]["tensors"].keys() & patch.results.keys() & original_tensors.keys()
        ):
            if patch.results[name] == original_tensors[name]["digest"] != base.base.tensors[name].digest:
                raise _create_undo_error(record, base, f"it restores the unpatched values of {name}")
    if base_patches:
        log.warning(
            "%s already holds %s. The new patch applies only on top of that, and may weaken it: check with "
            "`patchkit evaluate`.",
            base.directory,
            format_truncated_list(map(format_patch_title, base_patches)),
        )


def _read_adapter_lineage(path: Path) -> list[dict[str, str]]:
    entries = read_json(path)
    if not isinstance(entries, list) or not all(
        isinstance(entry, dict) and entry.keys() == {"id", "label"} and {*map(type, entry.values())} == {str}
        for entry in entries
    ):
        raise InvalidInput(f"{path} is not a list of patch ids and labels. Export the patch again.")
    return entries


def _list_applied_patches(model: Checkpoint) -> list[AppliedPatchRecord]:
    return [record for step in read_record(model.directory) for record in step.patches]


def _index_lineage(patches: Sequence[AppliedPatchRecord]) -> dict[str, dict[str, str]]:
    """Return the id and label of `patches` and of those that they include, by id."""
    entries = (
        entry
        for record in patches
        for entry in (*record.manifest["includes"], {"id": record.id, "label": record.label})
    )
    return {entry["id"]: entry for entry in entries}


def _create_undo_error(record: AppliedPatchRecord, base: Checkpoint, evidence: str) -> Refused:
    return Refused(
        f"This import would undo {format_patch_title(record)}, which {base.directory} holds: {evidence}. "
        "Give the model that the source was made from as --base."
    )
