"""Importing adapters and edited checkpoints as patches."""

from pathlib import Path

from patchkit.api.lineage import check_base_patches, find_adapter_lineage, find_model_lineage
from patchkit.checkpoint.adapter_tensors import UnmatchedTensor
from patchkit.checkpoint.diff import compute_checkpoint_edits
from patchkit.checkpoint.file_layout import CONFIG_FILE
from patchkit.checkpoint.mlx_import import MlxLora, is_mlx_adapter
from patchkit.checkpoint.patch_builder import build_patch
from patchkit.checkpoint.peft_import import Lora
from patchkit.checkpoint.reader import Checkpoint
from patchkit.checkpoint.resolve import resolve_directory, resolve_model
from patchkit.checkpoint.verify import list_differing_files
from patchkit.errors import MissingExtra, format_truncated_list
from patchkit.patch import adapter
from patchkit.patch.edits import Edit
from patchkit.patch.manifest import Patch
from patchkit.patch.store import write_patch
from patchkit.progress import log
from patchkit.publishing.bundle import write_evidence
from patchkit.storage.atomic import create_directory_atomically, require_new


def import_patch(source: str | Path, base: str | Path, output: str | Path, *, label: str | None = None) -> Patch:
    """Turn a PEFT or mlx-lm LoRA adapter, or an edited checkpoint, into a patch for `base`.

    `output` is a new directory. A checkpoint's parameters are reproduced bit for bit. The patch has no evaluation yet.
    """
    require_new(Path(output))
    source_directory = resolve_directory(source)
    if (source_directory / adapter.CONFIG_FILE).exists() and not _holds_model(source_directory):
        lora = MlxLora(source_directory) if is_mlx_adapter(source_directory) else Lora(source_directory)
        checkpoint = resolve_model(base)
        default_label = "imported adapter"
        lineage = find_adapter_lineage(source_directory, checkpoint)
        edits = _build_adapter_edits(lora, checkpoint)
    else:
        edited = Checkpoint(source_directory)
        checkpoint = resolve_model(base)
        default_label = "imported checkpoint"
        lineage = find_model_lineage(edited, checkpoint)
        edits = compute_checkpoint_edits(checkpoint, edited)
        file_names = list_differing_files(edited, checkpoint.base)
        if file_names:
            log.warning(
                "A patch carries only weights. These files also differ from the base's: %s.",
                format_truncated_list(file_names),
            )
    patch = build_patch(checkpoint, label or default_label, edits, lineage=lineage)
    check_base_patches(patch, checkpoint)
    with create_directory_atomically(Path(output), sources=[source_directory]) as temporary_directory:
        write_patch(patch, temporary_directory)
        write_evidence(temporary_directory, patch)
    return patch


def _build_adapter_edits(lora: Lora | MlxLora, base: Checkpoint) -> list[Edit]:
    """Where inference does not find a tensor, ask transformers how it renames them, if it is installed."""
    try:
        return lora.build_edits(base)
    except UnmatchedTensor as error:
        try:
            from patchkit.runtime.meta_model import find_placements
        except MissingExtra:
            raise error from None
        placements = find_placements(base)
        if placements is None:
            raise
    return lora.build_edits(base, placements)


def _holds_model(directory: Path) -> bool:
    """Trainers often save the base's config beside an adapter, so only weights make a directory a model."""
    return (directory / CONFIG_FILE).exists() and any(directory.glob("model*.safetensors"))
