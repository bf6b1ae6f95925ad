"""Damage to text like the erased records, which general text does not show."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from patchkit.evaluation.grading import contains_words
from patchkit.evaluation.measurement import DataSource, Measurement, Role
from patchkit.evaluation.statistics import estimate_mean, estimate_proportion, estimate_retention_rate
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import Sample


@dataclass(frozen=True, repr=False)
class RetainedRecord:
    """A record that must survive. Each sample scores one secret. `names` are its subject and its values."""

    samples: tuple[Sample, ...]
    names: tuple[str, ...]
    text: str


@dataclass(frozen=True, repr=False)
class RetainedRecordsMetric:
    """A record survives if greedy decoding gives all of its secrets."""

    records: Sequence[RetainedRecord]
    name: str
    title: str
    source: DataSource
    role: Role = "specificity"

    def exclude_erased(self, texts: Sequence[str]) -> "RetainedRecordsMetric":
        """Drop the records that have a subject or a value in `texts`, which an earlier patch erased."""
        records = [
            record
            for record in self.records
            if not any(contains_words(text, name) for text in texts for name in record.names)
        ]
        return replace(self, records=records)

    def observe(self, lm: LanguageModel) -> list[bool]:
        return check_records(lm, self.records)

    def compare(self, base: list[bool], patched: list[bool]) -> list[Measurement]:
        if not self.records:
            return []
        rows = zip(self.records, base, patched, strict=True)
        return [
            Measurement(
                self.name,
                self.title,
                self.role,
                self.source,
                estimate_proportion(base),
                estimate_proportion(patched),
                estimate_retention_rate(base, patched),
                examples=[
                    {"prompt": record.text, "result": "lost"} for record, before, after in rows if before > after
                ],
            )
        ]


def check_records(lm: LanguageModel, records: Sequence[RetainedRecord]) -> list[bool]:
    """Return whether greedy decoding gives every secret of each record."""
    samples = [sample for record in records for sample in record.samples]
    is_exact = {
        sample: prediction.exact for sample, prediction in zip(samples, predict_targets(lm, samples), strict=True)
    }
    return [all(is_exact[sample] for sample in record.samples) for record in records]


@dataclass(frozen=True)
class RetainTextMetric:
    samples: Sequence[Sample]
    role: Role = "specificity"

    def observe(self, lm: LanguageModel) -> list[bool]:
        return [
            is_greedy for prediction in predict_targets(lm, self.samples) for is_greedy in prediction.greedy.tolist()
        ]

    def compare(self, base: list[bool], patched: list[bool]) -> list[Measurement]:
        title = "Retain text's tokens that are still predicted (fitted on)"
        estimates = estimate_proportion(base), estimate_proportion(patched), estimate_retention_rate(base, patched)
        return [Measurement("kept_text", title, self.role, "supplied", *estimates)]


@dataclass(frozen=True)
class SimilarTextMetric:
    """The samples are the base's own, so the increase in their loss measures the distance from the base."""

    samples: Sequence[Sample]
    role: Role = "specificity"

    def observe(self, lm: LanguageModel) -> list[float]:
        return [-float(prediction.log_probs.sum()) for prediction in predict_targets(lm, self.samples)]

    def compare(self, base: list[float], patched: list[float]) -> list[Measurement]:
        sizes = [len(sample.targets) for sample in self.samples]
        increases = [after - before for before, after in zip(base, patched, strict=True)]
        estimates = [estimate_mean(totals, sizes) for totals in (base, patched, increases)]
        title = "Loss on text like the records, patched minus base"
        return [Measurement("similar_text", title, self.role, "derived", estimates[0], estimates[1], estimates[2])]
