"""Converting a patch's edits to a PEFT adapter. Edits to experts become `target_parameters`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from patchkit.checkpoint.architectures import TRANSPOSED_EXPERT_MODEL_TYPES, is_conv1d_weight
from patchkit.checkpoint.module_names import EXPERT_STACKS, ModuleNames
from patchkit.checkpoint.peft_import import EXPERT_LAYOUT_VERSION, TOKEN_ROWS_KEY
from patchkit.checkpoint.placement import Placement, convert_to_parameter_edit
from patchkit.checkpoint.token_rows import TokenRows, list_edited_tokens
from patchkit.errors import Refused
from patchkit.patch import adapter
from patchkit.patch.edits import (
    AddRows,
    Edit,
    LowRank,
    Replace,
    Untie,
    get_target_shape,
    group_by_tensor,
    select_expert_edits,
)
from patchkit.patch.manifest import Base

# PEFT refuses a LoRA without a target module, unless `target_modules` has this value.
_NO_TARGET_MODULES = "dummy-target-modules"


@dataclass(frozen=True)
class PeftAdapter:
    """The contents of `adapter_config.json` and `adapter_model.safetensors`."""

    config: dict[str, Any]
    tensors: dict[str, np.ndarray]


def convert_to_low_rank(edit: AddRows | LowRank, shape: Sequence[int]) -> LowRank:
    """Return `edit` to a tensor of `shape` as `b @ a` in the stored layout. Each edited row or column adds one rank."""
    if isinstance(edit, AddRows):
        selector = np.zeros((get_target_shape(edit, shape)[edit.axis], len(edit.indices)), np.float32)
        selector[edit.indices, np.arange(len(edit.indices))] = 1
        edit = LowRank(edit.tensor, edit.values, selector, transposed=edit.axis == 1, expert=edit.expert)
    return edit.with_layout(transposed=False)


def build_peft_adapter(edits: Sequence[Edit], base: Base, token_rows: TokenRows) -> PeftAdapter:
    """Return an adapter with one rank and no scale that adds what `edits` add to `base`."""
    names = ModuleNames(base)
    placements = {
        name: placement
        for stack in names.group_expert_placements().values()
        for name, placement in stack.items()
        if names.is_name_known(name)
    }
    module_edits = []
    expert_edits: list[LowRank] = []
    for edit in edits:
        if isinstance(edit, Untie):
            raise _create_refusal("it unties the output head from the embedding")
        if isinstance(edit, Replace):
            raise _create_refusal(f"it replaces values in {edit.tensor}, and LoRA can only add")
        if edit.tensor in token_rows:
            continue
        if edit.tensor in placements:
            expert_edits += _iterate_parameter_edits(edit, base.tensors[edit.tensor].shape, placements[edit.tensor])
        else:
            module_edits.append(_convert_to_module_edit(edit, base, names))
    module_edits = adapter.merge_edits(module_edits)
    expert_edits = adapter.merge_edits(expert_edits)
    rank = max((len(edit.a) for edit in (*module_edits, *expert_edits)), default=1)
    module_edits = [adapter.pad_rank(edit, rank) for edit in module_edits]

    config = adapter.build_adapter_config(module_edits, base.repository, base.commit, rank)
    tensors = {adapter.get_factor_key(edit, factor): getattr(edit, factor) for edit in module_edits for factor in "ab"}
    if expert_edits:
        config["target_parameters"] = sorted({edit.tensor for edit in expert_edits})
        config["peft_version"] = ".".join(map(str, EXPERT_LAYOUT_VERSION))
        shapes = {placement.key: placement.parameter_shape for placement in placements.values()}
        is_transposed = base.model_type in TRANSPOSED_EXPERT_MODEL_TYPES
        tensors |= _build_stack_factors(expert_edits, shapes, rank, is_transposed=is_transposed)
    if token_rows:
        modules = {name: _require_vocabulary_module(name, base) for name in token_rows}
        config["trainable_token_indices"] = {
            modules[name]: tokens for name, tokens in list_edited_tokens(edits).items()
        }
        tensors |= {get_token_rows_key(name, base): rows for name, rows in token_rows.items()}
        if not (module_edits or expert_edits):
            config["target_modules"] = _NO_TARGET_MODULES
    return PeftAdapter(config, tensors)


def get_token_rows_key(tensor: str, base: Base) -> str:
    return f"base_model.model.{_require_vocabulary_module(tensor, base)}.{TOKEN_ROWS_KEY}"


def list_adapted_modules(config: Mapping[str, Any]) -> list[str]:
    """Return the names of the modules and parameters that the config of an export changes."""
    modules = [] if config["target_modules"] == _NO_TARGET_MODULES else config["target_modules"]
    return [*modules, *config.get("target_parameters", ()), *config.get("trainable_token_indices", ())]


def _require_vocabulary_module(tensor: str, base: Base) -> str:
    module = ModuleNames(base).find_vocabulary_module(tensor)
    if module is None:
        raise _create_refusal(f"the name of the module of {tensor} is not known for model_type {base.model_type!r}")
    return module


def _convert_to_module_edit(edit: AddRows | LowRank, base: Base, names: ModuleNames) -> LowRank:
    if isinstance(edit, LowRank) and edit.module:
        return edit
    module = names.find_linear_module(edit.tensor)
    if module is None:
        raise _create_refusal(
            f"{edit.tensor} is not the weight of a linear layer whose name is known for model_type {base.model_type!r}"
        )
    edit = convert_to_low_rank(edit, base.tensors[edit.tensor].shape)
    return replace(edit.with_layout(transposed=is_conv1d_weight(base.model_type, edit.tensor)), module=module)


def _iterate_parameter_edits(
    edit: AddRows | LowRank, shape: tuple[int, ...], placement: Placement
) -> Iterator[LowRank]:
    if len(shape) == 2 or edit.expert is not None:
        yield convert_to_parameter_edit(convert_to_low_rank(edit, shape), placement)
        return
    for expert in range(shape[0]):
        for expert_edit in select_expert_edits([edit], expert):
            assert isinstance(expert_edit, AddRows)
            yield from _iterate_parameter_edits(replace(expert_edit, expert=expert), shape, placement)


def _build_stack_factors(
    edits: Sequence[LowRank], shapes: Mapping[str, tuple[int, ...]], rank: int, *, is_transposed: bool
) -> dict[str, np.ndarray]:
    """Follows PEFT's `ParamWrapper`: A is (experts × rank, in), and B is (out, rank × experts)."""
    edits_by_key = group_by_tensor(edits)
    tensors = {}
    for key, stack_edits in edits_by_key.items():
        expert_count, height, width = shapes[key]
        a = np.zeros((expert_count, rank, width), np.float32)
        b = np.zeros((expert_count, height, rank), np.float32)
        for edit in stack_edits:
            assert isinstance(edit, LowRank)
            a[edit.expert, : len(edit.a)] = edit.a
            b[edit.expert, :, : len(edit.a)] = edit.b
        if is_transposed:
            a, b = b.mT, a.mT
        # The wrapper of each later parameter of the module contains this one as its base_layer.
        module, _, stack = key.rpartition(".")
        later_stacks = EXPERT_STACKS[EXPERT_STACKS.index(stack) + 1 :]
        depth = sum(f"{module}.{later_stack}" in edits_by_key for later_stack in later_stacks)
        prefix = f"base_model.model.{module}{'.base_layer' * depth}"
        tensors[f"{prefix}.lora_A.weight"] = a.reshape(expert_count * rank, -1)
        tensors[f"{prefix}.lora_B.weight"] = b.transpose(1, 2, 0).reshape(-1, rank * expert_count)
    return tensors


def _create_refusal(reason: str) -> Refused:
    return Refused(f"LoRA cannot express this patch: {reason}. Use `patchkit apply` to write a patched model.")
