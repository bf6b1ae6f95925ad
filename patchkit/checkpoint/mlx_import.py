"""Reading an mlx-lm LoRA adapter as edits. Follows the `fuse` methods in mlx-lm's `tuner/lora.py`."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from patchkit.checkpoint.adapter_tensors import PlacementsByKey, TensorIndex
from patchkit.checkpoint.architectures import is_conv1d_weight
from patchkit.checkpoint.reader import Checkpoint
from patchkit.checkpoint.tying import AdapterEdit, resolve_tied_edits
from patchkit.errors import InvalidInput, Refused
from patchkit.patch import adapter
from patchkit.patch.edits import FLOATS, Edit, LowRank
from patchkit.patch.tensorfile import get_dtype_code, map_file
from patchkit.storage.json_files import read_json

WEIGHTS_FILE = "adapters.safetensors"
_EMBEDDING_MODULE = re.compile(r"(?:^|\.)(?:embed_(?!out)\w+|\w*embeddings|wte|wpe)$")


def is_mlx_adapter(directory: Path) -> bool:
    """Whether the adapter config in `directory` is mlx-lm's, which has the same file name as PEFT's."""
    config = read_json(directory / adapter.CONFIG_FILE)
    if not isinstance(config, dict) or "peft_type" in config:
        return False
    return "lora_parameters" in config or "fine_tune_type" in config


class MlxLora:
    """An mlx-lm adapter's directory, with settings that a patch can express."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        command = f"mlx_lm.fuse --model BASE --adapter-path {shlex.quote(str(directory))} --save-path fused"
        advice = f"Run `{command}` with the unquantized base, and import the fused model."
        config = read_json(directory / adapter.CONFIG_FILE)
        fine_tune_type = config.get("fine_tune_type", "dora" if config.get("use_dora") else "lora")
        if fine_tune_type != "lora":
            raise Refused(f"{directory} is an mlx-lm adapter with fine_tune_type={fine_tune_type!r}. {advice}")
        match config:
            case {"lora_parameters": {"scale": int(scale) | float(scale)}} if abs(scale) < 2**64:
                self._scale = np.float32(scale)
            case _:
                raise self._create_error("its lora_parameters.scale is not a number")
        self._tensors = map_file(directory / WEIGHTS_FILE)[1]
        self._modules = sorted({key.rpartition(".")[0] for key in self._tensors})
        factor_keys = {f"{module}.lora_{factor}" for module in self._modules for factor in "ab"}
        unpaired_keys = factor_keys ^ self._tensors.keys()
        if unpaired_keys:
            module = min(unpaired_keys).rpartition(".")[0]
            raise Refused(f"{directory} does not hold exactly lora_a and lora_b for {module}. {advice}")

    def build_edits(self, base: Checkpoint, placements: PlacementsByKey | None = None) -> list[Edit]:
        """Return the edits after which `base` computes what it would with this adapter loaded."""
        advice = "Leave that module out of lora_parameters.keys, or train with PEFT."
        index = TensorIndex(base, self.directory, advice, placements)
        edits = [edit for module in self._modules for edit in self._iterate_module_edits(module, index)]
        # mlx-lm computes a tied head's logits through the adapted embedding.
        return resolve_tied_edits([AdapterEdit(edit, is_shared=True) for edit in edits], base)

    def _iterate_module_edits(self, module: str, index: TensorIndex) -> Iterator[Edit]:
        a = self._read_factor(f"{module}.lora_a")
        with np.errstate(over="ignore", invalid="ignore"):
            b = self._read_factor(f"{module}.lora_b") * self._scale
        parent, is_switch, projection = module.rpartition(".switch_mlp.")
        if is_switch:
            yield from self._iterate_switch_edits(f"{parent}.experts", projection, a, b, index)
            return
        # a: (in, rank) and b: (rank, out). Embeddings and Conv1D layers are stored as (in, out).
        name = index.require_tensor(f"{module}.weight")
        is_transposed = bool(_EMBEDDING_MODULE.search(module)) or is_conv1d_weight(index.base.model_type, name)
        yield LowRank(name, a.T, b.T, is_transposed)

    def _iterate_switch_edits(
        self, module: str, projection: str, a: np.ndarray, b: np.ndarray, index: TensorIndex
    ) -> Iterator[Edit]:
        """a: (experts, rank, in) and b: (experts, out, rank). Each expert must be stored as separate tensors."""
        if not (a.ndim == b.ndim == 3 and len(a) == len(b)):
            raise self._create_error(f"the factors of {module}.{projection} have shapes {a.shape} and {b.shape}")
        if index.find_tensor(f"{module}.{len(a)}.{projection}.weight"):
            raise self._create_error(f"{module}.{projection} has factors for only {len(a)} of the base's experts")
        for expert, (expert_a, expert_b) in enumerate(zip(a, b, strict=True)):
            yield LowRank(index.require_tensor(f"{module}.{expert}.{projection}.weight"), expert_a, expert_b)

    def _read_factor(self, key: str) -> np.ndarray:
        if get_dtype_code(self._tensors[key]) not in FLOATS:
            raise self._create_error(f"{key} is not an fp32, fp16 or bf16 tensor")
        return self._tensors[key].astype(np.float32)

    def _create_error(self, cause: str) -> InvalidInput:
        return InvalidInput(f"{self.directory} is not a usable mlx-lm adapter: {cause}.")
