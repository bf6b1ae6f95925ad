"""The files that an export adds to its patch's own. They follow from it and its base, so an audit can rebuild them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from patchkit.checkpoint.peft_export import build_peft_adapter, list_adapted_modules
from patchkit.checkpoint.token_rows import TokenRows
from patchkit.errors import InvalidInput, Refused
from patchkit.patch import adapter, tensorfile
from patchkit.patch.manifest import Patch
from patchkit.storage.json_files import write_json

AdapterFormat = Literal["peft", "gguf"]
ADAPTER_FORMATS: tuple[str, ...] = get_args(AdapterFormat)
EXPORT_FILE = "export.json"
GGUF_FILE = "adapter.gguf"
LINEAGE_FILE = "exported_patches.json"
EXPORT_VERSION = 1
# Their fused kernels read these modules' weights directly, so PEFT raises an error for an adapter on them.
_MAMBA_MODEL_TYPES = frozenset({"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"})
_MAMBA_KERNEL_WEIGHTS = (".out_proj.weight", ".conv1d.weight")


@dataclass(frozen=True)
class ExportOptions:
    """The contents of `export.json`. `head_dim` is the base's, where the format's row order depends on it."""

    format: AdapterFormat
    head_dim: int | None = None

    def to_json(self) -> dict[str, Any]:
        return {"version": EXPORT_VERSION, "format": self.format, "head_dim": self.head_dim}

    @classmethod
    def from_json(cls, document: Any) -> "ExportOptions":
        match document:
            case {"version": 1, "format": "peft" | "gguf", "head_dim": int() | None}:
                return cls(document["format"], document["head_dim"])
        raise InvalidInput(f"{EXPORT_FILE} is not a description of an export, version {EXPORT_VERSION}.")


@dataclass(frozen=True)
class AdapterSummary:
    """`modules` are PEFT's module and parameter names, or GGUF tensor names."""

    rank: int
    modules: list[str]
    has_parameter_targets: bool = False
    has_token_rows: bool = False


def write_export_files(patch: Patch, options: ExportOptions, token_rows: TokenRows, directory: Path) -> AdapterSummary:
    """Write the adapter, `export.json` and the lineage. A patch in adapter form is its own PEFT adapter."""
    if options.format == "gguf":
        summary = _write_gguf_files(patch, options.head_dim, directory)
    else:
        summary = _write_peft_files(patch, token_rows, directory)
    write_json(directory / EXPORT_FILE, options.to_json())
    write_json(directory / LINEAGE_FILE, patch.lineage)
    return summary


def _write_peft_files(patch: Patch, token_rows: TokenRows, directory: Path) -> AdapterSummary:
    for name in patch.results:
        if patch.base.model_type in _MAMBA_MODEL_TYPES and name.endswith(_MAMBA_KERNEL_WEIGHTS):
            raise Refused(
                f"PEFT does not adapt {name} in a {patch.base.model_type} model. "
                "Use `patchkit apply` to write a patched model."
            )
    if patch.is_adapter:
        assert adapter.is_portable(patch.edits)
        return AdapterSummary(len(patch.edits[0].a), sorted(str(edit.module) for edit in patch.edits))
    peft_adapter = build_peft_adapter(patch.edits, patch.base, token_rows)
    with (directory / adapter.WEIGHTS_FILE).open("xb") as file:
        file.writelines(tensorfile.encode_arrays(peft_adapter.tensors))
    config = peft_adapter.config
    write_json(directory / adapter.CONFIG_FILE, config)
    return AdapterSummary(config["r"], list_adapted_modules(config), "target_parameters" in config, bool(token_rows))


def _write_gguf_files(patch: Patch, head_dim: int | None, directory: Path) -> AdapterSummary:
    # Importing gguf takes longer than most commands that import this module.
    from patchkit.checkpoint.gguf_export import build_gguf_adapter, write_gguf_adapter

    gguf_adapter = build_gguf_adapter(patch, head_dim)
    write_gguf_adapter(gguf_adapter, patch, directory / GGUF_FILE)
    return AdapterSummary(gguf_adapter.rank, list(gguf_adapter.factors))
