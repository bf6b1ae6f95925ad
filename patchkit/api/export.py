"""Exporting a patch as an adapter, beside its own files, card and evidence."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from patchkit.api.serving import build_llama_cpp_command, build_merge_command, build_vllm_command, find_vllm_limitation
from patchkit.api.source_patch import SourcePatch, open_source_patch
from patchkit.checkpoint.base_config import read_base_config
from patchkit.checkpoint.export_files import (
    ADAPTER_FORMATS,
    GGUF_FILE,
    AdapterFormat,
    ExportOptions,
    write_export_files,
)
from patchkit.checkpoint.resolve import resolve_base
from patchkit.checkpoint.token_rows import TokenRows, compute_token_rows, list_edited_tokens
from patchkit.checkpoint.verify import require_base
from patchkit.errors import InvalidInput
from patchkit.patch.manifest import Patch, assemble_patch
from patchkit.patch.store import write_patch
from patchkit.progress import log
from patchkit.provenance.claims import Claims
from patchkit.provenance.privacy import is_private_patch
from patchkit.provenance.statement import ATTESTATION_FILES, PROVENANCE_FILE
from patchkit.publishing.bundle import write_evidence
from patchkit.storage.atomic import create_directory_atomically, require_new


@dataclass(frozen=True)
class Exported:
    """What `export` wrote."""

    folder: Path
    patch: str  # The id of the source patch.
    rank: int
    modules: list[str]
    vllm_command: str | None  # None if vLLM cannot serve the adapter.
    vllm_limitation: str | None = None  # Why it cannot.
    format: AdapterFormat = "peft"
    llama_cpp_command: str | None = None
    merge_command: str | None = None  # Merges a GGUF adapter into its base.
    verdict: str = "not evaluated"
    private: bool = False


def export(
    patch: Patch | str | Path, output: str | Path, *, format: AdapterFormat = "peft", base: str | Path | None = None
) -> Exported:
    """Write a patch as a PEFT or GGUF LoRA adapter, with its card and evidence, in the new directory `output`.

    The base is read, from `base` or the Hub, in two cases: its weights for a PEFT adapter that edits the embedding, and
    its config for a GGUF adapter whose rows llama.cpp permutes. A `Patch` value has no evidence, so its export is not
    evaluated, and is private.
    """
    if format not in ADAPTER_FORMATS:
        raise InvalidInput(f"format={format!r} is not one of {', '.join(ADAPTER_FORMATS)}.")
    output = Path(output)
    require_new(output)
    if isinstance(patch, Patch):
        source = None
        source_id = patch.id
        # Only a recipe shows that a target is public. A patch that includes others without one counts as private.
        patch = assemble_patch(patch.label, patch.base, patch.edits, patch.results, patch.lineage)
        claims = Claims(patch.manifest)
    else:
        source = open_source_patch(patch)
        patch = source.patch
        source_id = patch.id
        claims = source.claims
    if base is None and source and patch.base.repository is None:
        base = source.find_local_base()
    options = ExportOptions(format, _find_head_dim(patch, base) if format == "gguf" else None)
    token_rows = _read_token_rows(patch, base) if format == "peft" else {}

    sources = [source.directory] if source else []
    with create_directory_atomically(output, sources=sources, owner_only=source is None) as temporary_directory:
        summary = write_export_files(patch, options, token_rows, temporary_directory)
        if not (source and _copy_listed_files(source, temporary_directory)):
            write_patch(patch, temporary_directory)
            write_evidence(temporary_directory, patch, claims.recipe, claims.evaluation)

    limitation = "the adapter is in GGUF format" if format == "gguf" else find_vllm_limitation(patch.base, summary)
    return Exported(
        folder=output,
        patch=source_id,
        rank=summary.rank,
        modules=summary.modules,
        vllm_command=None if limitation else build_vllm_command(patch.base, output, summary.rank),
        vllm_limitation=limitation,
        format=format,
        llama_cpp_command=build_llama_cpp_command(output / GGUF_FILE) if format == "gguf" else None,
        merge_command=build_merge_command(output / GGUF_FILE) if format == "gguf" else None,
        verdict=claims.verdict,
        private=is_private_patch(claims),
    )


def _read_token_rows(patch: Patch, base: str | Path | None) -> TokenRows:
    if not list_edited_tokens(patch.edits):
        return {}
    checkpoint = resolve_base(patch.base, base)
    require_base(checkpoint, patch.base)
    return compute_token_rows(patch.edits, checkpoint)


def _find_head_dim(patch: Patch, base: str | Path | None) -> int | None:
    from patchkit.checkpoint.gguf_export import get_head_dim, requires_head_dim

    if not requires_head_dim(patch):
        return None
    return get_head_dim(read_base_config(patch.base, base))


def _copy_listed_files(source: SourcePatch, directory: Path) -> bool:
    """Copy the patch's files byte for byte, which keeps its signature. Return False if they are not as listed."""
    if source.statement is None:
        return False
    if not all(map(source.is_intact, source.statement.files)):
        log.warning("The patch's files differ from its %s, so the export has a new, unsigned card.", PROVENANCE_FILE)
        return False
    for name in (*source.statement.files, *ATTESTATION_FILES):
        if (source.directory / name).is_file() and not (directory / name).exists():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source.directory / name, directory / name)
    return True
