"""Describes how a model without provenance differs from a base: by tensor, sparsity and rank."""

from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from patchkit.checkpoint.reader import Checkpoint, Location
from patchkit.checkpoint.stream import view_as_rows
from patchkit.checkpoint.verify import list_differing_files
from patchkit.errors import format_truncated_list
from patchkit.patch.arithmetic import get_matrix_shape
from patchkit.patch.edits import FLOATS
from patchkit.patch.tensorfile import get_numpy_dtype
from patchkit.progress import track_progress

MAX_RANK = 128
_OVERSAMPLING = 16


def describe_changes(model: Checkpoint, base: Checkpoint) -> list[dict[str, Any]]:
    """Return an entry with a `name` and a `summary` for each tensor, config or tokenizer file that differs."""
    model_tensors = model.base.tensors
    base_tensors = base.base.tensors
    names = sorted(model_tensors.keys() | base_tensors.keys())
    changed_names = [name for name in names if model_tensors.get(name) != base_tensors.get(name)]
    return [
        *(
            {"name": name} | _describe_tensor_change(_locate_tensor(model, name), _locate_tensor(base, name))
            for name in track_progress(changed_names, "Comparing")
        ),
        *({"name": name, "summary": "the file differs"} for name in list_differing_files(model, base.base)),
    ]


def _locate_tensor(model: Checkpoint, name: str) -> Location | None:
    """Return the location of `name`, which for a tied head is that of the embedding."""
    pair = model.find_tied_pair()
    return model.tensors.get(pair[1] if pair and name == pair[0] else name)


def _describe_tensor_change(after: Location | None, before: Location | None) -> dict[str, Any]:
    if after is None or before is None:
        return {"summary": "removed" if after is None else "added"}
    if (after.dtype, after.shape) != (before.dtype, before.shape):
        return {"summary": f"{before.dtype} {list(before.shape)} became {after.dtype} {list(after.shape)}"}
    height, width = get_matrix_shape(after.shape)
    row_mask = np.zeros(height, bool)
    column_mask = np.zeros(width, bool)
    value_count = 0
    for rows, new_bits, old_bits in _iterate_block_pairs(after, before):
        differs = new_bits != old_bits
        row_mask[rows] = differs.any(axis=1)
        column_mask |= differs.any(axis=0)
        value_count += int(differs.sum())
    # The changed indices of each axis, or None if more than half of them changed.
    indices = {
        axis: np.flatnonzero(mask).tolist() if mask.mean() <= 0.5 else None
        for axis, mask in (("rows", row_mask), ("columns", column_mask))
    }
    is_sparse = any(indices.values()) or value_count <= 0.1 * height * width
    rank = _estimate_rank(after, before) if after.dtype in FLOATS and min(height, width) > 1 else None
    parts = [
        f"{value_count:,} of {height * width:,} values, in {row_mask.sum():,} of {height:,} rows and "
        f"{column_mask.sum():,} of {width:,} columns",
        *(f"{axis} {format_truncated_list(map(str, values), 8)}" for axis, values in indices.items() if values),
        "sparse" if is_sparse else "dense",
        f"low-rank (rank {rank}, to within rounding)" if rank else "not low-rank",
    ]
    return {"summary": "; ".join(parts), "values": value_count, "sparse": is_sparse, "rank": rank} | indices


def _iterate_block_pairs(after: Location, before: Location) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Yield each block's rows, with the bit patterns of its new and old values."""
    for (rows, new), (_, old) in zip(after.iterate_blocks(), before.iterate_blocks(), strict=True):
        yield slice(rows.start, rows.stop), view_as_rows(new, after.dtype, rows), view_as_rows(old, before.dtype, rows)


def _iterate_deltas(after: Location, before: Location) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Yield each block's rows, with its new values and their deltas in fp32."""
    for rows, *pair in _iterate_block_pairs(after, before):
        new, old = (bits.view(get_numpy_dtype(after.dtype)).astype(np.float32) for bits in pair)
        yield rows, new, new - old


def _estimate_rank(after: Location, before: Location) -> int | None:
    """Return the rank of Δ = after − before, if that is at most half of full rank and at most MAX_RANK.

    The singular values are those of QᵀΔ, where Q spans ΔΩ for a random Ω, so Δ is never materialized. Rounding a weight
    w adds noise with a standard deviation of at most ε|w|/√12. The spectral norm of that noise is about the largest row
    norm plus the largest column norm of those deviations, and only singular values above it count.
    """
    height, width = get_matrix_shape(after.shape)
    omega = np.random.default_rng(0).standard_normal((width, min(height, width, MAX_RANK + _OVERSAMPLING)), np.float32)
    sketch = np.empty((height, omega.shape[1]), np.float32)
    row_energy = np.zeros(height)
    column_energy = np.zeros(width)
    with np.errstate(all="ignore"):
        for rows, weights, delta in _iterate_deltas(after, before):
            sketch[rows] = delta @ omega
            row_energy[rows] = np.square(weights).sum(axis=1)
            column_energy += np.square(weights).sum(axis=0)
    if not np.isfinite(sketch).all():
        return None
    Q = np.linalg.qr(sketch)[0]
    projection = sum(Q[rows].T @ delta for rows, _, delta in _iterate_deltas(after, before))
    singular_values = np.linalg.svd(projection, compute_uv=False)
    epsilon = float(ml_dtypes.finfo(get_numpy_dtype(after.dtype)).eps)
    rounding_noise = epsilon / np.sqrt(12) * (np.sqrt(row_energy.max()) + np.sqrt(column_energy.max()))
    # The second term allows for fp32 arithmetic, here and in the program that made the change.
    rank = int((singular_values > rounding_noise + 1e-5 * singular_values[0]).sum())
    return rank if 0 < rank <= min(MAX_RANK, height // 2, width // 2) else None
