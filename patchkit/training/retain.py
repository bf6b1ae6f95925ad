"""Retain losses: the KL divergence from a model's predictions before training."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import compute_hidden_states, split_by_sample
from patchkit.runtime.tokens import Sample, truncate_to_token_budget

EVALUATION_BATCH_SIZE = 8


class ReferenceKLLoss:
    """Caches the final hidden states on `samples`, so that a step needs no pass through the reference model."""

    def __init__(self, lm: LanguageModel, samples: Sequence[Sample], *, min_sample_count: int = 1) -> None:
        self.lm = lm
        self.samples: list[Sample] = []
        self._min_sample_count = min_sample_count
        self._states: dict[Sample, Tensor] = {}
        self.add_samples(samples)

    @torch.no_grad()
    def add_samples(self, samples: Sequence[Sample]) -> None:
        """The model's current predictions are the reference for those of `samples` that are new."""
        samples = [sample for sample in dict.fromkeys(samples) if sample not in self._states]
        states = split_by_sample(compute_hidden_states(self.lm, samples), samples)
        self._states.update(zip(samples, states, strict=True))
        self.samples += samples

    def draw_samples(self, rng: random.Random, token_budget: int) -> list[Sample]:
        """Return random samples of about `token_budget` tokens in total, and at least `min_sample_count` of them."""
        shuffled_samples = rng.sample(self.samples, min(token_budget, len(self.samples)))
        budgeted_samples = truncate_to_token_budget(shuffled_samples, token_budget)
        return max(budgeted_samples, shuffled_samples[: self._min_sample_count], key=len)

    @torch.no_grad()
    def compute_reference_logits(self, samples: Sequence[Sample]) -> Tensor:
        """Return the reference logits at each scored position of `samples`. The output head must be unchanged."""
        return self.lm.compute_logits(torch.cat([self._states[sample] for sample in samples]))

    def compute_kl(self, samples: Sequence[Sample], states: Tensor | None = None) -> Tensor:
        """Return KL(reference ‖ current) at each scored position. `states` are the current final hidden states."""
        if states is None:
            states = compute_hidden_states(self.lm, samples)
        reference_log_probs = self.compute_reference_logits(samples).log_softmax(-1)
        log_probs = self.lm.compute_logits(states).log_softmax(-1)
        return torch.nn.functional.kl_div(log_probs, reference_log_probs, log_target=True, reduction="none").sum(-1)

    @torch.no_grad()
    def compute_mean_kl(self) -> float:
        """Return the mean KL over all samples, in nats per token."""
        starts = range(0, len(self.samples), EVALUATION_BATCH_SIZE)
        batches = (self.samples[start : start + EVALUATION_BATCH_SIZE] for start in starts)
        return float(torch.cat([self.compute_kl(batch) for batch in batches]).mean())


def compute_states_and_kl(
    lm: LanguageModel,
    samples: Sequence[Sample],
    weighted_losses: Sequence[tuple[float, ReferenceKLLoss]],
    rng: random.Random,
    token_budget: int,
) -> tuple[Tensor, list[Tensor]]:
    """Return the hidden states of `samples`, and each weighted retain loss on about `token_budget` of its tokens.

    One pass computes them all, since a short pass costs nearly as much as a full one.
    """
    draws = [(weight, loss, loss.draw_samples(rng, token_budget)) for weight, loss in weighted_losses if weight]
    groups = [samples, *(retain_samples for *_, retain_samples in draws)]
    states = compute_hidden_states(lm, [sample for group in groups for sample in group])
    sample_states, *retain_states = states.split([sum(len(sample.targets) for sample in group) for group in groups])
    terms = [
        weight * loss.compute_kl(retain_samples, group_states).mean()
        for (weight, loss, retain_samples), group_states in zip(draws, retain_states, strict=True)
    ]
    return sample_states, terms
