"""The arithmetic of applying edits, as docs/format.md defines it. It gives the same bytes on every machine.

Replacements come first, then additions in order in fp32, and the sum is rounded once. No element depends on another, so
a tensor can be edited a block at a time. Here every tensor is a matrix whose rows run along its last axis.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from patchkit.errors import InvalidInput
from patchkit.patch.edits import AddRows, Edit, LowRank, Replace, Untie, get_expert_index, select_expert_edits
from patchkit.patch.low_rank import LowRankProduct
from patchkit.patch.rounding import Accumulator, round_values
from patchkit.patch.tensorfile import get_dtype_code, is_finite, view_as_unsigned

# Smaller blocks make threads contend for the GIL, and larger ones exceed the CPU cache.
BLOCK_ELEMENTS = 2**18
# Above this fraction of a block, gathering single elements costs more than one pass per rank over all of them.
MAX_RECOMPUTED_FRACTION = 0.08


def apply_edits(weight: np.ndarray, edits: Sequence[Edit]) -> np.ndarray:
    """Return a new array with the edits applied."""
    result = np.array(weight, order="C")
    matrix = view_as_unsigned(result).reshape(get_matrix_shape(weight.shape))
    editor = create_editor(get_dtype_code(weight), weight.shape, edits)
    for rows in split_row_blocks(weight.shape):
        editor.edit_block(matrix[rows.start : rows.stop], rows)
    return result


def get_matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def split_row_blocks(shape: Sequence[int]) -> Iterator[range]:
    """Split a tensor's rows into blocks."""
    height, width = get_matrix_shape(shape)
    if width:
        step = max(1, BLOCK_ELEMENTS // width)
        yield from (range(start, min(start + step, height)) for start in range(0, height, step))


def narrow_edits(edits: Sequence[Edit]) -> tuple[int, np.ndarray | None, Sequence[Edit]]:
    """Return the axis and indices of the slices that `edits` touch, and the same edits for those slices alone.

    The indices are None when the edits are not confined to slices along one axis of the tensor.
    """
    sliced = [
        (edit, edit.indices)
        for edit in edits
        if isinstance(edit, AddRows | Replace) and edit.indices is not None and get_expert_index(edit) is None
    ]
    if len(sliced) < len(edits) or len({edit.axis for edit, _ in sliced}) != 1:
        return 0, None, edits
    edited_indices = np.unique(np.concatenate([indices for _, indices in sliced]))
    narrowed = [replace(edit, indices=edited_indices.searchsorted(indices)) for edit, indices in sliced]
    return sliced[0][0].axis, edited_indices, narrowed


def find_edited_slices(shape: tuple[int, ...], edits: Sequence[Edit]) -> tuple[int, np.ndarray | None]:
    """Return the axis and indices of the matrix rows or columns that `edits` can change. None means all of them."""
    return narrow_edits([_convert_to_matrix_edit(edit, shape) for edit in order_steps(edits)])[:2]


def select_block_slices(axis: int, indices: np.ndarray | None, rows: range) -> tuple[Any, range]:
    """Return the NumPy index of the slices `indices` in the block `rows`, and their rows in the narrowed matrix."""
    if indices is None:
        return ..., rows
    if axis == 1:
        return (slice(None), indices), rows
    first, last = indices.searchsorted((rows.start, rows.stop))
    return indices[first:last] - rows.start, range(first, last)


def order_steps(edits: Sequence[Edit]) -> list[AddRows | LowRank | Replace]:
    """Return the edits that change values, in execution order."""
    steps = [edit for edit in edits if not isinstance(edit, Untie)]
    return sorted(steps, key=lambda edit: not isinstance(edit, Replace))


def build_overflow_error(tensor: str, dtype: str) -> InvalidInput:
    return InvalidInput(f"The edits to {tensor} give NaN or infinity in {dtype}.")


def create_editor(dtype: str, shape: tuple[int, ...], edits: Sequence[Edit]) -> "MatrixEditor | ExpertStackEditor":
    if any(get_expert_index(edit) is not None for edit in edits):
        return ExpertStackEditor(dtype, shape, edits)
    return MatrixEditor(dtype, shape, edits)


class MatrixEditor:
    """Applies edits without an `expert` to one tensor, block by block."""

    def __init__(self, dtype: str, shape: tuple[int, ...], edits: Sequence[Edit]) -> None:
        matrix_edits = [_convert_to_matrix_edit(edit, shape) for edit in order_steps(edits)]
        self._axis, self._indices, self._steps = narrow_edits(matrix_edits)
        self._products: dict[Edit, LowRankProduct] = {
            edit: LowRankProduct(edit) for edit in self._steps if isinstance(edit, LowRank)
        }
        # fp32 keeps the bits that BLAS changes, and NumPy's fp16 conversions cost more than bracketing saves.
        last_product = self._products.get(self._steps[-1]) if self._steps and dtype == "BF16" else None
        self._bracketed_product = last_product if last_product and last_product.can_bracket else None
        self._dtype = dtype
        self._buffer_shape: tuple[int, ...] = ()

    def edit_block(self, block: np.ndarray, rows: range) -> None:
        """Edit in place a contiguous `block` that holds the bits of `rows`, as unsigned integers."""
        block_index, rows = select_block_slices(self._axis, self._indices, rows)
        if not (rows and self._steps):
            return
        bits = np.ascontiguousarray(block[block_index])
        if bits.shape != self._buffer_shape:
            # Allocating buffers for every block would cost more than the arithmetic.
            self._buffer_shape = bits.shape
            self._accumulator = Accumulator(self._dtype, bits.shape)
            self._work_buffers = [Accumulator(self._dtype, bits.shape) for _ in range(2)]
        # Leaving errstate also restores the buffer size.
        with np.errstate(over="ignore", invalid="ignore"):
            # NumPy copies broadcast rows that are shorter than its buffer, which doubles the time of a product.
            np.setbufsize(256)
            self._accumulator.load_block(bits)
            *earlier_steps, last_step = self._steps
            for edit in earlier_steps:
                self._apply_step(edit, rows)
            if self._bracketed_product and not self._round_bracketed(self._bracketed_product, rows, bits):
                self._bracketed_product = None
            if not self._bracketed_product:
                self._apply_step(last_step, rows)
                self._accumulator.round_into(bits)
        if not is_finite(bits, self._dtype):
            raise build_overflow_error(self._steps[0].tensor, self._dtype)
        if self._indices is not None:
            block[block_index] = bits

    def _apply_step(self, edit: Edit, rows: range) -> None:
        total = self._accumulator.total
        if isinstance(edit, LowRank):
            self._products[edit].add_to(total, rows, *(buffer.total for buffer in self._work_buffers))
        elif isinstance(edit, AddRows | Replace):
            index, value_rows = select_block_slices(edit.axis, edit.indices, rows)
            is_column_edit = edit.axis == 1 and edit.indices is not None
            values = (edit.values.T if is_column_edit else edit.values)[value_rows.start : value_rows.stop]
            total[index] = total[index] + values if isinstance(edit, AddRows) else values

    def _round_bracketed(self, product: LowRankProduct, rows: range, bits: np.ndarray) -> bool:
        """Write the rounded total + product to `bits`, or return False if too many elements need the ordered sum.

        Addition and rounding are monotonic, so an element whose two bounds round to one value has that value.
        """
        total = self._accumulator.total
        lower, upper = self._work_buffers
        product.bracket_product(rows, lower.total, upper.total)
        lower.total += total
        lower.round_into(bits)
        upper.total += total
        upper_bits = np.empty_like(bits)
        upper.round_into(upper_bits)
        indices = np.flatnonzero(bits != upper_bits)
        if len(indices) > MAX_RECOMPUTED_FRACTION * bits.size:
            return False
        if len(indices):
            bits.put(indices, round_values(total.take(indices) + product.compute_elements(rows, indices), self._dtype))
        return True


class ExpertStackEditor:
    """Applies edits to a 3-D stack of experts. It holds the `MatrixEditor` of one expert at a time."""

    def __init__(self, dtype: str, shape: tuple[int, ...], edits: Sequence[Edit]) -> None:
        self._dtype = dtype
        self._matrix_shape = shape[1:]
        self._edits = edits
        self._expert: int | None = None

    def edit_block(self, block: np.ndarray, rows: range) -> None:
        height = self._matrix_shape[0]
        for expert in range(rows.start // height, (rows.stop - 1) // height + 1):
            if expert != self._expert:
                self._expert = expert
                self._editor = MatrixEditor(self._dtype, self._matrix_shape, select_expert_edits(self._edits, expert))
            offset = expert * height
            start = max(rows.start, offset)
            stop = min(rows.stop, offset + height)
            self._editor.edit_block(block[start - rows.start : stop - rows.start], range(start - offset, stop - offset))


def _convert_to_matrix_edit(edit: AddRows | LowRank | Replace, shape: tuple[int, ...]) -> Edit:
    """Return `edit` for the tensor as a matrix, with nothing transposed.

    An expert's column edit keeps only that expert's values, so it serves `find_edited_slices` and cannot be applied.
    """
    height, width = get_matrix_shape(shape)
    if isinstance(edit, LowRank):
        return edit.with_layout(transposed=False)
    if isinstance(edit, AddRows) and edit.expert is not None:
        offset = edit.expert * shape[1] if edit.axis == 0 else 0
        return replace(edit, indices=edit.indices + offset, expert=None)
    if edit.indices is None:
        return replace(edit, values=edit.values.reshape(height, width))
    if edit.axis == len(shape) - 1:
        return replace(edit, axis=1, values=edit.values.reshape(-1, height))
    rows = np.arange(height).reshape(shape[:-1]).take(edit.indices, edit.axis).ravel()
    return replace(edit, axis=0, indices=rows, values=np.moveaxis(edit.values, 0, edit.axis).reshape(-1, width))
