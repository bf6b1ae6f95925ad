"""A loss on log-odds whose gradient is set by residuals: how far each token is from its requirement, in nats."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from patchkit.runtime.batches import Batch
from patchkit.runtime.devices import upload_values
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.projection_hooks import ProjectionCall, register_projection_hooks
from patchkit.runtime.projections import Projection
from patchkit.runtime.tokens import Sample
from patchkit.training.log_odds import TokenScores, score_batch

# A step aims to move no token by more than this many nats, beyond which its linear model fails.
MAX_RESIDUAL = 9.0


@dataclass(frozen=True)
class WeightedSample(Sample):
    """Its first `prefix_length` tokens say nothing about the target, so an edit there could only damage other text.

    Its first target has the weight `first_weight`, and the others 1.
    """

    prefix_length: int = 0
    first_weight: float = 1.0


class ResidualLoss:
    """Σ w r x, for log-odds x, weights w and constant residuals r. Its gradient is that of a Huber loss.

    `squared_residual` is the last step's Σ w r². One process must compute all of it, so fitting runs under
    `distributed.disable_sharding`.
    """

    def __init__(self, lm: LanguageModel, projections: Sequence[Projection]) -> None:
        self._lm = lm
        self._projections = {projection: projection for projection in projections}
        self.squared_residual = 0.0

    def iterate_terms(
        self, samples: Sequence[Sample], compute_residuals: Callable[[int, TokenScores], Tensor]
    ) -> Iterator[Tensor]:
        """Yield the loss of each batch. `compute_residuals` receives an index in `samples`, and its scores."""
        self.squared_residual = 0.0
        for batch in self._lm.backend.build_batches([sample.tokens[:-1] for sample in samples]):
            hook = partial(_detach_rows, upload_values(_find_prefix_slots(batch, samples), self._lm.device, torch.bool))
            # The hooks stay while the caller runs the backward pass, which gradient checkpointing needs.
            with register_projection_hooks(self._projections, hook):
                terms = [
                    self._compute_term(samples[index], scores, compute_residuals(index, scores))
                    for index, scores in score_batch(self._lm, batch, samples).items()
                ]
                yield torch.stack(terms).sum()

    def _compute_term(self, sample: Sample, scores: TokenScores, residuals: Tensor) -> Tensor:
        residuals = residuals.detach().clamp(-MAX_RESIDUAL, MAX_RESIDUAL)
        weighted_residuals = residuals.clone()
        if isinstance(sample, WeightedSample):
            weighted_residuals[:1] *= sample.first_weight
        self.squared_residual += float(weighted_residuals @ residuals)
        return weighted_residuals @ scores.log_odds


def _find_prefix_slots(batch: Batch, samples: Sequence[Sample]) -> Tensor:
    is_prefix = torch.zeros(len(batch.tokens), dtype=torch.bool)
    for index, path in batch.paths.items():
        sample = samples[index]
        if isinstance(sample, WeightedSample):
            is_prefix[list(path[: sample.prefix_length])] = True
    return is_prefix


def _detach_rows(is_detached: Tensor, _: Projection, call: ProjectionCall) -> Tensor | None:
    """Return a zero that cancels the gradient of the outputs at the slots where `is_detached` is true."""
    # If a model reorders tokens without passing their routing to the experts, no row can be identified.
    if call.token_indices is None and call.outputs.shape[:-1].numel() != len(is_detached):
        return None
    mask = is_detached.to(call.outputs.device)
    mask = mask if call.token_indices is None else mask[call.token_indices]
    return (call.outputs.detach() - call.outputs) * mask.view(*call.outputs.shape[:-1], 1)
