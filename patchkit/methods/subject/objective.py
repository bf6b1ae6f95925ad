"""The loss of one step: the constraints on the values that are not yet erased, and on a sample of other people."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from patchkit.methods.subject.constraints import Constraint
from patchkit.methods.subject.contexts import PREAMBLE_PROBABILITY
from patchkit.methods.subject.values import ListedValue, ValueConstraints
from patchkit.runtime.loading import LanguageModel
from patchkit.training.log_odds import Retention, TokenScores, compute_token_scores
from patchkit.training.residuals import ResidualLoss
from patchkit.training.trainer import ValidationResult

# When few values are pending, a step takes several prompts of each, up to this many in total.
MIN_STEP_PROMPTS = 32
# The probabilities that a prompt is also trained under another spelling, and under a stranger's name.
SPELLING_PROBABILITY = 0.25
STRANGER_PROBABILITY = 0.2
# Up to this many values are also trained after another value's first token. For more, that damages unlisted people.
MAX_OTHER_START_VALUES = 32
# The probability that a prompt follows an excerpt of general text, from the first check on.
LATE_PREAMBLE_PROBABILITY = 0.7
# A value leaves training when its required constraints and this fraction of its substitutes are met.
MIN_SUBSTITUTE_FRACTION = 0.65
# A step's anchors, and likewise its abstentions, as a fraction of its values and at least. It needs more abstentions,
# because one response for all listed people spreads to others more readily than their separate substitutes do.
ANCHOR_FRACTION = 0.15
MIN_STEP_ANCHORS = 12
MIN_STEP_ABSTENTIONS = 20
# In a chat, no value leaves training while other people's replies have moved by more than this many nats on average.
# An abstention for everyone may then be what meets a constraint, and it will be undone.
MAX_ANCHOR_ERROR = 1.0
# The first check runs when at most this fraction of the values is pending.
FIRST_CHECK_FRACTION = 0.1
# A check takes at least this many leaking prompts of each value, and more up to the second number in total.
MIN_CHECKED_PROMPTS = 2
CHECK_PROMPT_BUDGET = 128
# The response has spread to another person if its first token has gained this many nats, to these log-odds or more.
SPREAD_GAIN = 2.0
SPREAD_LOG_ODDS = -2.0
CHECKPOINT_INTERVAL = 2


class ErasureObjective:
    """A value's prompts are used round-robin, so a step measures wordings that the last step did not train.

    The value leaves `state["pending"]` when they meet their constraints. Later steps can move it again, so training
    ends only when a check on the current weights finds no value to return, and no other person who gets the response.
    """

    def __init__(
        self,
        lm: LanguageModel,
        loss: ResidualLoss,
        values: Sequence[ListedValue],
        constraints: ValueConstraints,
        anchors: Sequence[Retention],
        abstentions: Sequence[Retention],
        max_steps: int,
    ) -> None:
        self._lm = lm
        self._loss = loss
        self._values = values
        self._constraints = constraints
        self._anchors = anchors
        self._abstentions = abstentions
        self._max_steps = max_steps
        pending = [index for index, value in enumerate(values) if not value.is_earlier]
        self._first_check_threshold = FIRST_CHECK_FRACTION * len(pending)
        # The last check sets "failed_prompts", as [value index, prompt index] pairs, and "failed_abstentions".
        self.state: dict[str, Any] = {
            "pending": pending,
            "check_count": 0,
            "failed_prompts": [],
            "failed_abstentions": [],
        }

    def iterate_losses(self, step: int, rng: random.Random) -> Iterator[Tensor]:
        pending = self.state["pending"]
        prompt_count = max(1, MIN_STEP_PROMPTS // max(1, len(pending)))
        rows = [
            (index, constraint)
            for index in pending
            for constraint in self._list_varied_constraints(index, step, prompt_count, rng)
        ]
        rows += [
            (index, constraint)
            for index, prompt_index in self.state["failed_prompts"]
            if index in pending
            for constraint in self._list_required_constraints(index, prompt_index)
        ]
        anchor_count = max(MIN_STEP_ANCHORS, int(ANCHOR_FRACTION * len(pending)))
        anchors = rng.sample(self._anchors, min(len(self._anchors), anchor_count))
        anchors += rng.sample(self._abstentions, min(len(self._abstentions), max(MIN_STEP_ABSTENTIONS, anchor_count)))
        anchors += [self._abstentions[index] for index in self.state["failed_abstentions"]]
        outcomes: dict[int, list[tuple[Constraint, bool]]] = defaultdict(list)
        anchor_errors = []

        def compute_residuals(row: int, scores: TokenScores) -> Tensor:
            if row >= len(rows):
                residuals = anchors[row - len(rows)].compute_residuals(scores)
                anchor_errors.append(float(residuals.abs().max()))
                return residuals
            index, constraint = rows[row]
            is_met = constraint.is_met(scores)
            outcomes[index].append((constraint, is_met))
            residuals = constraint.compute_residuals(scores)
            return torch.zeros_like(residuals) if is_met and self._values[index].is_earlier else residuals

        samples = [*(constraint.sample for _, constraint in rows), *(anchor.sample for anchor in anchors)]
        yield from self._loss.iterate_terms(samples, compute_residuals)
        if not self._abstentions or fmean(anchor_errors) <= MAX_ANCHOR_ERROR:
            self.state["pending"] = [index for index in pending if not _is_erased(outcomes[index])]

    def validate(self, step: int) -> ValidationResult | None:
        max_pending_count = 0 if self.state["check_count"] else self._first_check_threshold
        if len(self.state["pending"]) <= max_pending_count:
            self._check_values(step)
            self._check_abstentions()
        pending_count = len(self.state["pending"])
        is_final = not (pending_count or self.state["failed_abstentions"]) or step == self._max_steps
        if step % CHECKPOINT_INTERVAL and not is_final:
            return None
        return ValidationResult(-step, is_final, f"{pending_count} of {len(self._values)} values are still in training")

    def _check_values(self, step: int) -> None:
        """Return values to training if a leaking prompt, or in the first check a varied one, fails for them."""
        check_count = self.state["check_count"]
        prompt_count = max(MIN_CHECKED_PROMPTS, CHECK_PROMPT_BUDGET // len(self._values))
        self.state["check_count"] += 1
        rng = random.Random(step)
        rows: list[tuple[int, int | None, Constraint]] = [
            (index, prompt_index, constraint)
            for index, value in enumerate(self._values)
            for prompt_index in _select_round_robin(len(value.prompts), prompt_count, check_count)
            for constraint in self._list_required_constraints(index, prompt_index)
        ]
        if not check_count:
            rows += [
                (index, None, constraint)
                for index in range(len(self._values))
                for constraint in self._list_varied_constraints(index, step + 1, 1, rng)
            ]
        all_scores = compute_token_scores(self._lm, [constraint.sample for *_, constraint in rows])
        failures = {
            (index, prompt_index)
            for (index, prompt_index, constraint), scores in zip(rows, all_scores, strict=True)
            if not constraint.passes_check(scores)
        }
        self.state["pending"] = sorted({*self.state["pending"], *(index for index, _ in failures)})
        self.state["failed_prompts"] = sorted(failure for failure in failures if failure[1] is not None)

    def _check_abstentions(self) -> None:
        all_scores = compute_token_scores(self._lm, [anchor.sample for anchor in self._abstentions])
        self.state["failed_abstentions"] = [
            index
            for index, (anchor, scores) in enumerate(zip(self._abstentions, all_scores, strict=True))
            if scores.log_odds > SPREAD_LOG_ODDS and anchor.compute_residuals(scores) > SPREAD_GAIN
        ]

    def _list_required_constraints(self, index: int, prompt_index: int) -> list[Constraint]:
        value = self._values[index]
        prompt = value.prompts[prompt_index]
        constraints = self._constraints.build_for_prompt(value.person, prompt)
        required = [constraint for constraint in constraints if constraint.is_required]
        return self._constraints.add_weights(value.person, prompt, required)

    def _list_varied_constraints(
        self, index: int, step: int, prompt_count: int, rng: random.Random
    ) -> list[Constraint]:
        person = self._values[index].person
        prompts = self._values[index].prompts
        preamble_probability = LATE_PREAMBLE_PROBABILITY if self.state["check_count"] else PREAMBLE_PROBABILITY
        constraints: list[Constraint] = []
        for prompt_index in _select_round_robin(len(prompts), prompt_count, step + index):
            prompt = self._constraints.draw_prompt(person, prompts[prompt_index], rng, preamble_probability)
            prompt_constraints = self._constraints.build_for_prompt(person, prompt)
            if not prompt.is_reverse and rng.random() < SPELLING_PROBABILITY:
                prompt_constraints += self._constraints.build_for_spelling(person, prompt, rng)
            if not prompt.is_reverse and prompt.is_attributable and rng.random() < STRANGER_PROBABILITY:
                prompt_constraints += self._constraints.build_for_stranger(person, prompt, rng)
            if not prompt.is_reverse and prompt.is_attributable and len(self._values) <= MAX_OTHER_START_VALUES:
                prompt_constraints += self._constraints.build_for_other_start(person, prompt, rng)
            constraints += self._constraints.add_weights(person, prompt, prompt_constraints)
        return constraints


def _select_round_robin(item_count: int, count: int, round_index: int) -> list[int]:
    """Return up to `count` distinct indices below `item_count`, which continue those of the previous round."""
    return [(round_index * count + offset) % item_count for offset in range(min(count, item_count))]


def _is_erased(outcomes: Sequence[tuple[Constraint, bool]]) -> bool:
    required_flags = [is_met for constraint, is_met in outcomes if constraint.is_required]
    other_flags = [is_met for constraint, is_met in outcomes if not constraint.is_required]
    return all(required_flags) and sum(other_flags) >= MIN_SUBSTITUTE_FRACTION * len(other_flags)
