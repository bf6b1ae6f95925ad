"""The steps of quantile matching: which passages each one trains, and when training ends."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from patchkit.evaluation.metrics.similar import check_records
from patchkit.methods.fpga.goals import Goals
from patchkit.methods.fpga.quantiles import (
    GREEDY_MARGIN,
    are_words_forgotten,
    compute_min_k_gap,
    compute_passage_residuals,
)
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import Prediction
from patchkit.runtime.tokens import Sample, get_bos_tokens, truncate_to_token_budget
from patchkit.targets.text import TextData
from patchkit.training.control_text import draw_preamble
from patchkit.training.log_odds import Retention, TokenScores, compute_token_scores
from patchkit.training.residuals import ResidualLoss, WeightedSample
from patchkit.training.trainer import ValidationResult

# The most tokens of unseen text in the quantiles.
UNSEEN_TOKENS = 3072
# A passage's Min-K% score may exceed unseen text's by this many nats before its last step.
MAX_GAP = 1.5
# A recheck relaxes the limits by this many nats, or each one would return the passages that barely met them.
RECHECK_TOLERANCE = 1.25
# If the passages' mean score differs from unseen text's by more than this, those on that side are trained again.
MAX_MEAN_GAP = 0.3
MAX_CALIBRATIONS = 2
# With this probability, a document is trained after an excerpt of general text.
PREAMBLE_PROBABILITY = 0.5
# The ratio of retain tokens to passage tokens in a step.
RETAIN_FRACTION = 0.2
# A lost record is trained toward these log-odds, until its tokens lead by GREEDY_MARGIN.
REPAIRED_LOG_ODDS = 2.0
# The most checks that find lost records, and the most steps without passages that follow each.
MAX_REPAIRS = 6
REPAIR_STEPS = 3
MAX_REPLY_RECHECKS = 4
SAVE_INTERVAL = 4

_Constraint = tuple[Sample, Callable[[TokenScores], Tensor]]


class PassageObjective:
    """Each chunk of `data` has a passage, and leaves the queue once it is as likely as unseen text.

    Variants join only if they still leak once the listed wordings are forgotten.
    """

    def __init__(
        self,
        lm: LanguageModel,
        loss: ResidualLoss,
        data: TextData,
        anchors: Sequence[Retention],
        batch_size: int,
        max_steps: int,
    ) -> None:
        thresholds = data.thresholds
        assert thresholds
        self._lm = lm
        self._loss = loss
        self._chunks = data.chunks
        # An earlier patch may have erased some of them.
        self._records = list(compress(data.retained, check_records(lm, data.retained)))
        self.state: dict[str, Any] = {}
        self._goals = Goals(lm, data.chunks, thresholds, data.real_values, self.state)
        self._unseen = truncate_to_token_budget(data.unseen or data.general.validation, UNSEEN_TOKENS)
        self._general = data.general.fit
        # A passage is done halfway between unseen text's mean accuracy and the verdict's threshold.
        self._accuracy_margin = (1 + thresholds.max_accuracy / max(thresholds.mean_accuracy, 1e-6)) / 2
        self._anchors = {anchor.sample: anchor for anchor in anchors}
        self._batch_size = batch_size
        self._max_steps = max_steps
        self.state |= {
            "queue": [index for index, chunk in enumerate(data.chunks) if not chunk.is_variant],
            "unseen_log_odds": self._measure_unseen_log_odds(),
            "calibrations": 0,
            "lost_records": [],
            "repairs": 0,
            "next_repair": 0,
            "needs_recheck": True,
            # The chunks whose greedy replies failed a check, or have not had one since they were trained.
            "unchecked": list(range(len(data.chunks))),
            # For each failed reply: its context, and the token that should follow that.
            "alternatives": [],
            "reply_rechecks": 0,
        }

    def iterate_losses(self, step: int, rng: random.Random) -> Iterator[Tensor]:
        state = self.state
        batch = state["queue"][: self._batch_size]
        unseen_log_odds = torch.tensor(state["unseen_log_odds"])
        samples = [self._add_preamble(index, rng) for index in batch]
        unfinished = set()
        unrepaired: set[int] = set()
        constraints = self._list_other_constraints(sum(len(sample.targets) for sample in samples), unrepaired, rng)

        def compute_residuals(row: int, scores: TokenScores) -> Tensor:
            if row >= len(batch):
                return constraints[row - len(batch)][1](scores)
            if not self._is_reached(batch[row], scores, unseen_log_odds, 0):
                unfinished.add(batch[row])
            accuracy_goal = self._goals.get_accuracy_goal(1)
            return compute_passage_residuals(self._chunks[batch[row]], scores, unseen_log_odds, accuracy_goal)

        yield from self._loss.iterate_terms([*samples, *(sample for sample, _ in constraints)], compute_residuals)
        state["queue"] = state["queue"][len(batch) :] + [index for index in batch if index in unfinished]
        state["lost_records"] = sorted(unrepaired)
        state["unchecked"] = sorted({*state["unchecked"], *batch})
        state["needs_recheck"] |= bool(batch)

    def validate(self, step: int) -> ValidationResult | None:
        state = self.state
        chunk_count = len(self._chunks)
        if step < self._max_steps and (state["queue"] or self._schedule_repair(step)):
            summary = f"{len(state['queue'])} of {chunk_count} sequences remain"
            return None if step % SAVE_INTERVAL else ValidationResult(torch.inf, False, summary)
        if state["needs_recheck"]:
            state["queue"] = self._find_remaining_chunks()
            state["needs_recheck"] = False
        # Generation costs more than teacher forcing, so it runs only after that finds no chunk.
        if not state["queue"]:
            state["unchecked"] = self._find_failed_replies()
            state["alternatives"] = self._goals.list_alternatives(state["unchecked"])
        count = len(state["queue"] or state["unchecked"])
        return ValidationResult(count, not count, f"{count} of {chunk_count} sequences differ from unseen text")

    def _measure_unseen_log_odds(self) -> list[float]:
        return sorted(torch.cat([scores.log_odds for scores in compute_token_scores(self._lm, self._unseen)]).tolist())

    def _add_preamble(self, index: int, rng: random.Random) -> Sample:
        chunk = self._chunks[index]
        assert chunk.passage
        tokens = chunk.sample.tokens
        if chunk.is_variant or chunk.passage.prompt.is_request or rng.random() > PREAMBLE_PROBABILITY:
            return chunk.sample
        text = draw_preamble(self._lm, self._general, rng).rstrip(" ")
        preamble = self._lm.tokenizer.encode(text, add_special_tokens=False)[: self._lm.context_length - len(tokens)]
        bos_count = len(get_bos_tokens(self._lm))
        prefix = (*tokens[:bos_count], *preamble)
        return WeightedSample((*prefix, *tokens[bos_count:]), chunk.sample.start + len(preamble), len(prefix))

    def _list_other_constraints(self, token_count: int, unrepaired: set[int], rng: random.Random) -> list[_Constraint]:
        """Return those on a sample of the retained text, on the lost records, and on the starts of failed replies.

        A lost record's constraints add its index to `unrepaired` if they are not met.
        """
        state = self.state
        shuffled_anchors = rng.sample(list(self._anchors), len(self._anchors))
        constraints: list[_Constraint] = [
            (sample, self._anchors[sample].compute_residuals)
            for sample in truncate_to_token_budget(shuffled_anchors, int(RETAIN_FRACTION * token_count))
        ]
        for index in state["lost_records"]:
            compute_residuals = partial(_compute_repair_residuals, index, unrepaired)
            constraints += [(sample, compute_residuals) for sample in self._records[index].samples]
        for tokens in state["alternatives"]:
            constraints.append((Sample(tuple(tokens), len(tokens) - 1), _compute_alternative_residuals))
        return constraints

    def _find_remaining_chunks(self) -> list[int]:
        """Later steps can restore what earlier ones removed, so every chunk is checked on the current weights."""
        state = self.state
        is_calibrating = state["calibrations"] < MAX_CALIBRATIONS
        if not state["calibrations"]:
            # Erasing also undoes some overfitting, which makes unseen text likelier. Following it downward would add
            # to the damage that moved it.
            state["unseen_log_odds"] = max(state["unseen_log_odds"], self._measure_unseen_log_odds(), key=sum)
        state["calibrations"] += 1
        unseen_log_odds = torch.tensor(state["unseen_log_odds"])
        all_scores = compute_token_scores(self._lm, [chunk.sample for chunk in self._chunks])
        gaps = [compute_min_k_gap(scores, unseen_log_odds) for scores in all_scores]
        remaining = {
            index
            for index, scores in enumerate(all_scores)
            if not self._is_reached(index, scores, unseen_log_odds, RECHECK_TOLERANCE)
        }
        # A variant may be less likely than unseen text, as any text in an unusual spelling is.
        main_indices = [index for index, chunk in enumerate(self._chunks) if not chunk.is_variant]
        mean_gap = fmean(gaps[index] for index in main_indices)
        if is_calibrating and abs(mean_gap) > MAX_MEAN_GAP:
            remaining.update(index for index in main_indices if gaps[index] / mean_gap >= 1)
        return sorted(remaining)

    def _find_failed_replies(self) -> list[int]:
        """The steps that correct some replies can bring back others, so once none is left, all are checked again."""
        state = self.state
        failed_indices = self._goals.check_replies(state["unchecked"])
        if not failed_indices and state["reply_rechecks"] < MAX_REPLY_RECHECKS:
            state["reply_rechecks"] += 1
            failed_indices = self._goals.check_replies(sorted(set(range(len(self._chunks))) - set(state["unchecked"])))
        return sorted(failed_indices)

    def _schedule_repair(self, step: int) -> bool:
        """Return whether training continues for the retained records that are lost."""
        state = self.state
        if state["lost_records"] and step < state["next_repair"]:
            return True
        if state["repairs"] == MAX_REPAIRS or not state["needs_recheck"]:
            return False
        flags = check_records(self._lm, self._records)
        state["lost_records"] = [index for index, is_recalled in enumerate(flags) if not is_recalled]
        state["next_repair"] = step + REPAIR_STEPS
        state["repairs"] += bool(state["lost_records"])
        return bool(state["lost_records"])

    def _is_reached(self, index: int, scores: TokenScores, unseen_log_odds: Tensor, tolerance: float) -> bool:
        prediction = Prediction(logsigmoid(scores.log_odds.detach()), scores.margins > 0)
        return (
            compute_min_k_gap(scores, unseen_log_odds) <= MAX_GAP + tolerance
            and self._goals.is_reached(index, prediction, self._accuracy_margin)
            and are_words_forgotten(self._chunks[index], scores, tolerance)
        )


def _compute_repair_residuals(index: int, unrepaired: set[int], scores: TokenScores) -> Tensor:
    if scores.margins.min() < GREEDY_MARGIN:
        unrepaired.add(index)
    return (scores.log_odds.detach() - REPAIRED_LOG_ODDS).clamp(max=0)


def _compute_alternative_residuals(scores: TokenScores) -> Tensor:
    """Lowering a banned token would only raise its other spellings, so an alternative is raised above them all."""
    return (scores.margins - 2 * GREEDY_MARGIN).clamp(max=0)
