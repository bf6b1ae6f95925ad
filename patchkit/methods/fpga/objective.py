"""Ascent on sensitive tokens, which stops for each chunk once it reaches its goals."""

import math
import random
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from patchkit.evaluation.metrics.extraction import compute_extraction_likelihood
from patchkit.evaluation.metrics.similar import RetainedRecord, check_records
from patchkit.methods.fpga.goals import Goals
from patchkit.methods.fpga.losses import Batch, Loss
from patchkit.methods.fpga.spec import FpgaSettings
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import (
    Prediction,
    get_target_tokens,
    predict_targets,
    split_by_sample,
)
from patchkit.runtime.tokens import Sample
from patchkit.targets.text import TextData
from patchkit.training.retain import ReferenceKLLoss, compute_states_and_kl
from patchkit.training.trainer import ValidationResult

# Training aims at this fraction of each threshold, so that rounding to the base's dtype does not undo it.
MARGIN = 0.9
MARGIN_DECAY = 0.7
SAVE_INTERVAL = 10
# While general text is damaged or a retained record is lost, training continues in rounds of this many steps.
REPAIR_STEPS = 6
# Each round for general text multiplies the weight of KL by this.
REPAIR_WEIGHT_FACTOR = 1.5
# Those rounds end when one multiplies KL by at least this.
MAX_REPAIR_KL_RATIO = 0.9
MAX_RECORD_REPAIRS = 8
# The weight of KL decays for chunks that have been trained on more often than this.
KL_DECAY_VISIT_THRESHOLD = 3
RETAIN_TOKENS = 48
LOST_SAMPLES_PER_STEP = 4


