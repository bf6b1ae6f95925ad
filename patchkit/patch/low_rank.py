"""The format's low-rank sum, delta[i, j] = Σₖ b[i, k]·a[k, j] in order of k, with BLAS where the bytes are equal.

BLAS may reorder and fuse the fp32 operations, which changes the last bits. Two cases still give the defined bytes:

- Factors on the grid of `round_factors` have exact products and partial sums, so the order is irrelevant.
- For any factors, `bracket_product` bounds the ordered sum. Where both bounds round to one bf16 weight, so does it.
"""

from dataclasses import replace

import numpy as np

from patchkit.patch.edits import LowRank

# The lowest ranks at which BLAS beats one pass per rank: for factors on the grid, and for bracketing.
MIN_GRID_RANK = 4
MIN_BRACKET_RANK = 12
# Integer vectors with at most this norm have Σ|b·a| ≤ 2²⁴ by Cauchy-Schwarz, and fp32 holds every such integer.
_GRID_NORM = 2.0**12
# With norms in this range no product overflows, and underflow is negligible or impossible.
_MIN_NORM = 2.0**-50
_MAX_NORM = 2.0**50
_NEGATIVE_ZERO_BITS = np.iinfo(np.int32).min


def round_factors(edit: LowRank) -> LowRank:
    """Round each row of b and each column of a to integers times a power of two, so that BLAS is exact.

    At rank 64 this changes the product by about 0.1% of its norm. Ranks below `MIN_GRID_RANK` are left as they are.
    """
    rank = len(edit.a)
    if rank < MIN_GRID_RANK:
        return edit
    # Rounding lengthens a vector by at most √rank / 2.
    max_norm = _GRID_NORM - rank**0.5
    return replace(edit, a=_round_vectors(edit.a.T, max_norm).T.copy(), b=_round_vectors(edit.b, max_norm))


def _compute_norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ik,ik->i", vectors, vectors, dtype=np.float64)).clip(min=_MIN_NORM)


def _round_vectors(vectors: np.ndarray, max_norm: float) -> np.ndarray:
    """Round each row to the finest power-of-two step in whose units its norm is at most `max_norm`."""
    exponents = np.frexp(max_norm / _compute_norms(vectors))[1][:, None] - 1
    return np.ldexp(np.rint(np.ldexp(vectors, exponents)), -exponents)


def _is_on_grid(vectors: np.ndarray) -> bool:
    # The first few rows reject most factors at once.
    return all(np.array_equal(_round_vectors(part, _GRID_NORM), part) for part in (vectors[:8], vectors))


class LowRankProduct:
    """Blocks of rows of `b @ a`. Each method writes to a contiguous fp32 array of shape (len(rows), width)."""

    def __init__(self, edit: LowRank) -> None:
        self._a = np.ascontiguousarray(edit.a)
        self._b = np.ascontiguousarray(edit.b)
        self.is_exact = False
        self.can_bracket = False
        rank = len(self._a)
        if rank < MIN_GRID_RANK:
            return
        self._a_columns = np.ascontiguousarray(edit.a.T)
        a_norms = _compute_norms(self._a_columns)
        b_norms = _compute_norms(self._b)
        if not (a_norms.max() <= _MAX_NORM and b_norms.max() <= _MAX_NORM):
            return
        self.is_exact = _is_on_grid(self._a_columns) and _is_on_grid(self._b)
        self.can_bracket = rank >= MIN_BRACKET_RANK and not self.is_exact
        if self.can_bracket:
            # An fp32 sum of n products errs by at most n·2⁻²⁴·‖b‖‖a‖ to first order, in any order (Higham 2002, §3.1).
            # The margin covers the ordered sum, the BLAS sum with its extra term, and the upper bound's addition. The
            # last factor covers the terms of higher order.
            relative_margin = (rank + 2) * 2.0**-23 * (1 + rank * 2.0**-20)
            self._margin_a = np.vstack([self._a, a_norms.astype(np.float32)])
            self._margin_b = np.column_stack([self._b, (-relative_margin * b_norms).astype(np.float32)])

    def add_to(self, total: np.ndarray, rows: range, delta: np.ndarray, term: np.ndarray) -> None:
        """Add the ordered sum to `total`. `delta` and `term` are work buffers."""
        b = self._b[rows.start : rows.stop]
        if self.is_exact:
            np.matmul(b, self._a, out=delta)
            # BLAS may lose the sign of a zero sum, which shows only when it is added to -0.0.
            if total.view(np.int32).min() == _NEGATIVE_ZERO_BITS:
                indices = np.flatnonzero((total.view(np.int32) == _NEGATIVE_ZERO_BITS) & (delta == 0))
                delta.flat[indices] = self.compute_elements(rows, indices)
        else:
            np.multiply(b[:, :1], self._a[0], out=delta)
            for k in range(1, len(self._a)):
                delta += np.multiply(b[:, k : k + 1], self._a[k], out=term)
        total += delta

    def bracket_product(self, rows: range, lower: np.ndarray, upper: np.ndarray) -> None:
        """Write strict bounds on the ordered sum. The matrix product subtracts the margin as one more rank."""
        b = self._margin_b[rows.start : rows.stop]
        np.matmul(b, self._margin_a, out=lower)
        np.multiply(-2 * b[:, -1:], self._margin_a[-1], out=upper)
        upper += lower

    def compute_elements(self, rows: range, indices: np.ndarray) -> np.ndarray:
        """Return the ordered sum at flat `indices` into the block."""
        sums = np.empty(len(indices), np.float32)
        chunk_size = max(1, 2**17 // len(self._a))
        for start in range(0, len(indices), chunk_size):
            row_indices, column_indices = np.divmod(indices[start : start + chunk_size], self._a.shape[1])
            terms = self._b.take(rows.start + row_indices, axis=0)
            terms *= self._a_columns.take(column_indices, axis=0)
            chunk_sums = sums[start : start + chunk_size]
            chunk_sums[...] = terms[:, 0]
            for term in terms.T[1:]:
                chunk_sums += term
        return sums
