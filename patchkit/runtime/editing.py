"""Editing a loaded model temporarily, with the same results as applying the edits on disk."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from patchkit.checkpoint.parallel import MAX_THREADS, map_in_parallel
from patchkit.errors import require_extra
from patchkit.patch import arithmetic
from patchkit.patch.edits import Edit, check_edits, get_expert_index, select_expert_edits
from patchkit.patch.manifest import Base
from patchkit.patch.tensorfile import get_numpy_dtype
from patchkit.runtime.parameters import iterate_edit_targets

with require_extra("compute"):
    import torch
    from torch import Tensor, nn

    from patchkit.runtime.device_arithmetic import compute_edited_values, get_torch_dtype
    from patchkit.runtime.snapshots import select_snapshot_devices

# The device types whose kernels round to nearest and keep subnormal numbers, as the format requires.
EXACT_DEVICE_TYPES = {"cuda"}


@dataclass(frozen=True)
class _Target:
    """`edits` apply to `weight[index]`, whose stored dtype is `dtype`."""

    weight: Tensor
    index: Any
    dtype: str
    edits: Sequence[Edit]


@contextmanager
def apply_edits_temporarily(model: nn.Module, edits: Sequence[Edit], base: Base) -> Iterator[None]:
    """Apply edits inside the context, then restore the saved values. `model` is assumed to hold `base`.

    Results are rounded to the base's stored dtypes even if the model was loaded in a wider one.
    """
    check_edits(edits, base.tensors)
    with ExitStack() as undo:
        targets = [
            _find_target(matrix, base.tensors[source].dtype, matrix_edits)
            for _, source, group, weight in iterate_edit_targets(model, edits, base, undo)
            for matrix, matrix_edits in _split_by_expert(weight, group)
        ]
        _save_originals(targets, undo)
        _edit_on_host([target for target in targets if target.weight.device.type not in EXACT_DEVICE_TYPES])
        _edit_on_device([target for target in targets if target.weight.device.type in EXACT_DEVICE_TYPES])
        yield


def _split_by_expert(weight: Tensor, edits: Sequence[Edit]) -> list[tuple[Tensor, Sequence[Edit]]]:
    """If every edit has an `expert`, return each edited expert's matrix and edits, so that no other is copied."""
    experts = {get_expert_index(edit) for edit in edits}
    if not experts or None in experts:
        return [(weight, edits)]
    return [(weight[expert], select_expert_edits(edits, expert)) for expert in experts if expert is not None]


def _find_target(weight: Tensor, dtype: str, edits: Sequence[Edit]) -> _Target:
    axis, indices, edits = arithmetic.narrow_edits(edits)
    index = ... if indices is None else (*[slice(None)] * axis, torch.from_numpy(indices))
    return _Target(weight, index, dtype, edits)


def _save_originals(targets: Sequence[_Target], undo: ExitStack) -> None:
    originals = [target.weight[target.index] for target in targets]
    for target, original, device in zip(targets, originals, select_snapshot_devices(originals), strict=True):
        undo.callback(assign_values, target.weight, target.index, original.to(device, copy=True))


def _edit_on_device(targets: Sequence[_Target]) -> None:
    for target in targets:
        values = compute_edited_values(target.weight[target.index], target.dtype, target.edits)
        assign_values(target.weight, target.index, values)


def _edit_on_host(targets: Sequence[_Target]) -> None:
    """Edit with NumPy, a few tensors at a time in threads. Only the calling thread touches the device."""
    for start in range(0, len(targets), MAX_THREADS):
        batch = targets[start : start + MAX_THREADS]
        jobs = [(convert_to_numpy(target.weight[target.index], target.dtype), target.edits) for target in batch]
        for target, result in zip(batch, map_in_parallel(lambda job: arithmetic.apply_edits(*job), jobs), strict=True):
            assign_values(target.weight, target.index, convert_to_torch(result))


def assign_values(weight: Tensor, index: Any, values: Tensor) -> None:
    if index is not ...:
        values = values.to(weight)
    # Inference mode may write to ordinary tensors too, while nothing else may write to those made under it.
    with torch.inference_mode():
        if index is ...:
            weight.copy_(values)
        else:
            weight[index] = values


def convert_to_numpy(weight: Tensor, dtype: str) -> np.ndarray:
    """Convert by way of bytes, since torch and NumPy share no bf16 type."""
    data = weight.detach().to("cpu", get_torch_dtype(dtype)).contiguous().reshape(-1).view(torch.uint8)
    return data.numpy().view(get_numpy_dtype(dtype)).reshape(weight.shape)


def convert_to_torch(array: np.ndarray) -> Tensor:
    data = torch.from_numpy(array.reshape(-1).view(np.uint8))
    return data.view(getattr(torch, array.dtype.name)).reshape(array.shape)
