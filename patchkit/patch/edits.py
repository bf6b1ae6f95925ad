"""The four kinds of edit, and the validation that each must pass before any weight changes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from patchkit.errors import InvalidInput
from patchkit.patch.identity import HEADS, TensorInfo
from patchkit.patch.tensorfile import get_array_bytes, get_dtype_code, is_finite, split_chunks, view_as_unsigned

FLOATS = ("F32", "F16", "BF16")


@dataclass(frozen=True, eq=False)
class AddRows:
    """Add fp32 `values[i]` to the slice at `indices[i]` along `axis`. Indices are int64 and increase.

    With `expert`, the tensor is a 3-D stack, and `axis` is an axis of the matrix `tensor[expert]`.
    """

    kind: ClassVar = "add_rows"
    tensor: str
    axis: int
    indices: np.ndarray
    values: np.ndarray
    expert: int | None = None


@dataclass(frozen=True, eq=False)
class LowRank:
    """Add `b @ a`, or its transpose, to a matrix. a: (rank, in) and b: (out, rank), in fp32.

    `module` is the linear layer's name in the loaded model, when PEFT can adapt it. With `expert`, the tensor is a 3-D
    stack, and the matrix is `tensor[expert]`.
    """

    kind: ClassVar = "low_rank"
    tensor: str
    a: np.ndarray
    b: np.ndarray
    transposed: bool = False
    module: str | None = None
    expert: int | None = None

    def with_layout(self, *, transposed: bool) -> "LowRank":
        """Return an equivalent edit with this value of `transposed`, swapping the factors if it differs."""
        return self if transposed == self.transposed else replace(self, a=self.b.T, b=self.a.T, transposed=transposed)


@dataclass(frozen=True, eq=False)
class Replace:
    """Overwrite slices as in `AddRows`, or without indices the whole tensor. Values have the tensor's dtype."""

    kind: ClassVar = "replace"
    tensor: str
    values: np.ndarray
    axis: int = 0
    indices: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Untie:
    """Create the output head `tensor` as a copy of the base's `source`, and untie the two in the config."""

    kind: ClassVar = "untie"
    tensor: str
    source: str


Edit = AddRows | LowRank | Replace | Untie


def group_by_tensor(edits: Iterable[Edit]) -> dict[str, list[Edit]]:
    """Group edits by the tensor that they change, keeping their order."""
    groups: dict[str, list[Edit]] = {}
    for edit in edits:
        groups.setdefault(edit.tensor, []).append(edit)
    return groups


def get_expert_index(edit: Edit) -> int | None:
    return edit.expert if isinstance(edit, AddRows | LowRank) else None


def get_target_shape(edit: Edit, tensor_shape: Sequence[int]) -> tuple[int, ...]:
    """Return the shape that `edit` addresses: that of one expert's matrix, or else `tensor_shape`."""
    return tuple(tensor_shape if get_expert_index(edit) is None else tensor_shape[1:])


def select_expert_edits(edits: Iterable[Edit], expert: int) -> list[Edit]:
    """Return the part of the `edits` to a 3-D tensor that falls in `tensor[expert]`, as edits to that matrix."""
    selected: list[Edit] = []
    for edit in edits:
        if isinstance(edit, AddRows | LowRank) and edit.expert is not None:
            if edit.expert == expert:
                selected.append(replace(edit, expert=None))
        elif isinstance(edit, AddRows | Replace):
            if edit.indices is None:
                selected.append(replace(edit, values=edit.values[expert]))
            elif edit.axis > 0:
                selected.append(replace(edit, axis=edit.axis - 1, values=edit.values[:, expert]))
            elif expert in edit.indices:
                matrix = edit.values[edit.indices.searchsorted(expert)]
                selected.append(replace(edit, indices=np.arange(len(matrix), dtype=np.int64), values=matrix))
    return selected


def get_untied_sources(edits: Iterable[Edit]) -> dict[str, str]:
    """Return the source tensor of each head that `edits` untie."""
    return {edit.tensor: edit.source for edit in edits if isinstance(edit, Untie)}


