"""The sizes of patches and the correlations between them, from their factors, without building any delta."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from patchkit.patch.edits import AddRows, LowRank, get_initial_tensors, group_by_tensor, select_expert_edits
from patchkit.patch.manifest import Patch

# L and R with delta = L @ R in the tensor's stored layout. A tensor that is not a matrix counts as one column.
Factors = tuple[np.ndarray, np.ndarray]
# A tensor's name, and the index of one matrix in it if it is a 3-D stack.
MatrixKey = tuple[str, int | None]


def get_delta_factors(patch: Patch) -> dict[MatrixKey, Factors]:
    """Return what `patch` adds to each matrix. Replacements are excluded, because their size depends on the base."""
    tensors = get_initial_tensors(patch.edits, patch.base.tensors)
    terms: dict[MatrixKey, list[Factors]] = {}
    for name, edits in group_by_tensor(patch.edits).items():
        shape = tensors[name].shape
        is_stack = len(shape) == 3
        for expert in range(shape[0]) if is_stack else [None]:
            for edit in edits if expert is None else select_expert_edits(edits, expert):
                if isinstance(edit, AddRows | LowRank):
                    factors = _factorize_edit(edit, shape[1:] if is_stack else shape)
                    terms.setdefault((name, expert), []).append(factors)
    return {
        key: (
            np.hstack([left for left, _ in pairs], dtype=float),
            np.vstack([right for _, right in pairs], dtype=float),
        )
        for key, pairs in terms.items()
    }


def _factorize_edit(edit: AddRows | LowRank, shape: tuple[int, ...]) -> Factors:
    if isinstance(edit, LowRank):
        return (edit.a.T, edit.b.T) if edit.transposed else (edit.b, edit.a)
    if len(shape) != 2:
        delta = np.zeros(shape)
        np.moveaxis(delta, edit.axis, 0)[edit.indices] = edit.values
        return delta.reshape(-1, 1), np.ones((1, 1))
    selector = np.arange(shape[edit.axis])[:, None] == edit.indices
    return (selector, edit.values) if edit.axis == 0 else (edit.values.T, selector.T)


def compute_tensor_norms(delta: Mapping[MatrixKey, Factors]) -> dict[str, float]:
    """Return the Frobenius norm of `delta` in each tensor."""
    squared_norms: defaultdict[str, float] = defaultdict(float)
    for (name, _), factors in delta.items():
        squared_norms[name] += max(0, compute_inner_product(factors, factors))
    return {name: math.sqrt(squared_norm) for name, squared_norm in squared_norms.items()}


def compute_inner_product(first: Factors, second: Factors) -> float:
    """⟨L₁R₁, L₂R₂⟩ = Σ (L₁ᵀL₂) ⊙ (R₁R₂ᵀ). It does not depend on how either delta is factorized."""
    return float(((first[0].T @ second[0]) * (first[1] @ second[1].T)).sum())


def compute_correlations(deltas: Sequence[Mapping[MatrixKey, Factors]]) -> np.ndarray:
    """Return the Pearson correlations between flattened `deltas`, over all matrices that any of them changes."""
    sizes = {key: len(left) * right.shape[1] for delta in deltas for key, (left, right) in delta.items()}
    sums = np.array([sum(left.sum(0) @ right.sum(1) for left, right in delta.values()) for delta in deltas])
    products = np.array(
        [
            [
                math.fsum(compute_inner_product(first[key], second[key]) for key in first.keys() & second.keys())
                for second in deltas
            ]
            for first in deltas
        ]
    )
    covariance = products - np.outer(sums, sums) / sum(sizes.values())
    deviations = np.sqrt(np.diag(covariance))
    return covariance / np.outer(deviations, deviations)


def compute_mds_coordinates(correlation: np.ndarray) -> np.ndarray:
    """Classical multidimensional scaling: (patches, 2) points whose distances approximate √(2 − 2r)."""
    centering = np.eye(len(correlation)) - 1 / len(correlation)
    values, vectors = np.linalg.eigh(centering @ correlation @ centering)
    return (vectors * np.sqrt(values.clip(min=0)))[:, :-3:-1]
