"""Reading any PEFT LoRA adapter that adds to or replaces a base's weights, as edits. Follows peft's `lora/layer.py`."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from patchkit.checkpoint.adapter_tensors import PlacementsByKey, TensorIndex, get_stack_shape, iterate_expert_edits
from patchkit.checkpoint.architectures import TRANSPOSED_EXPERT_MODEL_TYPES, is_conv1d_weight
from patchkit.checkpoint.diff import build_replacement
from patchkit.checkpoint.module_names import EXPERT_STACKS
from patchkit.checkpoint.reader import Checkpoint
from patchkit.checkpoint.tying import AdapterEdit, resolve_tied_edits
from patchkit.errors import InvalidInput, Refused
from patchkit.patch import adapter
from patchkit.patch.edits import FLOATS, Edit, LowRank, Replace
from patchkit.patch.identity import HEADS
from patchkit.patch.tensorfile import get_dtype_code, get_numpy_dtype, map_file
from patchkit.storage.json_files import read_json

# Settings that are read below, that only matter in training, or whose effect shows in which tensors were saved.
_SUPPORTED_SETTINGS = """
    peft_type peft_version task_type auto_mapping base_model_name_or_path revision inference_mode runtime_config
    r lora_alpha use_rslora rank_pattern alpha_pattern fan_in_fan_out lora_dropout init_lora_weights eva_config
    target_modules exclude_modules layers_to_transform layers_pattern modules_to_save bias trainable_token_indices
    target_parameters ensure_weight_tying megatron_core qalora_group_size
