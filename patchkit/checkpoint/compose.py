"""Several patches on one base: their order, where they overlap, and what cannot be combined."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from patchkit.checkpoint.record import AppliedPatchRecord
from patchkit.errors import BaseMismatch, InvalidInput, Refused
from patchkit.patch.edits import (
    Edit,
    LowRank,
    Replace,
    Untie,
    get_expert_index,
    get_untied_sources,
    group_by_tensor,
    select_expert_edits,
)
from patchkit.patch.manifest import Base, Patch, format_title


@dataclass(frozen=True)
class TensorEditGroup:
    """One patch's edits to a tensor. `name` is what the patch calls that tensor."""

    patch: Patch
    name: str
    edits: Sequence[Edit]


@dataclass(frozen=True)
class Overlap:
    """Two patches, by id, that both edit a tensor. Without `same_values`, they edit disjoint elements."""

    tensor: str
    patches: tuple[str, str]
    same_values: bool


class Combination:
    """Patches that can be applied together. They are sorted by id, so the input order is irrelevant."""

    def __init__(self, patches: Iterable[Patch]) -> None:
        self.patches = sorted(patches, key=lambda patch: patch.id)
        if not self.patches:
            raise InvalidInput("There are no patches to apply.")
        self.base = self.patches[0].base
        for pair in combinations(self.patches, 2):
            _require_compatible(*pair)
        self.untied = get_untied_sources(edit for patch in self.patches for edit in patch.edits)
        self._edits_by_tensor = [group_by_tensor(patch.edits) for patch in self.patches]
        for overlap, *groups in self._overlapping_groups:
            if _edits_overlap(*([edit for edit in group.edits if isinstance(edit, Replace)] for group in groups)):
                raise Refused(
                    f"{_format_pair(*(group.patch for group in groups))} replace the same values in {overlap.tensor}. "
                    "Apply only one of them."
                )

    @property
    def pinned_base(self) -> Base:
        """The base as the first patch with a Hub repository describes it."""
        return next((patch.base for patch in self.patches if patch.base.repository), self.base)

    @property
    def overlaps(self) -> list[Overlap]:
        return [overlap for overlap, _, _ in self._overlapping_groups]

    def get_edit_groups(self, tensor: str, tied_to: str | None = None) -> list[TensorEditGroup]:
        """Return each patch's edits to `tensor`. A patch that leaves a head tied gives its edits to `tied_to`."""
        groups = []
        for patch, edits_by_tensor in zip(self.patches, self._edits_by_tensor, strict=True):
            name = tensor if tensor in edits_by_tensor else tied_to
            if name is not None and name in edits_by_tensor:
                groups.append(TensorEditGroup(patch, name, edits_by_tensor[name]))
        return groups

    @cached_property
    def _overlapping_groups(self) -> list[tuple[Overlap, TensorEditGroup, TensorEditGroup]]:
        return [
            (Overlap(name, (first.patch.id, second.patch.id), _edits_overlap(first.edits, second.edits)), first, second)
            for name in sorted(set().union(*self._edits_by_tensor))
            for first, second in combinations(self.get_edit_groups(name, self.untied.get(name)), 2)
        ]


def format_patch_title(patch: Patch | AppliedPatchRecord) -> str:
    """Return the quoted label and the start of the id, for a message."""
    return format_title(repr(patch.label), patch.id)


def _format_pair(first: Patch, second: Patch) -> str:
    return f"{format_patch_title(first)} and {format_patch_title(second)}"


def _require_compatible(first: Patch, second: Patch) -> None:
    if first.id == second.id:
        raise Refused(f"{format_patch_title(first)} is given twice. A patch can be applied only once.")
    if first.base.tensors != second.base.tensors:
        raise BaseMismatch(
            f"{_format_pair(first, second)} have different bases. "
            "If one was made from the other's result, apply them in turn. Otherwise, use `patchkit rebase`."
        )
    if {entry["id"] for entry in first.lineage} & {entry["id"] for entry in second.lineage}:
        raise Refused(
            f"{_format_pair(first, second)} hold the same edits, which would be applied twice: "
            "one includes the other, or both include a third. Apply only one of them."
        )
    untied_sources = [get_untied_sources(patch.edits) for patch in (first, second)]
    if all(untied_sources) and untied_sources[0] != untied_sources[1]:
        raise Refused(f"{_format_pair(first, second)} disagree about which tensors are tied.")


def _edits_overlap(first_edits: Sequence[Edit], second_edits: Sequence[Edit]) -> bool:
    """Whether any element of a tensor is covered by both lists of edits."""
    experts = {get_expert_index(edit) for edit in (*first_edits, *second_edits)}
    if experts <= {None}:
        return _has_common_element(first_edits, second_edits)
    first_stack_edits = [edit for edit in first_edits if get_expert_index(edit) is None]
    second_stack_edits = [edit for edit in second_edits if get_expert_index(edit) is None]
    return _has_common_element(first_stack_edits, second_stack_edits) or any(
        _has_common_element(select_expert_edits(first_edits, expert), select_expert_edits(second_edits, expert))
        for expert in experts
        if expert is not None
    )


def _has_common_element(first_edits: Sequence[Edit], second_edits: Sequence[Edit]) -> bool:
    return any(
        isinstance(first, LowRank)
        or isinstance(second, LowRank)
        or first.indices is None
        or second.indices is None
        or first.axis != second.axis
        or np.isin(first.indices, second.indices).any()
        for first in first_edits
        for second in second_edits
        if not isinstance(first, Untie) and not isinstance(second, Untie)
    )
