"""Locating a checkpoint's tensors in a loaded model, through the conversions that transformers applies on loading."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from patchkit.checkpoint.names import find_multi_token_prediction_tensors
from patchkit.checkpoint.placement import Placement
from patchkit.errors import InvalidInput, Refused, require_extra
from patchkit.patch.identity import TensorInfo, get_canonical_name

with require_extra("compute"):
    from torch import Tensor
    from transformers import core_model_loading
    from transformers.conversion_mapping import get_model_conversion_mapping

# A canonical name has lost the prefix of its key, which some of transformers' patterns are anchored to.
_KEY_PREFIXES = (
    "",
    "model.",
    "language_model.model.",
    "model.language_model.",
    "language_model.",
    "model.transformer.",
)
_LAST_INDEX = re.compile(r".*\.(\d+)\.")


class UneditableTensor(Refused):
    """The loaded model has no writable view of a stored tensor."""


class WeightIndex:
    """The parameters and persistent buffers of `model`, by the canonical names of the tensors that they load from."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._state = model.state_dict(keep_vars=True)
        self._keys = {get_canonical_name(key): key for key in self._state}
        transforms = get_model_conversion_mapping(model)
        self._renamings = [entry for entry in transforms if isinstance(entry, core_model_loading.WeightRenaming)]
        self._converters = [entry for entry in transforms if isinstance(entry, core_model_loading.WeightConverter)]

    def find_owner(self, name: str) -> Tensor | None:
        """Return the parameter or buffer that the tensor `name` is loaded into. For an expert, that is its stack."""
        key = self._convert_name(name)[0]
        return None if key is None else self._state[key]

    def get_view(self, name: str, stored_shape: Sequence[int] | None = None) -> Tensor:
        """Return the writable part of the model that holds the tensor `name`, in its layout on disk."""
        if self.find_owner(name) is None:
            raise InvalidInput(f"The loaded model has no parameter for {name}.")
        view = self._find_view(name, stored_shape)
        if view is None:
            raise UneditableTensor(
                f"transformers rearranges {name} on loading, so it cannot be edited in memory. "
                "Write the patched model with `patchkit apply`, and load that."
            )
        return view

    def find_values(self, name: str, stored_shape: Sequence[int]) -> Tensor | None:
        """Return the model's values for the tensor `name`, in its layout on disk. They may be a copy."""
        if self.find_owner(name) is None:
            return None
        view = self._find_view(name, stored_shape)
        return self._reverted_tensors.get(name) if view is None else view

    def list_owners(self, names: Collection[str]) -> list[Tensor]:
        """Return the parameters and buffers that the tensors `names` are loaded into."""
        owners = [owner for owner in map(self.find_owner, names) if owner is not None]
        # A tensor that transformers splits has several owners, of which `find_owner` gives the first.
        if self._reverted_tensors.keys() <= set(names):
            owners += self._rearranged_state.values()
        return owners

    def find_dropped_tensors(self, names: Collection[str]) -> set[str]:
        """Return the `names` that the model's class leaves out by design, such as multi-token prediction layers."""
        patterns = getattr(self._model, "_keys_to_ignore_on_load_unexpected", None) or ()
        ignored_names = find_multi_token_prediction_tensors(names) | {
            name
            for name in names
            for pattern in patterns
            if re.search(pattern, name) or re.search(pattern, f"model.{name}")
        }
        return {name for name in ignored_names if self.find_owner(name) is None}

    def _convert_name(self, name: str) -> tuple[str | None, Any, str | None]:
        """Return the key that `name` is loaded into, and the converter and source pattern that apply to it, if any."""
        for prefix in _KEY_PREFIXES:
            renamed_key = core_model_loading.apply_renamings(prefix + name, self._renamings)
            for converter in self._converters:
                converted_key, pattern = converter.rename_source_key(renamed_key)
                if pattern is not None and get_canonical_name(converted_key) in self._keys:
                    return self._keys[get_canonical_name(converted_key)], converter, pattern
        for prefix in _KEY_PREFIXES:
            renamed_name = get_canonical_name(core_model_loading.apply_renamings(prefix + name, self._renamings))
            if renamed_name != name and renamed_name in self._keys:
                return self._keys[renamed_name], None, None
        return self._keys.get(name), None, None

    def group_placements(self, tensors: Mapping[str, TensorInfo]) -> dict[str, dict[str, Placement]]:
        """Return, for each state dict key, the placements of those `tensors` that are views of it."""
        placements: dict[str, dict[str, Placement]] = {}
        for name, info in tensors.items():
            placement = self.find_placement(name, info.shape)
            if placement is not None:
                placements.setdefault(placement.key, {})[name] = placement
        return placements

    def find_placement(self, name: str, stored_shape: Sequence[int] | None) -> Placement | None:
        """Return None if the tensor `name` is not loaded, or is rearranged so that no view can undo it."""
        key, converter, pattern = self._convert_name(name)
        if key is None or (converter is not None and not _has_view(converter)):
            return None
        ranges = [range(length) for length in self._state[key].shape]
        axes = list(range(len(ranges)))
        for operation in reversed(converter.operations if converter else []):
            shape = tuple(len(ranges[axis]) for axis in axes)
            if isinstance(operation, core_model_loading.Concatenate):
                length = shape[operation.dim] // len(converter.source_patterns)
                start = length * converter.source_patterns.index(pattern)
                ranges[axes[operation.dim]] = range(start, start + length)
            elif isinstance(operation, core_model_loading.MergeModulelist):
                expert_index = int(_LAST_INDEX.findall(name)[0])
                if expert_index >= shape[operation.dim]:
                    return None
                ranges[axes.pop(operation.dim)] = range(expert_index, expert_index + 1)
            elif not operation.check_dims or (stored_shape is not None and shape != tuple(stored_shape)):
                axes[operation.dim0], axes[operation.dim1] = axes[operation.dim1], axes[operation.dim0]
        return Placement(key, tuple(self._state[key].shape), tuple(ranges), tuple(axes))

    def _find_view(self, name: str, stored_shape: Sequence[int] | None) -> Tensor | None:
        placement = self.find_placement(name, stored_shape)
        if placement is None:
            return None
        weight = self._state[placement.key]
        if placement.is_identity:
            return weight
        stack_axes = [axis for axis in range(weight.ndim) if axis not in placement.axes]
        part = weight[tuple(slice(indices.start, indices.stop) for indices in placement.ranges)]
        return part.permute((*stack_axes, *placement.axes))[(0,) * len(stack_axes)]

    @cached_property
    def _rearranged_state(self) -> dict[str, Tensor]:
        """The entries of the state dict that come from a conversion which no view can undo."""
        # transformers keeps the conversions that matched a key when it loaded the model.
        converters = [
            entry.reverse_transform()
            for entry in getattr(self._model, "_weight_conversions", None) or ()
            if isinstance(entry, core_model_loading.WeightConverter) and not _has_view(entry)
        ]
        return {
            key: weight
            for key, weight in self._state.items()
            if core_model_loading.apply_converters(key, converters)[1] is not None
        }

    @cached_property
    def _reverted_tensors(self) -> dict[str, Tensor]:
        """`_rearranged_state` as `save_pretrained` would write it, by canonical name."""
        if not self._rearranged_state:
            return {}
        tensors = core_model_loading.revert_weight_conversion(self._model, self._rearranged_state)
        return {get_canonical_name(key): tensor for key, tensor in tensors.items()}


def _has_view(converter: Any) -> bool:
    """Whether `converter` only stacks experts, concatenates such stacks or transposes."""
    stack = core_model_loading.MergeModulelist
    operation_types = [type(operation) for operation in converter.operations]
    return len(converter.target_patterns) == 1 and [
        operation_type for operation_type in operation_types if operation_type is not core_model_loading.Transpose
    ] in ([], [stack], [stack, core_model_loading.Concatenate])