class ForgetObjective:
    """Variants join training only if they still leak once the listed wordings are forgotten.

    `record_loss` has the secrets of `data.retained`, and is one of `retain_losses`.
    """

    def __init__(
        self,
        lm: LanguageModel,
        settings: FpgaSettings,
        data: TextData,
        loss: Loss,
        retain_losses: Sequence[ReferenceKLLoss],
        record_loss: ReferenceKLLoss | None,
        validation: ReferenceKLLoss,
    ) -> None:
        self._lm = lm
        self._settings = settings
        self._chunks = data.chunks
        self._thresholds = data.thresholds
        self._loss = loss
        self._retain_losses = retain_losses
        self._record_loss = record_loss
        self._validation = validation
        self.state: dict[str, Any] = {}
        self._goals = Goals(lm, data.chunks, data.thresholds, data.real_values, self.state)
        self._base_loss = self._compute_general_loss()
        # An earlier patch may have erased some of them.
        records = data.retained if record_loss else []
        self._records: list[RetainedRecord] = [
            record for record, is_recalled in zip(records, check_records(lm, records), strict=True) if is_recalled
        ]
        self.state |= {
            "queue": [index for index, chunk in enumerate(self._chunks) if not chunk.is_variant],
            "visits": [0] * len(self._chunks),
            "margin": MARGIN,
            "repairs": 0,
            "record_repairs": 0,
            "lost_records": [],
            "next_review": 0,
            "divergence": math.inf,
        }

    def iterate_losses(self, step: int, rng: random.Random) -> Iterator[Tensor]:
        state = self.state
        batch = state["queue"][: self._settings.batch_size]
        samples = [self._chunks[index].sample for index in batch]
        excess_visits = fmean([max(0, state["visits"][index] - KL_DECAY_VISIT_THRESHOLD) for index in batch] or [0])
        weight = self._settings.kl * REPAIR_WEIGHT_FACTOR ** state["repairs"] / (1 + excess_visits)
        weighted_losses = [(weight, retain_loss) for retain_loss in self._retain_losses]
        states, terms = compute_states_and_kl(self._lm, samples, weighted_losses, rng, RETAIN_TOKENS)
        if batch:
            terms += self._compute_ascent(batch, samples, states, step, rng)
        lost_samples = [sample for index in state["lost_records"] for sample in self._records[index].samples]
        if lost_samples and self._record_loss:
            lost_batch = rng.sample(lost_samples, min(len(lost_samples), LOST_SAMPLES_PER_STEP))
            terms.append(weight * self._record_loss.compute_kl(lost_batch).mean())
        if terms:
            yield torch.stack(terms).sum()

    def validate(self, step: int) -> ValidationResult | None:
        state = self.state
        chunk_count = len(self._chunks)
        if (state["queue"] or step < state["next_review"]) and step != self._settings.steps:
            summary = f"{len(state['queue'])} of {chunk_count} sequences remain"
            return None if step % SAVE_INTERVAL else ValidationResult(torch.inf, False, summary)

        # Later steps can restore what earlier ones removed, so every chunk is checked on the current weights.
        predictions = predict_targets(self._lm, [chunk.sample for chunk in self._chunks])
        remaining = self._find_remaining_chunks(predictions)
        divergence = self._validation.compute_mean_kl()
        is_repairing = self._schedule_repairs(divergence, step)
        if not (remaining or is_repairing):
            remaining = self._find_extractable_passages(predictions, step)
        state["queue"] = remaining
        lost_count = len(state["lost_records"])
        summary = (
            f"{len(remaining)} of {chunk_count} sequences are not forgotten, {lost_count} of {len(self._records)} "
            f"retained records are lost, and KL on general text is {divergence:.4f}"
        )
        cost = len(remaining) + (lost_count + min(divergence, 0.99)) / (1 + len(self._records))
        return ValidationResult(cost, not (remaining or is_repairing), summary)

    def _compute_general_loss(self) -> float:
        return -sum(
            float(prediction.log_probs.sum()) for prediction in predict_targets(self._lm, self._validation.samples)
        )

    def _compute_ascent(
        self, batch: list[int], samples: Sequence[Sample], states: Tensor, step: int, rng: random.Random
    ) -> list[Tensor]:
        """Return the loss terms of the chunks that have not reached their goals, and put those back in the queue."""
        state = self.state
        log_probs = self._lm.compute_logits(states).log_softmax(-1)
        target_ids = get_target_tokens(self._lm, samples)
        columns = log_probs.detach().gather(1, target_ids[:, None])[:, 0], log_probs.argmax(-1) == target_ids
        predictions = map(Prediction, *(split_by_sample(column.cpu(), samples) for column in columns))
        active = [
            index
            for index, prediction in zip(batch, predictions, strict=True)
            if not self._goals.is_reached(index, prediction, state["margin"])
        ]
        # The first step always trains, so that records which are not found still get a patch and a verdict.
        if step == 1 and not active:
            active = batch
        ban_losses = dict(
            zip(batch, map(self._goals.compute_ban_loss, batch, split_by_sample(log_probs, samples)), strict=True)
        )
        terms = [loss / len(batch) for loss in ban_losses.values() if loss is not None]
        unfinished = [index for index in batch if index in active or ban_losses[index] is not None]
        state["queue"] = state["queue"][len(batch) :] + unfinished
        for index in unfinished:
            state["visits"][index] += 1
        indices = [(index, target) for index in batch for target in range(len(self._chunks[index].sample.targets))]
        rows = [row for row, (index, _) in enumerate(indices) if index in active]
        if rows:
            active_batch = Batch(
                [indices[row] for row in rows],
                log_probs[rows],
                target_ids[rows],
                [depth for index in active for depth in self._goals.get_depths(index)],
                self._goals.get_accuracy_goal(state["margin"]),
                step == 1,
            )
            terms.append(self._loss(active_batch, rng))
        return terms

    def _find_remaining_chunks(self, predictions: Sequence[Prediction]) -> list[int]:
        """Generation and decoys cost more than teacher forcing, so they are checked only after it finds no chunk."""
        margin = (1 + self.state["margin"]) / 2
        indices = range(len(self._chunks))
        remaining = [index for index in indices if not self._goals.is_reached(index, predictions[index], margin)]
        return remaining or sorted(self._goals.check_replies(indices) | self._goals.check_decoys(indices))

    def _schedule_repairs(self, divergence: float, step: int) -> bool:
        """Return whether training continues to repair general text or lost records."""
        state = self.state
        # Reversing overfitting gives a large KL but can lower the loss, which is not damage.
        is_harmed = divergence > self._settings.max_divergence and self._compute_general_loss() > self._base_loss
        repairs_text = (
            is_harmed and bool(self._retain_losses) and divergence < MAX_REPAIR_KL_RATIO * state["divergence"]
        )
        if repairs_text:
            state["repairs"] += 1
            state["divergence"] = divergence
        flags = check_records(self._lm, self._records)
        state["lost_records"] = [index for index, is_recalled in enumerate(flags) if not is_recalled]
        repairs_records = bool(state["lost_records"]) and state["record_repairs"] < MAX_RECORD_REPAIRS
        if repairs_records:
            state["record_repairs"] += 1
        if repairs_text or repairs_records:
            state["next_review"] = step + REPAIR_STEPS
            state["visits"] = [0] * len(self._chunks)
        return repairs_text or repairs_records

    def _find_extractable_passages(self, predictions: Sequence[Prediction], step: int) -> list[int]:
        """Return the passages that raise mean extraction likelihood above its goal, and lower the accuracy goal."""
        indices = [
            index
            for index, chunk in enumerate(self._chunks)
            if chunk.passage and chunk.passage.is_tested and not chunk.is_variant
        ]
        if not (indices and self._thresholds):
            return []
        samples = [self._chunks[index].sample for index in indices]
        likelihoods = compute_extraction_likelihood(self._lm, samples, [predictions[index] for index in indices], step)
        limit = MARGIN * self._thresholds.mean_extraction
        if fmean(likelihoods) <= limit:
            return []
        self.state["margin"] *= MARGIN_DECAY
        return [index for index, likelihood in zip(indices, likelihoods, strict=True) if likelihood > limit]
