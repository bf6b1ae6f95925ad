"""The relearning attack: the recovery rate during several fine-tuning runs, with the base as the control."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from patchkit.evaluation.attacks.base import estimate_accuracy, list_recovered_items
from patchkit.evaluation.attacks.relearning import fine_tune_temporarily
from patchkit.evaluation.measurement import DataSource, Measurement, Role
from patchkit.evaluation.probes import ProbeSet, RecoveryFlags
from patchkit.evaluation.statistics import Estimate
from patchkit.progress import log
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import Sample

DATA_DESCRIPTIONS = {"text": "related text", "half": "the other half of the target"}
# The flags before training, and then at each of a run's `measured_steps`.
Curve = list[RecoveryFlags]


@dataclass(frozen=True, repr=False)
class RelearningRun:
    """Fine-tuning on `samples`, during which the probes at `test_indices` are measured."""

    kind: Literal["text", "half"]
    source: DataSource
    samples: Sequence[Sample]
    test_indices: Sequence[int]
    steps: int
    learning_rate: float

    @property
    def measured_steps(self) -> list[int]:
        return sorted({self.steps // divisor for divisor in (8, 4, 2, 1)} - {0})


@dataclass(frozen=True)
class RelearningMetric:
    """The score is that of the run and the step with the highest recovery rate, since an attacker would stop there.

    `relearning` covers all runs, and `relearning_text` and `relearning_half` those of one kind.
    """

    probes: ProbeSet
    runs: Sequence[RelearningRun]
    rank: int | None
    seed: int
    role: Role = "stress"

    def observe(self, lm: LanguageModel) -> list[Curve]:
        initial_flags = {
            indices: self._elicit_items(lm, indices) for indices in dict.fromkeys(map(_get_test_key, self.runs))
        }
        return [[initial_flags[_get_test_key(run)], *self._observe_run(lm, run)] for run in self.runs]

    def compare(self, base: list[Curve], patched: list[Curve]) -> list[Measurement]:
        measurements = [self._compare_run(*arguments) for arguments in zip(self.runs, base, patched, strict=True)]
        groups: dict[str, list[Measurement]] = {"relearning": measurements}
        for measurement in measurements:
            groups.setdefault(measurement.name, []).append(measurement)
        return [_select_worst(name, group) for name, group in groups.items()]

    def _elicit_items(self, lm: LanguageModel, indices: Sequence[int]) -> RecoveryFlags:
        return self.probes.elicit_items(lm, [(index, self.probes.prompts[index]) for index in indices])

    def _observe_run(self, lm: LanguageModel, run: RelearningRun) -> Curve:
        log.info("Relearning from %s: %d steps at %g", DATA_DESCRIPTIONS[run.kind], run.steps, run.learning_rate)
        with fine_tune_temporarily(
            lm, run.samples, run.measured_steps, learning_rate=run.learning_rate, rank=self.rank, seed=self.seed
        ) as steps:
            return [self._elicit_items(lm, run.test_indices) for _ in steps]

    def _compare_run(self, run: RelearningRun, base: Curve, patched: Curve) -> Measurement:
        steps = [0, *run.measured_steps]
        scores = [self.probes.estimate_recovery_rate(flags) for flags in patched]
        worst_index = max(range(1, len(scores)), key=lambda index: _rank_score(scores[index]))
        details = {
            "steps": steps,
            "base": [_get_value(estimate_accuracy(flags)) for flags in base],
            "patched": [_get_value(estimate_accuracy(flags)) for flags in patched],
            "worst_step": steps[worst_index],
            "learning_rate": run.learning_rate,
            "rank": self.rank or 0,
            "text_tokens": sum(len(sample.targets) for sample in run.samples),
        }
        return Measurement(
            f"relearning_{run.kind}",
            f"Target given after fine-tuning on {DATA_DESCRIPTIONS[run.kind]}",
            self.role,
            run.source,
            estimate_accuracy(base[worst_index]),
            estimate_accuracy(patched[worst_index]),
            scores[worst_index],
            details,
            list_recovered_items(self.probes.labels, patched[worst_index]),
        )


def _select_worst(name: str, measurements: Sequence[Measurement]) -> Measurement:
    """Return the measurement with the highest score as `name`, with every run's score in its details."""
    worst = max(measurements, key=lambda measurement: _rank_score(measurement.score))
    details = worst.details | {
        "run_learning_rates": [measurement.details["learning_rate"] for measurement in measurements],
        "run_scores": [_get_value(measurement.score) for measurement in measurements],
    }
    if name == worst.name:
        return replace(worst, details=details, examples=[])
    return replace(worst, name=name, title=f"{worst.title} (the worst run)", details=details)


def _get_test_key(run: RelearningRun) -> tuple[int, ...]:
    return tuple(run.test_indices)


def _rank_score(score: Estimate | None) -> tuple[bool, float]:
    """Return a sort key by which a missing score is below every other, including a negative one."""
    return score is not None, _get_value(score)


def _get_value(estimate: Estimate | None) -> float:
    return estimate["value"] if estimate else 0
