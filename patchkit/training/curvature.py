"""How much an edit of a projection changes the predictions that must be retained.

The Gauss-Newton matrix of a projection's weight is approximated by the Kronecker product G ⊗ A, as in K-FAC.
For each token, k is the projection's input, and g the gradient of the log-odds with respect to its output. Unlike
K-FAC, both factors weight a token by its sensitivity: A = Σ ‖g‖ k kᵀ and G = Σ g gᵀ / ‖g‖.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from patchkit.runtime.devices import convert_to_float64
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.projection_hooks import ProjectionCall, register_projection_hooks
from patchkit.runtime.projections import Projection
from patchkit.runtime.tokens import Sample
from patchkit.training.log_odds import iterate_token_scores

# Added to the diagonal of A and of G, as a fraction of the diagonal's mean in the layer.
RIDGE = 0.05
# A moment is accumulated in this many bands of rows, of which only the part below the diagonal is computed.
BAND_COUNT = 4


@dataclass(frozen=True, repr=False)
class Curvature:
    """The lower Cholesky factors of A and of G. An edit Δ, (output_width, input_width), costs tr(Δᵀ G Δ A).

    That is the squared norm of its whitened form, `output_factor`ᵀ Δ `input_factor`.
    """

    input_factor: Tensor
    output_factor: Tensor

    def whiten_gradient(self, gradient: Tensor) -> Tensor:
        """Return the gradient with respect to the whitened edit, given that with respect to Δ."""
        gradient = torch.linalg.solve_triangular(self.output_factor, gradient, upper=False)
        return torch.linalg.solve_triangular(self.input_factor.T, gradient, upper=True, left=False)

    def truncate_edit(self, whitened: Tensor, rank: int) -> Tensor:
        """Project `whitened` in place to `rank`, at the least cost, and return the Δ that it then stands for."""
        if rank >= min(whitened.shape):
            return self._restore_outputs(self._restore_inputs(whitened))
        basis = _find_principal_basis(whitened, rank)
        coordinates = basis.T @ whitened
        whitened.copy_(basis @ coordinates)
        return self._restore_outputs(basis) @ self._restore_inputs(coordinates)

    def factorize_delta(self, delta: Tensor, rank: int) -> tuple[Tensor, Tensor]:
        """Return b and a for which b @ a has at most `rank`, and differs from `delta` at the least cost."""
        output_width, input_width = delta.shape
        if rank >= min(delta.shape):
            identity = torch.eye(min(delta.shape), device=delta.device)
            return (identity, delta) if output_width <= input_width else (delta, identity)
        rotated = self.output_factor.T @ delta
        basis = _find_principal_basis(rotated @ self.input_factor, rank)
        b = self._restore_outputs(basis)
        norms = b.norm(dim=0)
        return b / norms, norms[:, None] * (basis.T @ rotated)

    def _restore_outputs(self, matrix: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.output_factor.T, matrix, upper=True)

    def _restore_inputs(self, matrix: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.input_factor, matrix, upper=False, left=False)


class CurvatureEstimator:
    def __init__(self, lm: LanguageModel, projections: Sequence[Projection], rng: random.Random) -> None:
        self._lm = lm
        self._generator = torch.Generator().manual_seed(rng.getrandbits(63))
        self._input_moments = {
            projection: _create_moment(projection, projection.input_width) for projection in projections
        }
        self._output_moments = {
            projection: _create_moment(projection, projection.output_width) for projection in projections
        }

    @torch.enable_grad()
    def add_samples(self, samples: Sequence[Sample], weight: float) -> list[Tensor]:
        """Add `weight` times the mean over the targets of `samples`, and return each sample's log-odds."""
        calls: list[tuple[Projection, Tensor, Tensor]] = []

        def record_call(projection: Projection, call: ProjectionCall) -> Tensor:
            offset = torch.zeros_like(call.outputs, requires_grad=True)
            calls.append((projection, call.inputs.detach(), offset))
            return offset

        target_weight = weight / max(1, sum(len(sample.targets) for sample in samples))
        results: dict[int, Tensor] = {}
        with register_projection_hooks({projection: projection for projection in self._input_moments}, record_call):
            for batch in iterate_token_scores(self._lm, samples):
                results |= {index: scores.log_odds.detach() for index, scores in batch.items()}
                log_odds = torch.cat([scores.log_odds for scores in batch.values()])
                # Random signs cancel the products of different targets' gradients in expectation.
                signs = 2.0 * torch.randint(2, log_odds.shape, generator=self._generator) - 1
                # Gradient checkpointing repeats the calls during the backward pass.
                forward_calls = list(calls)
                offsets = [offset for _, _, offset in forward_calls]
                gradients = torch.autograd.grad(log_odds @ signs, offsets, materialize_grads=True)
                calls.clear()
                for (projection, inputs, _), gradient in zip(forward_calls, gradients, strict=True):
                    self._add_tokens(projection, inputs.flatten(0, -2), gradient.flatten(0, -2), target_weight)
        return [results[index] for index in range(len(samples))]

    def compute_curvatures(self) -> dict[Projection, Curvature]:
        """Convert the moments in place. No samples can be added afterwards."""
        _factorize_moments(self._input_moments)
        _factorize_moments(self._output_moments)
        return {
            projection: Curvature(factor, self._output_moments[projection])
            for projection, factor in self._input_moments.items()
        }

    def _add_tokens(self, projection: Projection, inputs: Tensor, gradients: Tensor, weight: float) -> None:
        roots = gradients.float().norm(dim=1, keepdim=True).sqrt()
        # Padding has no gradient.
        rows = roots[:, 0].nonzero()[:, 0]
        _add_products(self._input_moments[projection], inputs[rows] * roots[rows], weight)
        _add_products(self._output_moments[projection], gradients[rows] / roots[rows], weight)


def _find_principal_basis(matrix: Tensor, rank: int) -> Tensor:
    """Return the `rank` leading left singular vectors of `matrix`."""
    return torch.linalg.eigh(convert_to_float64(matrix @ matrix.T)).eigenvectors[:, -rank:].to(matrix)


def _create_moment(projection: Projection, width: int) -> Tensor:
    return torch.zeros(width, width, device=projection.parameter.device)


def _add_products(moment: Tensor, rows: Tensor, weight: float) -> None:
    """Add `weight` · rowsᵀ rows to the lower triangle of `moment`, which is all that a Cholesky factorization reads."""
    band_size = -(-len(moment) // BAND_COUNT)
    for start in range(0, len(moment), band_size):
        end = start + band_size
        moment[start:end, :end].addmm_(rows[:, start:end].T, rows[:, :end], alpha=weight)


def _factorize_moments(moments: Mapping[Projection, Tensor]) -> None:
    """Experts share their layer's ridge, so that one that received no token has a positive one."""
    means = {projection: float(moment.diagonal().mean()) for projection, moment in moments.items()}
    for projection, moment in moments.items():
        layer_mean = fmean(mean for other, mean in means.items() if other.layer == projection.layer)
        moment.diagonal().add_(RIDGE * layer_mean or 1)
        moment.copy_(torch.linalg.cholesky(moment))
