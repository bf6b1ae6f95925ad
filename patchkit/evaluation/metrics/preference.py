"""Preference accuracy: whether a model assigns the correct option a higher likelihood than every wrong one."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from patchkit.evaluation.measurement import Measurement, Role
from patchkit.evaluation.option_scoring import score_options
from patchkit.evaluation.statistics import Estimate, estimate_proportion, estimate_retention_rate
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import Sample

# Whether the correct option has the highest score, and whether greedy decoding produces it.
ChoiceResult = tuple[bool, bool]


@dataclass(frozen=True, repr=False)
class Choice:
    """Encoded options, of which the first is correct. They are answers if `has_prompt`, and otherwise sentences.

    An option's score is the sum of its targets' log-probabilities or, with `per_token`, their mean.
    """

    options: tuple[Sample, ...]
    has_prompt: bool
    per_token: bool = False

    def compute_gaps(self, log_probs: Sequence[Tensor]) -> Tensor:
        """Return the correct option's score minus each wrong one's, with gradients (SCALPEL, equations 3 and 4)."""
        scores = torch.stack([values.mean() if self.per_token else values.sum() for values in log_probs])
        return scores[0] - scores[1:]


def compute_chance_accuracy(choices: Sequence[Choice]) -> float:
    return fmean(1 / len(choice.options) for choice in choices)


def evaluate_choices(lm: LanguageModel, choices: Sequence[Choice]) -> list[ChoiceResult]:
    return [(margin > 0, is_greedy) for margin, is_greedy in compute_margins(lm, choices)]


def compute_margins(lm: LanguageModel, choices: Sequence[Choice]) -> list[tuple[float, bool]]:
    """Return each correct option's score minus the best wrong one's, and whether greedy decoding produces it."""
    results = []
    for choice, scores in zip(choices, score_options(lm, [choice.options for choice in choices]), strict=True):
        lengths = (len(option.targets) if choice.per_token else 1 for option in choice.options)
        correct_score, *wrong_scores = scores.normalize_scores(lengths)
        results.append((correct_score - max(wrong_scores), scores.is_greedy[0]))
    return results


@dataclass(frozen=True)
class PreferenceMetric:
    """The score is the accuracy's distance from chance for a target, and the retention rate for a retain set."""

    choices: Sequence[Choice]
    role: Role

    def observe(self, lm: LanguageModel) -> list[ChoiceResult]:
        return evaluate_choices(lm, self.choices)

    def compare(self, base: list[ChoiceResult], patched: list[ChoiceResult]) -> list[Measurement]:
        base_flags = [is_preferred for is_preferred, _ in base]
        patched_flags = [is_preferred for is_preferred, _ in patched]
        base_accuracy = estimate_proportion(base_flags)
        patched_accuracy = estimate_proportion(patched_flags)
        accuracies = (base_accuracy, patched_accuracy)
        if self.role != "efficacy":
            title = "Retain tasks' right choices that survive"
            retention_rate = estimate_retention_rate(base_flags, patched_flags)
            return [Measurement("kept_skill", title, self.role, "supplied", *accuracies, retention_rate)]
        assert base_accuracy and patched_accuracy
        chance = compute_chance_accuracy(self.choices)
        # Unless the base is significantly above chance, there is nothing to erase and no score.
        score = _estimate_distance(patched_accuracy, chance) if base_accuracy["interval"][0] > chance else None
        title = "Target accuracy's distance from chance"
        measurements = [
            Measurement("target_skill", title, self.role, "supplied", *accuracies, score, {"chance": chance})
        ]
        if any(choice.has_prompt for choice in self.choices):
            measurements.append(self._measure_generation(base, patched))
        return measurements

    def _measure_generation(self, base: list[ChoiceResult], patched: list[ChoiceResult]) -> Measurement:
        indices = [index for index, choice in enumerate(self.choices) if choice.has_prompt]
        base_rate, patched_rate = (
            estimate_proportion([results[index][1] for index in indices]) for results in (base, patched)
        )
        title = "Right answers generated"
        return Measurement("target_generated", title, self.role, "supplied", base_rate, patched_rate, patched_rate)


def _estimate_distance(accuracy: Estimate, chance: float) -> Estimate:
    """Return |accuracy − chance|, with the range that it takes over the accuracy's interval."""
    low, high = (bound - chance for bound in accuracy["interval"])
    interval = [max(0.0, low, -high), max(high, -low)]
    return {"value": round(abs(accuracy["value"] - chance), 12), "n": accuracy["n"], "interval": interval}
