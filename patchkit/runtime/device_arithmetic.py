"""The arithmetic of `patch.arithmetic` in torch, for weights on a GPU.

Each multiplication and addition is a separate kernel, so none is fused or reordered and the bytes are the format's.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from patchkit.patch.arithmetic import build_overflow_error, order_steps
from patchkit.patch.edits import AddRows, Edit, LowRank, get_expert_index
from patchkit.patch.tensorfile import DTYPES, get_dtype_code

# Elements per block of a low-rank sum, which bounds its two fp32 buffers.
BLOCK_ELEMENTS = 2**26


def get_torch_dtype(code: str) -> torch.dtype:
    return getattr(torch, DTYPES[code][0])


def compute_edited_values(weight: Tensor, dtype: str, edits: Sequence[Edit]) -> Tensor:
    """Return the edited `weight` in its stored `dtype`, on the same device."""
    total = weight.to(get_torch_dtype(dtype)).to(torch.float32, copy=True)
    for edit in order_steps(edits):
        expert = get_expert_index(edit)
        target = total if expert is None else total[expert]
        if isinstance(edit, LowRank):
            edit = edit.with_layout(transposed=False)
            _add_product(target, _upload_array(edit.b, total.device), _upload_array(edit.a, total.device))
            continue
        values = _upload_array(edit.values, total.device)
        if edit.indices is None:
            total.copy_(values)
            continue
        slices = target.movedim(edit.axis, 0)
        indices = torch.tensor(edit.indices, device=total.device)
        # index_add_ is atomic on CUDA, and an atomic addition flushes subnormal numbers to zero.
        slices[indices] = slices[indices] + values if isinstance(edit, AddRows) else values
    result = total.to(get_torch_dtype(dtype))
    if not result.isfinite().all():
        raise build_overflow_error(edits[0].tensor, dtype)
    return result


def _upload_array(array: np.ndarray, device: torch.device) -> Tensor:
    """Return a floating-point array on `device`, in fp32. It is copied as bytes: torch cannot read NumPy's bf16."""
    data = torch.tensor(array.ravel().view(np.uint8), device=device)
    return data.view(get_torch_dtype(get_dtype_code(array))).reshape(array.shape).float()


def _add_product(total: Tensor, b: Tensor, a: Tensor) -> None:
    row_count = max(1, BLOCK_ELEMENTS // total.shape[1])
    a_rows = a.unbind()
    for block, b_block in zip(total.split(row_count), b.split(row_count), strict=True):
        b_columns = b_block.split(1, dim=1)
        delta = b_columns[0] * a_rows[0]
        for b_column, a_row in zip(b_columns[1:], a_rows[1:], strict=True):
            delta += b_column * a_row
        block += delta
