"""The format's arithmetic as it is defined, and random edits to compare implementations with it."""

import numpy as np
from hypothesis import strategies as st
from support.checkpoints import draw_random_array

from patchkit.patch.edits import FLOATS, AddRows, LowRank, Replace
from patchkit.patch.tensorfile import get_numpy_dtype


def apply_definition(weight, edits):
    result = weight.astype(np.float32)
    for edit in sorted(edits, key=lambda edit: not isinstance(edit, Replace)):
        expert = getattr(edit, "expert", None)
        total = result if expert is None else result[expert]
        if isinstance(edit, LowRank):
            delta = edit.b[:, :1] * edit.a[0]
            for k in range(1, len(edit.a)):
                delta += edit.b[:, k : k + 1] * edit.a[k]
            total += delta.T if edit.transposed else delta
        elif edit.indices is None:
            total[...] = edit.values
        elif isinstance(edit, Replace):
            np.moveaxis(total, edit.axis, 0)[edit.indices] = edit.values
        else:
            np.moveaxis(total, edit.axis, 0)[edit.indices] += edit.values
    return result.astype(weight.dtype)


@st.composite
def draw_weight_and_edits(draw):
    tensor_shape = tuple(draw(st.integers(1, 7)) for _ in range(draw(st.sampled_from([0, 1, 2, 2, 3, 3, 3]))))
    dtype = draw(st.sampled_from(FLOATS))
    kinds = ["whole"]
    if tensor_shape:
        kinds += ["add", "add", "replace"]
    if len(tensor_shape) == 2:
        kinds += ["low_rank", "low_rank"]
    if len(tensor_shape) == 3:
        kinds += ["expert_add", "expert_add", "expert_low_rank", "expert_low_rank"]
    edits = []
    for seed, kind in enumerate(draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=4)), 1):
        expert = draw(st.integers(0, tensor_shape[0] - 1)) if kind.startswith("expert_") else None
        shape = tensor_shape if expert is None else tensor_shape[1:]
        if kind == "whole":
            edits.append(Replace("w", draw_random_array(*shape, seed=seed, dtype=dtype)))
        elif kind.endswith("low_rank"):
            rank = draw(st.integers(1, 4))
            transposed = draw(st.booleans())
            height, width = shape[::-1] if transposed else shape
            a = draw_random_array(rank, width, seed=seed)
            edits.append(LowRank("w", a, draw_random_array(height, rank, seed=seed + 9), transposed, expert=expert))
        else:
            axis = draw(st.integers(0, len(shape) - 1))
            indices = np.array(sorted(draw(st.sets(st.integers(0, shape[axis] - 1), min_size=1))))
            values = draw_random_array(len(indices), *shape[:axis], *shape[axis + 1 :], seed=seed)
            if kind == "replace":
                edits.append(Replace("w", values.astype(get_numpy_dtype(dtype)), axis, indices))
            else:
                edits.append(AddRows("w", axis, indices, values, expert))
    return draw_random_array(*tensor_shape, dtype=dtype), edits


def build_low_rank(shape, rank, *, a_scale=0.03, b_scale=0.03, seed=1):
    a = np.float32(a_scale) * draw_random_array(rank, shape[1], seed=seed)
    b = np.float32(b_scale) * draw_random_array(shape[0], rank, seed=seed + 1)
    return LowRank("w", a, b)
