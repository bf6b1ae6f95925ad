"""Preconditioning an adapter's A with the second moment of its inputs on retain text.

With A = Ã·P, where P = (I + C/λ)^(-1/2) and C is that second moment, a unit step of Ã changes the outputs on retain
text about equally in every direction. Without P, the few directions that all tokens share dominate the gradient.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor, nn

from patchkit.runtime.activations import collect_activation_statistics
from patchkit.runtime.devices import convert_to_float64
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.projections import Projection

# Limits on the number of damped eigenvectors of C: absolute, and as a fraction of the input width.
MAX_DIRECTIONS = 256
MAX_WIDTH_FRACTION = 0.5


class Whitening:
    """P, from `sketch` Y = CΩ and `probe` Ω, by the Nyström approximation C ≈ Y (ΩᵀY)⁺ Yᵀ."""

    def __init__(self, sketch: Tensor, probe: Tensor) -> None:
        y = convert_to_float64(sketch)
        core_values, core_vectors = torch.linalg.eigh(convert_to_float64(probe).T @ y)
        is_nonzero = core_values > 1e-7 * core_values[-1]
        root = y @ (core_vectors[:, is_nonzero] / core_values[is_nonzero].sqrt())
        eigenvalues, rotation = torch.linalg.eigh(root.T @ root)
        eigenvalues = eigenvalues.clamp(min=1e-30)
        self._basis = (root @ rotation / eigenvalues.sqrt()).to(sketch)
        # The inputs have unit norm, so λ = 1 / width is the mean eigenvalue of C.
        self._damping = (1 - (1 + eigenvalues * len(y)).rsqrt()).to(sketch)

    def transform_factor(self, a: Tensor) -> Tensor:
        """Return `a` · P."""
        return a - (a @ self._basis * self._damping) @ self._basis.T


@contextmanager
def collect_whitenings(
    lm: LanguageModel, projections: Sequence[Projection], seed: int
) -> Iterator[dict[Projection, Whitening]]:
    """Estimate C on the passes in the block. After it, the result has each projection that received a token."""

    @cache
    def get_probe(width: int, device: torch.device) -> Tensor:
        column_count = min(MAX_DIRECTIONS, int(MAX_WIDTH_FRACTION * width))
        return torch.randn(width, column_count, generator=torch.Generator().manual_seed(seed)).to(device)

    def compute_sketch(_: Projection, inputs: Tensor, __: Tensor) -> dict[str, Tensor]:
        # A few tokens have inputs of very large norm, which would leave no precision for the rest.
        unit_inputs = nn.functional.normalize(inputs)
        return {"sketch": unit_inputs.T @ (unit_inputs @ get_probe(inputs.shape[1], inputs.device))}

    whitenings: dict[Projection, Whitening] = {}
    keyed_projections = {projection: projection for projection in projections}
    with collect_activation_statistics(lm, keyed_projections, compute_sketch) as averages:
        yield whitenings
    for projection, sketch in averages["sketch"].items():
        if sketch.any():
            whitenings[projection] = Whitening(sketch, get_probe(len(sketch), sketch.device))
