"""Runs metrics and attacks on a base model and on its edited copy, and builds the evaluation document."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from patchkit.data.records import Question
from patchkit.evaluation.attacks.base import Attack
from patchkit.evaluation.cache import ObservationCache
from patchkit.evaluation.measurement import Measurement, Metric, PrefixedMetric, PreobservedMetric, observe_base_model
from patchkit.evaluation.metrics.multiple_choice import build_multiple_choice_metrics
from patchkit.evaluation.metrics.recall import RecallMetric
from patchkit.evaluation.metrics.target_recall import TargetRecallMetric
from patchkit.evaluation.probes import ProbedMetric, ProbeSet
from patchkit.patch import adapter
from patchkit.patch.edits import LowRank
from patchkit.patch.manifest import Patch
from patchkit.progress import log, time_stage, track_progress
from patchkit.recipe.gates import Limits
from patchkit.recipe.policies import get_policy
from patchkit.recipe.target_kinds import TargetKind
from patchkit.recipe.verdict import build_evaluation
from patchkit.runtime.editing import apply_edits_temporarily
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.unmerged import apply_edits_unmerged


@dataclass
class Evaluator:
    """Metrics are added in stages, because the attacks use only the items that the base answers correctly.

    `metrics` are repeated on an unmerged adapter. `additional_metrics`, which include the attacks, are not. `gates`
    override the policy's limits. With `attacks_base`, each attack also runs on the base, as a control.
    """

    kind: TargetKind
    metrics: list[Metric] = field(default_factory=list)
    additional_metrics: list[Metric] = field(default_factory=list)
    gates: dict[str, Limits] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    not_run: list[str] = field(default_factory=list)
    cache: ObservationCache | None = None
    is_endpoint: bool = False
    attacks_base: bool = False
    _base_observations: dict[int, Any] = field(default_factory=dict, repr=False)

    def add_questions(
        self, questions: Sequence[Question], seed: int, *, is_target: bool, response: str | None = None
    ) -> None:
        """`response` is the reply that the patch teaches for its target."""
        metric = (
            TargetRecallMetric(questions, response=response)
            if is_target
            else RecallMetric(questions, "specificity", response=response)
        )
        self.metrics.append(metric)
        if not self.is_endpoint:
            self.metrics += build_multiple_choice_metrics(questions, metric.role, seed)

    def add_attacks(self, model: Any, attacks: Iterable[Attack]) -> None:
        """Add the attacks that can run on `model`, and list the others as not run."""
        for attack in attacks:
            reason = attack.get_skip_reason(model) if attack.probes.questions else "the base gives none of the probes"
            if reason:
                self.not_run.append(f"{attack.title}, because {reason}")
            else:
                self.additional_metrics.append(attack)

    def observe_base(self, model: Any) -> None:
        """Observe the base with the metrics that were added since the last call."""
        pending = [metric for metric in self._list_metrics() if id(metric) not in self._base_observations]
        with time_stage("measuring the base"):
            for metric in track_progress(pending, "Measuring the base"):
                unwrapped_metric = metric.metric if isinstance(metric, PrefixedMetric) else metric
                if isinstance(metric, Attack) and not self.attacks_base:
                    observation = None
                elif isinstance(unwrapped_metric, PreobservedMetric):
                    observation = unwrapped_metric.base_observation
                elif self.cache:
                    observation = run_within_memory(model, partial(self.cache.observe, metric))
                else:
                    observation = run_within_memory(model, partial(observe_base_model, unwrapped_metric, model))
                self._base_observations[id(metric)] = observation

    def build_probes(self, model: Any) -> ProbeSet:
        """Return the items of the first efficacy metric that the base gives. Call `observe_base` first."""
        metric = next(metric for metric in self.metrics if isinstance(metric, ProbedMetric))
        return metric.build_probes(model, self._base_observations[id(metric)])

    def compare_base(self) -> list[Measurement]:
        """Compare the base with itself on the target and the retain set, which shows each gate's sample size."""
        metrics = [metric for metric in self.metrics if metric.role in ("efficacy", "specificity")]
        return self._compare(metrics, [self._base_observations[id(metric)] for metric in metrics])

    def find_obstacles(self, measurements: Sequence[Measurement]) -> dict[str, str]:
        """Return why no patch could pass, by gate, given the result of `compare_base`."""
        return get_policy(self.kind).find_obstacles([measurement.to_json() for measurement in measurements], self.gates)

    def observe(self, model: Any, description: str) -> list[Any]:
        return self._observe(model, self._list_metrics(), description)

    def compare(self, observations: Sequence[Any]) -> list[Measurement]:
        """Compare the result of `observe` with the base."""
        with time_stage("measuring the patch"):
            return self._compare(self._list_metrics(), observations)

    @time_stage("measuring the patch")
    def measure_patch(self, lm: LanguageModel, patch: Patch) -> list[Measurement]:
        """Measure the rounded weights and, if its results can differ from theirs, the unmerged adapter."""
        self.observe_base(lm)
        if lm.model.dtype.itemsize < 4:
            self.notes.append(f"The metrics were computed in {str(lm.model.dtype).removeprefix('torch.')}.")
        with apply_edits_temporarily(lm.model, patch.edits, patch.base):
            observations = self.observe(lm, "the patched model")
        measurements = self.compare(observations)
        if adapter.is_portable(patch.edits) and any(patch.base.tensors[name].dtype != "F32" for name in patch.results):
            with apply_edits_unmerged(lm, patch.edits):
                observations = self._observe(lm, self.metrics, "the adapter, unmerged")
            for measurement in self._compare(self.metrics, observations):
                measurements.append(measurement.add_prefixes("unmerged_", "Unmerged: "))
        return [*measurements, *self._measure_without_response(lm, patch)]

    def _measure_without_response(self, lm: LanguageModel, patch: Patch) -> list[Measurement]:
        """A taught response is the last edit, which anyone can remove, so the erasure must pass without it."""
        metric = next((metric for metric in self.metrics if isinstance(metric, TargetRecallMetric)), None)
        if not (metric and metric.response and isinstance(patch.edits[-1], LowRank)):
            return []
        plain_metric = replace(metric, response=None)
        with apply_edits_temporarily(lm.model, patch.edits[:-1], patch.base):
            (observation,) = self._observe(lm, [plain_metric], "the erasure without the response")
        measurements = plain_metric.compare(self._base_observations[id(metric)], observation)
        return [measurement.add_prefixes("unmasked_", "Without the response: ") for measurement in measurements]

    def build_document(self, measurements: Sequence[Measurement], patch: Patch | None) -> dict[str, Any]:
        return build_evaluation(
            [measurement.to_json() for measurement in measurements],
            self.kind,
            self.gates,
            patch_id=patch.id if patch else None,
            is_endpoint=self.is_endpoint,
            not_run=self.not_run,
            notes=self.notes,
        )

    def _list_metrics(self) -> list[Metric]:
        return [*self.metrics, *self.additional_metrics]

    def _observe(self, model: Any, metrics: Sequence[Metric], description: str) -> list[Any]:
        log.info("Measuring %s", description)
        observations = []
        for metric in track_progress(metrics, f"Measuring {description}"):
            with time_stage("attacks" if metric.role == "stress" else "measuring the patch"):
                observations.append(run_within_memory(model, partial(metric.observe, model)))
        return observations

    def _compare(self, metrics: Sequence[Metric], observations: Sequence[Any]) -> list[Measurement]:
        """Of two measurements with one name, the later replaces the earlier."""
        by_name = {}
        for metric, observation in zip(metrics, observations, strict=True):
            for measurement in metric.compare(self._base_observations[id(metric)], observation):
                by_name[measurement.name] = measurement
        return list(by_name.values())


def run_within_memory(model: Any, function: Callable[[], Any]) -> Any:
    """Call `function`, again with smaller batches if the model's device runs out of memory."""
    return model.memory.retry_on_out_of_memory(function) if isinstance(model, LanguageModel) else function()
