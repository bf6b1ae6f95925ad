"""The log-odds of scored tokens, log(p / (1 - p)), which keep their gradient where p rounds to 1."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from patchkit.runtime.batches import Batch
from patchkit.runtime.devices import upload_values
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import get_target_tokens, list_scored_slots, require_finite, split_by_sample
from patchkit.runtime.tokens import Sample

# A retained token may move freely above these log-odds.
SATURATED_LOG_ODDS = 5.0
# On an accelerator, a margin is rounded up to this resolution, which preserves whether it is positive.
MARGIN_STEPS_PER_NAT = 8


@dataclass(frozen=True, repr=False)
class TokenScores:
    """The scores of one sample's targets, on the CPU.

    `log_odds` are differentiable. `margins` are each target's logit less the best other one.
    """

    log_odds: Tensor
    margins: Tensor


@dataclass(frozen=True, repr=False)
class Retention:
    """Every target of `sample` should keep the log-odds that it had before training, or stay below `floor`."""

    sample: Sample
    initial_log_odds: Tensor
    floor: float = -math.inf

    def compute_residuals(self, scores: TokenScores) -> Tensor:
        limits = (self.floor, SATURATED_LOG_ODDS)
        return scores.log_odds.detach().clamp(*limits) - self.initial_log_odds.clamp(*limits)


def iterate_token_scores(lm: LanguageModel, samples: Sequence[Sample]) -> Iterator[dict[int, TokenScores]]:
    """Yield the scores of each batch, by index in `samples`."""
    for batch in lm.backend.build_batches([sample.tokens[:-1] for sample in samples]):
        yield score_batch(lm, batch, samples)


def score_batch(lm: LanguageModel, batch: Batch, samples: Sequence[Sample]) -> dict[int, TokenScores]:
    batch_samples = [samples[index] for index in batch.paths]
    hidden = lm.backend.run_batch(batch)[upload_values(list_scored_slots(batch, samples), lm.device)]
    scores = _compute_scores(lm, hidden, get_target_tokens(lm, batch_samples))
    log_odds, margins = scores if scores.is_cpu else _download_scores(scores)
    columns = (split_by_sample(values, batch_samples) for values in (require_finite(lm, log_odds), margins.detach()))
    return dict(zip(batch.paths, map(TokenScores, *columns), strict=True))


@torch.no_grad()
def compute_token_scores(lm: LanguageModel, samples: Sequence[Sample]) -> list[TokenScores]:
    results = {index: scores for batch in iterate_token_scores(lm, samples) for index, scores in batch.items()}
    return [results[index] for index in range(len(samples))]


def _download_scores(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Transfer log-odds to the host as fp16 and margins as int8, quantized to 1 / MARGIN_STEPS_PER_NAT nats."""
    log_odds, margins = scores
    codes = (margins.detach() * MARGIN_STEPS_PER_NAT).ceil().clamp(-128, 127).to(torch.int8)
    return log_odds.half().cpu().float(), codes.cpu() / MARGIN_STEPS_PER_NAT


def _compute_scores(lm: LanguageModel, hidden: Tensor, targets: Tensor) -> Tensor:
    """Return log-odds and margins, (2, targets). The head is differentiated by chunk, so that no logits are kept."""
    parts = []
    for chunk, chunk_targets in zip(
        hidden.split(lm.memory.positions), targets[:, None].split(lm.memory.positions), strict=True
    ):
        inputs = chunk.detach().requires_grad_(chunk.requires_grad)
        logits = lm.compute_logits(inputs)
        others = logits.detach().scatter(1, chunk_targets, -math.inf)
        maxima = others.amax(1, keepdim=True)
        totals = others.sub_(maxima).exp_().sum(1, keepdim=True)
        margins = (logits.detach().gather(1, chunk_targets) - maxima)[:, 0]
        log_odds = margins - totals[:, 0].log()
        if chunk.requires_grad:
            (slopes,) = torch.autograd.grad(logits, inputs, others.div_(-totals).scatter_(1, chunk_targets, 1))
            log_odds = log_odds + ((chunk - inputs.detach()).float() * slopes).sum(1)
        parts.append(torch.stack([log_odds, margins]))
    return torch.cat(parts, 1)
