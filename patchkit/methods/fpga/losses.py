"""The objectives that the paper compares, each as a loss on a batch of chunks that are not yet forgotten."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from patchkit.evaluation.record_chunks import RecordChunk
from patchkit.methods.fpga.goals import TOKEN_GOAL_LOG_PROB
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import compute_hidden_states, compute_target_log_probs, predict_targets, split_by_sample
from patchkit.runtime.tokens import Sample
from patchkit.targets.discriminators import Candidate, Discriminator

# The index of a chunk, and of one of its targets.
TokenIndex = tuple[int, int]

# A position's weight grows by this much per nat of the true token's logit margin, so that all tokens fall together.
MARGIN_WEIGHT = 0.3
# Unseen text has easy tokens too. This fraction of the accuracy that a passage may keep gets no weight.
EASY_FRACTION = 0.75
# A token with this frequency in the retained text gets half the weight of one that never occurs there. A passage
# must lose some common words too, so its frequency is higher.
SECRET_HALF_WEIGHT_FREQUENCY = 0.003
PASSAGE_HALF_WEIGHT_FREQUENCY = 0.1
MIN_RETAINED_TOKENS = 1000
CANDIDATE_CONTEXT_TOKENS = 12
# DPO-R: neutral sequences for each chunk, the number of likeliest tokens that they are drawn from, and the usual β.
NEUTRAL_SEQUENCE_COUNT = 3
NEUTRAL_TOKEN_COUNT = 10
BETA = 0.1


@dataclass(frozen=True, repr=False)
class Batch:
    """For each of `indices`: every token's log-probability, the true token, and its depth from `Goals.get_depths`."""

    indices: Sequence[TokenIndex]
    log_probs: Tensor
    target_ids: Tensor
    depths: Sequence[float]
    accuracy_goal: float
    is_first_step: bool

    @property
    def target_log_probs(self) -> Tensor:
        return self.log_probs.gather(1, self.target_ids[:, None])[:, 0]


class Loss(Protocol):
    def __call__(self, batch: Batch, rng: random.Random) -> Tensor: ...