def get_initial_tensors(edits: Iterable[Edit], base: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    """Return the tensors of `base`, plus the heads that `edits` untie."""
    tensors = dict(base)
    for edit in edits:
        if isinstance(edit, Untie):
            if edit.tensor not in HEADS or edit.tensor in tensors or edit.source not in base:
                raise InvalidInput(f"Cannot untie {edit.tensor} from {edit.source}: the base does not tie them.")
            tensors[edit.tensor] = base[edit.source]
    return tensors


def check_edits(edits: Sequence[Edit], base: Mapping[str, TensorInfo]) -> None:
    """Raise unless every edit fits its tensor and holds only finite values."""
    tensors = get_initial_tensors(edits, base)
    for name, group in group_by_tensor(edits).items():
        if name not in tensors:
            raise InvalidInput(f"The patch edits {name}, which its base does not have.")
        if sum(isinstance(edit, Replace) for edit in group) > 1:
            raise InvalidInput(f"The patch has more than one replace edit for {name}.")
        for edit in group:
            problem = None if isinstance(edit, Untie) else _find_problem(edit, tensors[name])
            if problem:
                raise InvalidInput(f"The {edit.kind} edit to {name} is invalid: {problem}.")


def _find_problem(edit: AddRows | LowRank | Replace, target: TensorInfo) -> str | None:
    if target.dtype not in FLOATS:
        return f"only fp32, fp16 and bf16 tensors can be edited, and this one is {target.dtype}"
    arrays = (edit.a, edit.b) if isinstance(edit, LowRank) else (edit.values,)
    dtype = target.dtype if isinstance(edit, Replace) else "F32"
    if any(get_dtype_code(array) != dtype for array in arrays):
        return f"its values must be {dtype}"
    shape = get_target_shape(edit, target.shape)
    problem = _find_expert_problem(edit, target.shape) or (
        _find_factor_problem(edit, shape) if isinstance(edit, LowRank) else _find_slice_problem(edit, shape)
    )
    if problem:
        return problem
    if not all(array.size and _is_finite(array) for array in arrays):
        return "it is empty or holds NaN or infinity"
    return None


def _is_finite(array: np.ndarray) -> bool:
    return all(
        is_finite(view_as_unsigned(np.frombuffer(chunk, array.dtype)), get_dtype_code(array))
        for chunk in split_chunks([get_array_bytes(array)])
    )


def _find_expert_problem(edit: Edit, shape: tuple[int, ...]) -> str | None:
    expert = get_expert_index(edit)
    if expert is None:
        return None
    if len(shape) != 3 or not 0 <= expert < shape[0]:
        return f"a tensor of shape {shape} has no expert {expert}"
    if isinstance(edit, LowRank) and edit.module is not None:
        return f"an expert is not a linear layer, but its module is {edit.module!r}"
    return None


def _find_factor_problem(edit: LowRank, shape: tuple[int, ...]) -> str | None:
    if edit.a.ndim == edit.b.ndim == 2 and len(edit.a) == edit.b.shape[1]:
        product_shape = (len(edit.b), edit.a.shape[1])
        if shape == (product_shape[::-1] if edit.transposed else product_shape):
            return None
    return f"factors of shapes {edit.b.shape} and {edit.a.shape} do not fit a tensor of shape {shape}"


def _find_slice_problem(edit: AddRows | Replace, shape: tuple[int, ...]) -> str | None:
    indices = edit.indices
    axis = edit.axis
    if indices is not None:
        if not 0 <= axis < len(shape):
            return f"a tensor of shape {shape} has no axis {axis}"
        if indices.dtype != np.int64 or indices.ndim != 1 or not indices.size or (indices[1:] <= indices[:-1]).any():
            return "its indices must be a non-empty, strictly increasing int64 vector"
        if indices[0] < 0 or indices[-1] >= shape[axis]:
            return f"its indices run from {indices[0]} to {indices[-1]}, out of the range 0 to {shape[axis] - 1}"
        shape = (len(indices), *shape[:axis], *shape[axis + 1 :])
    return None if edit.values.shape == shape else f"its values have shape {edit.values.shape}, not {shape}"