"""
_UNSUPPORTED_SETTING_REASONS = {
    "use_dora": "DoRA rescales each row, which is not an addition",
    "lora_bias": "it adds biases of its own",
    "alora_invocation_tokens": "it acts only after certain tokens",
    "layer_replication": "it adds layers",
}
_ADDITIVE_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
_KEY = re.compile(
    r"base_model\.model\.(?P<module>.+?)(?P<wrappers>(?:\.base_layer)*)\.(?P<part>lora_.+|token_adapter\..+|[^.]+)"
)
_FACTORS = {"lora_A.weight": "lora_B.weight", "lora_embedding_A": "lora_embedding_B"}
TOKEN_ROWS_KEY = "token_adapter.trainable_tokens_delta"
_MERGE_ADVICE = "Merge it with PEFT, and import the merged model."
# Earlier releases of PEFT read a stack of (out, in) matrices as (in, out), and so train transposed factors.
EXPERT_LAYOUT_VERSION = (0, 19, 1)


class Lora:
    """A PEFT adapter's directory, with settings that a patch can express."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.config = read_json(directory / adapter.CONFIG_FILE)
        if not isinstance(self.config, dict):
            raise self._create_error("its config is not an object")
        cause = _find_unsupported_setting(self.config)
        if cause:
            raise Refused(f"{directory} cannot become a patch: {cause}. {_MERGE_ADVICE}")
        if not (directory / adapter.WEIGHTS_FILE).exists():
            raise Refused(f"{directory} has no {adapter.WEIGHTS_FILE}. A .bin file is a pickle, which can run code.")
        self._tensors: dict[str, dict[str, np.ndarray]] = {}
        # PEFT nests one wrapper for each targeted parameter of a module. These are the inner ones, by module and depth.
        self._nested_factors: dict[str, dict[int, dict[str, np.ndarray]]] = {}
        for key, array in map_file(directory / adapter.WEIGHTS_FILE)[1].items():
            match = _KEY.fullmatch(key)
            if not match or get_dtype_code(array) not in FLOATS:
                raise self._create_error(f"{key} is not an fp32, fp16 or bf16 tensor under a name that PEFT uses")
            parts = self._tensors.setdefault(match["module"], {})
            depth = match["wrappers"].count(".")
            if depth and match["part"].startswith("lora_"):
                parts = self._nested_factors.setdefault(match["module"], {}).setdefault(depth, {})
            parts[match["part"]] = array

    def build_edits(self, base: Checkpoint, placements: PlacementsByKey | None = None) -> list[Edit]:
        """Return the edits after which `base` computes what it would with this adapter loaded."""
        index = TensorIndex(base, self.directory, _MERGE_ADVICE, placements)
        adapter_edits: list[AdapterEdit] = []
        for module in sorted(self._tensors):
            parameters = self._find_target_parameters(module)
            if parameters or module in self._nested_factors:
                edits = self._iterate_parameter_edits(module, parameters, index)
                adapter_edits += [AdapterEdit(edit, is_shared=False) for edit in edits]
            adapter_edits += self._iterate_module_edits(module, index, has_parameter_factors=bool(parameters))
        return resolve_tied_edits(adapter_edits, base)

    def _iterate_module_edits(
        self, module: str, index: TensorIndex, *, has_parameter_factors: bool
    ) -> Iterator[AdapterEdit]:
        parts = self._tensors[module]
        is_tying_ensured = bool(self.config.get("ensure_weight_tying"))
        for part, array in sorted(parts.items()):
            if part.startswith("lora_") and has_parameter_factors:
                continue
            if part in _FACTORS and _FACTORS[part] in parts:
                name = index.require_tensor(f"{module}.weight")
                is_embedding = part == "lora_embedding_A"
                is_transposed = is_embedding or self._is_transposed(name, index.base)
                a, b = self._scale_factors(module, array, parts[_FACTORS[part]])
                yield AdapterEdit(
                    LowRank(name, a, b, is_transposed, None if is_embedding else module), is_tying_ensured
                )
            elif part == TOKEN_ROWS_KEY:
                yield AdapterEdit(self._read_token_rows(module, array, index), is_shared=True)
            elif part.startswith("lora_"):
                if not any(part == b_part and a_part in parts for a_part, b_part in _FACTORS.items()):
                    raise self._create_error(f"{module}.{part} is not one of a pair of factors")
            else:
                edit = self._read_saved_tensor(f"{module}.{part.rpartition('.')[2]}", array, index)
                is_copy = any(f".{name}." in f".{module}." for name in self._get_setting("modules_to_save", list, []))
                if edit:
                    yield AdapterEdit(edit, is_tying_ensured or not is_copy)

    def _find_target_parameters(self, module: str) -> list[str]:
        """Return the parameters of `module` that target_parameters selects, from the innermost wrapper outwards."""
        if "lora_A.weight" not in self._tensors[module]:
            return []
        candidates = EXPERT_STACKS if module.endswith("experts") else ["weight"]
        targets = self._get_setting("target_parameters", list, [])
        return [name for name in candidates if any(f".{module}.{name}".endswith(f".{target}") for target in targets)]

    def _iterate_parameter_edits(self, module: str, parameters: list[str], index: TensorIndex) -> Iterator[Edit]:
        nested_factors = self._nested_factors.get(module, {})
        wrappers = [*(nested_factors[depth] for depth in sorted(nested_factors, reverse=True)), self._tensors[module]]
        if parameters == ["weight"] and len(wrappers) == 1:
            a, b = self._read_parameter_factors(f"{module}.weight", wrappers[0], 1)
            yield LowRank(index.require_tensor(f"{module}.weight"), a, b)
            return
        # Gated experts have no gate_proj or up_proj stack, even if target_parameters lists those names.
        keys = [f"{module}.{name}" for name in parameters if index.find_stack(f"{module}.{name}")]
        if len(keys) != len(wrappers):
            raise index.create_unmatched_error(f"parameters of {module}")
        for key, parts in zip(keys, wrappers, strict=True):
            yield from self._iterate_stack_edits(key, parts, index)

    def _iterate_stack_edits(self, key: str, parts: Mapping[str, np.ndarray], index: TensorIndex) -> Iterator[Edit]:
        """Follows `ParamWrapper.get_delta_weight`: A is (experts × rank, in), and B is (out, rank × experts)."""
        stack = index.find_stack(key)
        expert_count, height, width = get_stack_shape(stack)
        a, b = self._read_parameter_factors(key, parts, expert_count)
        if sorted((len(b), a.shape[1])) != sorted((height, width)):
            raise self._create_error(f"the factors of {key} do not fit experts of shape {(height, width)}")
        a = a.reshape(expert_count, len(a) // expert_count, a.shape[1])
        b = b.reshape(len(b), a.shape[1], expert_count).transpose(2, 0, 1)
        is_transposed = a.shape[2] != width
        if height == width:
            version = tuple(map(int, re.findall(r"\d{1,9}", str(self.config.get("peft_version")), re.ASCII)[:3]))
            is_transposed = version < EXPERT_LAYOUT_VERSION or index.base.model_type in TRANSPOSED_EXPERT_MODEL_TYPES
        return iterate_expert_edits(stack, *((b.mT, a.mT) if is_transposed else (a, b)))

    def _read_parameter_factors(
        self, key: str, parts: Mapping[str, np.ndarray], expert_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        if {part for part in parts if part.startswith("lora_")} != {"lora_A.weight", "lora_B.weight"}:
            raise self._create_error(f"{key} does not have exactly one pair of factors")
        return self._scale_factors(key, parts["lora_A.weight"], parts["lora_B.weight"], expert_count)

    def _is_transposed(self, name: str, base: Checkpoint) -> bool:
        # PEFT overrules fan_in_fan_out wherever it does not fit the layer.
        if is_conv1d_weight(base.model_type, name):
            return True
        # Only custom code has other Conv1D layers.
        return bool(base.config.get("auto_map") and self.config.get("fan_in_fan_out")) and name not in HEADS

    def _scale_factors(
        self, key: str, a: np.ndarray, b: np.ndarray, expert_count: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the factors of the module or parameter `key` in fp32, with the scale folded into B."""
        rank = self._get_module_setting(key, "r", "rank_pattern")
        alpha = self._get_module_setting(key, "lora_alpha", "alpha_pattern")
        if a.ndim != 2 or len(a) != rank * expert_count or rank < 1 or rank % 1 or b.shape[1:] != (len(a),):
            raise self._create_error(
                f"its config gives {key} rank {rank}, but its factors have shapes {a.shape} and {b.shape}"
            )
        with np.errstate(over="ignore", invalid="ignore"):
            scale = np.float32(alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank))
            return a.astype(np.float32), b.astype(np.float32) * scale

    def _get_module_setting(self, module: str, setting: str, patterns: str) -> float:
        """Return the value of the first entry of `patterns` that matches `module`, or else that of `setting`."""
        try:
            matches = [
                value
                for pattern, value in self._get_setting(patterns, dict, {}).items()
                if re.match(rf"(.*\.)?({pattern})$", module)
            ]
        except re.error as error:
            raise self._create_error(f"{patterns} holds an invalid regular expression ({error})") from None
        value = matches[0] if matches else self.config.get(setting, 8)
        if type(value) not in (int, float) or not abs(value) < 2**64:
            raise self._create_error(f"its {setting} for {module} is not a number")
        return value

    def _read_saved_tensor(self, key: str, values: np.ndarray, index: TensorIndex) -> Replace | None:
        """Return the edit for a tensor that was saved whole. Loading would round it to the base's dtype."""
        name = index.require_tensor(key)
        location = index.base.tensors[index.get_stored_name(name)]
        if values.shape != location.shape:
            raise Refused(
                f"{self.directory} resizes {name} from {location.shape} to {values.shape}, which a patch cannot do."
            )
        return build_replacement(name, location, values.astype(get_numpy_dtype(location.dtype), copy=False))

    def _read_token_rows(self, module: str, values: np.ndarray, index: TensorIndex) -> Replace:
        """Despite their name, PEFT's trainable token deltas are the new rows themselves."""
        name = index.require_tensor(f"{module}.weight")
        tokens = self.config.get("trainable_token_indices")
        if isinstance(tokens, dict):
            tokens = next((token_ids for suffix, token_ids in tokens.items() if module.endswith(suffix)), None)
        if not (isinstance(tokens, list) and values.shape[:1] == (len(tokens),)) or not all(
            type(token) is int and abs(token) < 2**63 for token in tokens
        ):
            raise self._create_error(f"its trainable_token_indices do not match the rows saved for {module}")
        order = np.argsort(tokens)
        dtype = get_numpy_dtype(index.base.tensors[index.get_stored_name(name)].dtype)
        return Replace(name, values[order].astype(dtype), 0, np.array(tokens, np.int64)[order])

    def _get_setting(self, name: str, expected_type: type, default: Any) -> Any:
        value = self.config.get(name) or default
        if not isinstance(value, expected_type):
            raise self._create_error(f"its {name} is not a {expected_type.__name__}")
        return value

    def _create_error(self, cause: str) -> InvalidInput:
        return InvalidInput(f"{self.directory} is not a usable LoRA adapter: {cause}.")


def _find_unsupported_setting(config: Mapping[str, Any]) -> str | None:
    """Return the reason that the adapter is not additive, if any. Any enabled unknown setting counts as one."""
    if config.get("peft_type") != "LORA":
        return f"its peft_type is {config.get('peft_type')!r}, not 'LORA'"
    initialization = config.get("init_lora_weights", True)
    if initialization not in _ADDITIVE_INITIALIZATIONS:
        return f"with init_lora_weights={initialization!r} it expects altered base weights"
    for name in sorted(config.keys() - set(_SUPPORTED_SETTINGS.split())):
        if config[name]:
            reason = _UNSUPPORTED_SETTING_REASONS.get(name, "it uses a variant of LoRA that patchkit does not know")
            return f"{reason} ({name})"
    return None
