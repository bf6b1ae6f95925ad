"""Finding the tensors of a base that an adapter's modules refer to."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from patchkit.checkpoint.module_names import ModuleNames
from patchkit.checkpoint.names import normalize_name
from patchkit.checkpoint.placement import Placement, convert_to_stored_edits
from patchkit.checkpoint.reader import Checkpoint
from patchkit.errors import InvalidInput
from patchkit.patch.edits import Edit, LowRank

# For each key of a loaded model's state dict, the placements of the stored tensors in it, by canonical name.
PlacementsByKey = Mapping[str, Mapping[str, Placement]]


class UnmatchedTensor(InvalidInput):
    """An adapter changes a parameter for which no stored tensor was found."""


class TensorIndex:
    """The tensors of `base`, with a tied head, by their names in a loaded model. `advice` ends its error messages.

    Names are matched by inference, or exactly if transformers' `placements` are given.
    """

    def __init__(
        self, base: Checkpoint, adapter_directory: Path, advice: str, placements: PlacementsByKey | None = None
    ) -> None:
        self.base = base
        self._adapter_directory = adapter_directory
        self._advice = advice
        self._tied_pair = base.find_tied_pair() or ()
        # Each normalized name maps to pairs of a full name and the canonical name of a stored tensor.
        self._candidates: dict[str, list[tuple[str, str]]] = {}
        if placements is None:
            pairs = [(name, name) for name in base.base.tensors]
            placements = ModuleNames(base.base).group_expert_placements()
        else:
            pairs = [
                (key, name)
                for key, members in placements.items()
                for name, placement in members.items()
                if placement.is_identity
            ]
        pairs += [(head, head) for head in self._tied_pair[:1]]
        for key, name in pairs:
            self._candidates.setdefault(normalize_name(key), []).append((key, name))
        self._stacks = {normalize_name(key): members for key, members in placements.items()}

    def find_tensor(self, key: str) -> str | None:
        """Return the canonical name of the tensor that the loaded model calls `key`, if exactly one matches."""
        candidates = self._candidates.get(normalize_name(key), [])
        if len(candidates) > 1:
            candidates = [(full_name, name) for full_name, name in candidates if f".{key}".endswith(f".{full_name}")]
        return candidates[0][1] if len(candidates) == 1 else None

    def require_tensor(self, key: str) -> str:
        name = self.find_tensor(key)
        if name is None:
            raise self.create_unmatched_error(key)
        return name

    def create_unmatched_error(self, key: str) -> UnmatchedTensor:
        return UnmatchedTensor(
            f"{self._adapter_directory} changes {key}, which {self.base.directory} does not have. "
            f"If that is the adapter's base, it stores the tensor under another name. {self._advice}"
        )

    def get_stored_name(self, name: str) -> str:
        """Return the tensor that holds the values of `name`: for a tied head, its embedding."""
        return self._tied_pair[1] if self._tied_pair and name in self._tied_pair else name

    def find_stack(self, key: str) -> Mapping[str, Placement]:
        """Return the placements of the stored tensors in the stack of experts `key`. It is empty if there is none."""
        return self._stacks.get(normalize_name(key), {})


def get_stack_shape(stack: Mapping[str, Placement]) -> tuple[int, ...]:
    return next(iter(stack.values())).parameter_shape


def iterate_expert_edits(stack: Mapping[str, Placement], a: np.ndarray, b: np.ndarray) -> Iterator[Edit]:
    """Yield the stored edits that add `b @ a` to `stack`. a: (experts, rank, width) and b: (experts, height, rank)."""
    for name, placement in stack.items():
        for expert in placement.ranges[0]:
            edit = LowRank(placement.key, a[expert], b[expert], expert=expert)
            yield from convert_to_stored_edits(edit, {name: placement})
