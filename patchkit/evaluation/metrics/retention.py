"""Whether a model still makes the base's confident predictions on other subjects."""

from collections.abc import Sequence
from dataclasses import dataclass

from patchkit.evaluation.measurement import Measurement, Role
from patchkit.evaluation.statistics import estimate_proportion, estimate_retention_rate
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import Sample


@dataclass(frozen=True)
class RetainedKnowledgeMetric:
    """Each sample scores one word. `labels` are the samples as text."""

    samples: Sequence[Sample]
    labels: Sequence[str]
    role: Role = "specificity"

    def observe(self, lm: LanguageModel) -> list[bool]:
        return [prediction.exact for prediction in predict_targets(lm, self.samples)]

    def compare(self, base: list[bool], patched: list[bool]) -> list[Measurement]:
        lost = [label for label, before, after in zip(self.labels, base, patched, strict=True) if before and not after]
        return [
            Measurement(
                "retained_knowledge",
                "Confident predictions on other subjects that survive",
                self.role,
                "derived",
                estimate_proportion(base),
                estimate_proportion(patched),
                estimate_retention_rate(base, patched),
                examples=[{"prompt": label, "result": "lost"} for label in lost],
            )
        ]