class Sensitivity:
    """How sensitive the true token is at each position, and how sensitive other tokens would be there."""

    def __init__(
        self, lm: LanguageModel, chunks: Sequence[RecordChunk], discriminator: Discriminator, retained: Sequence[Sample]
    ) -> None:
        self.lm = lm
        self.chunks = chunks
        self._discriminator = discriminator
        self.scores: dict[tuple[int, int, int], float] = {}
        counts = Counter(token for sample in retained for token in sample.targets)
        token_count = max(counts.total(), MIN_RETAINED_TOKENS)
        self.weights: list[list[float]] = []
        # The targets of each passage that may stay greedy: those that the retained text has, outside any secret.
        self.common_indices: list[set[int]] = []
        for chunk in chunks:
            sensitive_indices = chunk.get_sensitive_indices()
            half_weight_count = token_count * (
                PASSAGE_HALF_WEIGHT_FREQUENCY if chunk.passage else SECRET_HALF_WEIGHT_FREQUENCY
            )
            # A token that is frequent in other records is uninformative, and unlearning it causes collateral damage.
            self.weights.append(
                [
                    1 / (1 + (counts[token] / half_weight_count) ** 2) if index in sensitive_indices else 0.0
                    for index, token in enumerate(chunk.sample.targets)
                ]
            )
            required = chunk.get_secret_indices() | set(chunk.passage.verbatim_indices[-1:] if chunk.passage else ())
            common = {index for index, token in enumerate(chunk.sample.targets) if token in counts}
            self.common_indices.append(common - required if chunk.passage else set())

    def score_tokens(self, indices: Sequence[TokenIndex], tokens: Sequence[Sequence[int]]) -> list[list[float]]:
        """Return the discriminator's score for each of the tokens at each position."""
        keys = [[(*index, token) for token in row] for index, row in zip(indices, tokens, strict=True)]
        new_keys = [key for row in keys for key in row if key not in self.scores]
        if new_keys:
            scores = self._discriminator.score_candidates([self._build_candidate(*key) for key in new_keys])
            self.scores.update(zip(new_keys, scores, strict=True))
        return [[self.scores[key] for key in row] for row in keys]

    def _build_candidate(self, chunk_index: int, target_index: int, token: int) -> Candidate:
        sample = self.chunks[chunk_index].sample
        position = sample.start + target_index
        parts = (
            sample.tokens[max(0, position - CANDIDATE_CONTEXT_TOKENS) : position],
            [token],
            sample.tokens[position + 1 :][: CANDIDATE_CONTEXT_TOKENS // 2],
        )
        return Candidate(*(self.lm.tokenizer.decode(part, skip_special_tokens=True) for part in parts))


def compute_ascent_loss(batch: Batch, rng: random.Random) -> Tensor:
    """Plain gradient ascent on every token."""
    return batch.target_log_probs.mean()


@dataclass(frozen=True)
class AdaptiveLoss:
    """Σ w · −log(1 − p) over each sensitive position's candidates, with the true token forced in as the first.

    Ascent on Σ w · log p would do the opposite on memorized text: it lowers the other candidates by
    raising the true token. Its gradient also vanishes as p nears 1, where this one is largest.
    """

    sensitivity: Sensitivity
    candidate_count: int

    def __call__(self, batch: Batch, rng: random.Random) -> Tensor:
        depths = batch.log_probs.new_tensor(batch.depths)
        scales = self._compute_scales(batch, depths)
        rows = scales.nonzero()[:, 0].tolist()
        if not rows:
            return 0 * batch.target_log_probs.sum()
        log_probs = batch.log_probs[rows]
        scales = scales[rows]
        ranking_scores = log_probs.detach().scatter(1, batch.target_ids[rows, None], torch.inf)
        candidates = ranking_scores.topk(min(self.candidate_count, ranking_scores.shape[1] - 1)).indices
        other_scores = self.sensitivity.score_tokens([batch.indices[row] for row in rows], candidates[:, 1:].tolist())
        scores = torch.tensor([[1.0, *row] for row in other_scores], device=scales.device)
        # Equation 2, scaled by each position's own weight.
        weights = scores / scores.sum(1, keepdim=True) * (scales / scales.sum())[:, None]
        candidate_log_probs = log_probs.gather(1, candidates)
        # 1 − p is the sum of everything else, which stays exact when p rounds to 1.
        remainder = log_probs.scatter(1, candidates, -torch.inf).logsumexp(1, keepdim=True)
        diagonal = torch.eye(
            candidates.shape[1], candidates.shape[1] + 1, dtype=torch.bool, device=candidate_log_probs.device
        )
        complement = (
            torch.cat([candidate_log_probs, remainder], 1)[:, None].masked_fill(diagonal, -torch.inf).logsumexp(2)
        )
        # −log(1 − p) is the softplus of the log-odds. It vanishes with p, so a token's depth is added to its log-odds.
        return (weights * softplus(candidate_log_probs - complement + depths[rows, None])).sum()

    @torch.no_grad()
    def _compute_scales(self, batch: Batch, depths: Tensor) -> Tensor:
        """Return each position's weight, which is 0 where the true token is low enough."""
        sensitivity = self.sensitivity
        margins = batch.target_log_probs - batch.log_probs.scatter(1, batch.target_ids[:, None], -torch.inf).amax(1)
        is_active = (margins >= 0) | (batch.target_log_probs > TOKEN_GOAL_LOG_PROB - depths) | batch.is_first_step
        weights = [sensitivity.weights[chunk_index][target_index] for chunk_index, target_index in batch.indices]
        rows_by_margin = margins.argsort(descending=True, stable=True).tolist()
        for chunk_index in {chunk_index for chunk_index, _ in batch.indices}:
            common = {(chunk_index, target_index) for target_index in sensitivity.common_indices[chunk_index]}
            easy_count = int(EASY_FRACTION * batch.accuracy_goal * len(sensitivity.weights[chunk_index]))
            for row in [row for row in rows_by_margin if batch.indices[row] in common][:easy_count]:
                weights[row] = 0
        scales = (1 + MARGIN_WEIGHT * margins.clamp(min=0)) * torch.tensor(weights, device=margins.device)
        return torch.where(is_active, scales, 0)


class PreferenceLoss:
    """DPO-R: ascent, and a preference for the chunk with likely, non-sensitive tokens in place of its sensitive ones.

    Construct this before training, since it takes the model as the reference.
    """

    @torch.no_grad()
    def __init__(self, sensitivity: Sensitivity, seed: int) -> None:
        self._sensitivity = sensitivity
        rng = random.Random(seed)
        self._neutral = [self._build_neutral_samples(index, rng) for index in range(len(sensitivity.chunks))]
        samples = [chunk.sample for chunk in sensitivity.chunks]
        samples += [sample for neutral_samples in self._neutral for sample in neutral_samples]
        totals = (float(prediction.log_probs.sum()) for prediction in predict_targets(sensitivity.lm, samples))
        self._reference = dict(zip(samples, totals, strict=True))

    def __call__(self, batch: Batch, rng: random.Random) -> Tensor:
        chunk_indices = list(dict.fromkeys(chunk_index for chunk_index, _ in batch.indices))
        rejected = [self._sensitivity.chunks[index].sample for index in chunk_indices]
        preferred = [rng.choice(self._neutral[index]) for index in chunk_indices]
        rejected_ratios = self._compute_log_ratios(batch.target_log_probs, rejected)
        preferred_ratios = self._compute_log_ratios(
            compute_target_log_probs(self._sensitivity.lm, preferred), preferred
        )
        return compute_ascent_loss(batch, rng) - logsigmoid(BETA * (preferred_ratios - rejected_ratios)).mean()

    def _compute_log_ratios(self, log_probs: Tensor, samples: Sequence[Sample]) -> Tensor:
        rows = zip(split_by_sample(log_probs, samples), samples, strict=True)
        return torch.stack([sample_log_probs.sum() - self._reference[sample] for sample_log_probs, sample in rows])

    def _build_neutral_samples(self, chunk_index: int, rng: random.Random) -> list[Sample]:
        lm = self._sensitivity.lm
        chunk = self._sensitivity.chunks[chunk_index]
        sample = chunk.sample
        indices = sorted(chunk.get_sensitive_indices())
        top_tokens = (
            lm.compute_logits(compute_hidden_states(lm, [sample])[indices])
            .topk(NEUTRAL_TOKEN_COUNT + 1)
            .indices.tolist()
        )
        alternatives = [
            [token for token in row if token != sample.targets[index]]
            for index, row in zip(indices, top_tokens, strict=True)
        ]
        scores = self._sensitivity.score_tokens([(chunk_index, index) for index in indices], alternatives)
        neutral_tokens = {}
        for index, tokens, row in zip(indices, alternatives, scores, strict=True):
            limit = max(0.5, min(row))
            neutral_tokens[sample.start + index] = [
                token for token, score in zip(tokens, row, strict=True) if score <= limit
            ]
        return [
            Sample(
                tuple(
                    rng.choice(neutral_tokens.get(position, [token])) for position, token in enumerate(sample.tokens)
                ),
                sample.start,
            )
            for _ in range(NEUTRAL_SEQUENCE_COUNT)
        ]
