"""The position of a stored tensor in a loaded model's parameter, and converting edits between the two layouts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from patchkit.errors import InvalidInput
from patchkit.patch.edits import AddRows, LowRank


@dataclass(frozen=True)
class Placement:
    """The part of the loaded parameter `key`, of shape `parameter_shape`, that holds one stored tensor.

    `ranges` has the indices that it covers along each axis of the parameter, and `axes` the parameter's axis for each
    stored axis. An axis that is not in `axes` stacks experts, and its range has one index.
    """

    key: str
    parameter_shape: tuple[int, ...]
    ranges: tuple[range, ...]
    axes: tuple[int, ...]

    @classmethod
    def from_shape(cls, key: str, shape: tuple[int, ...]) -> "Placement":
        """Return the placement of a tensor that is loaded unchanged."""
        return cls(key, shape, tuple(map(range, shape)), tuple(range(len(shape))))

    @property
    def is_identity(self) -> bool:
        return self == Placement.from_shape(self.key, self.parameter_shape)

    @property
    def is_transposed(self) -> bool:
        return len(self.axes) > 1 and self.axes[-2] > self.axes[-1]


def convert_to_stored_edits(
    edit: AddRows | LowRank,
    placements: Mapping[str, Placement],
) -> Iterator[AddRows | LowRank]:
    """Split an edit to a loaded parameter among the stored tensors that `placements` puts in that parameter."""
    for name, placement in placements.items():
        if placement.is_identity:
            yield replace(edit, tensor=name)
            continue
        stack_axis_count = 0 if edit.expert is None else 1
        if sorted(placement.axes[-2:]) != [stack_axis_count, stack_axis_count + 1]:
            raise InvalidInput(f"The edit to {edit.tensor} does not address one matrix of the stored tensor {name}.")
        if edit.expert is not None and edit.expert not in placement.ranges[0]:
            continue
        stored_edit = _crop_edit(edit, placement)
        if stored_edit is not None:
            yield replace(stored_edit, tensor=name, expert=edit.expert if len(placement.axes) == 3 else None)


def convert_to_parameter_edit(edit: LowRank, placement: Placement) -> LowRank:
    """Return the edit to the 3-D parameter of `placement` that equals the stored `edit`. It is not transposed."""
    edit = edit.with_layout(transposed=placement.is_transposed)
    experts, rows, columns = placement.ranges
    _, height, width = placement.parameter_shape
    a = np.pad(edit.a, ((0, 0), (columns.start, width - columns.stop)))
    b = np.pad(edit.b, ((rows.start, height - rows.stop), (0, 0)))
    return LowRank(placement.key, a, b, expert=experts.start if edit.expert is None else edit.expert)


def _crop_edit(edit: AddRows | LowRank, placement: Placement) -> AddRows | LowRank | None:
    """Return `edit` for the matrix that `placement` covers, in its stored orientation. None if nothing remains."""
    slices = [slice(indices.start, indices.stop) for indices in placement.ranges[-2:]]
    if isinstance(edit, LowRank):
        b_slice, a_slice = slices[::-1] if edit.transposed else slices
        return LowRank(edit.tensor, edit.a[:, a_slice], edit.b[b_slice], edit.transposed != placement.is_transposed)
    start = slices[edit.axis].start
    is_inside = (start <= edit.indices) & (edit.indices < slices[edit.axis].stop)
    if not is_inside.any():
        return None
    values = edit.values[is_inside][:, slices[1 - edit.axis]]
    axis = 1 - edit.axis if placement.is_transposed else edit.axis
    return AddRows(edit.tensor, axis, edit.indices[is_inside] - start, values)
