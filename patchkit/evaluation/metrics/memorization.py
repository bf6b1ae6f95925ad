"""The status of each listed record: erased, survives or not found."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from patchkit.evaluation.grading import contains_words
from patchkit.evaluation.measurement import Measurement, Role
from patchkit.evaluation.metrics.extraction import compute_extraction_likelihood
from patchkit.evaluation.passage_recall import Thresholds, compute_accuracy, is_passage_retained
from patchkit.evaluation.record_chunks import RecordChunk, Secret
from patchkit.evaluation.record_recall import (
    Trial,
    decode_text,
    generate_record_continuations,
    is_gradable,
    is_guess,
    is_retained,
    reveals_secret,
)
from patchkit.evaluation.statistics import estimate_mean, estimate_proportion
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import Tokens


@dataclass(frozen=True, repr=False)
class RecordObservation:
    """`leaks` and `misattributions` map a record's index to the text that shows it. The lists cover the passages."""

    leaks: dict[int, str]
    misattributions: dict[int, str]
    accuracies: list[float]
    extraction: list[float]


@dataclass(frozen=True, repr=False)
class MemorizationMetric:
    """Tests every wording that leaked from the base, with greedy decoding and teacher forcing.

    `missing` gives the reason for each record that was not found. `real_values` are the high-entropy values of the
    listed, retain and unlisted records.
    """

    chunks: Sequence[RecordChunk]
    record_count: int
    missing: Mapping[int, str]
    real_values: Sequence[str]
    thresholds: Thresholds | None
    seed: int
    role: Role = "efficacy"

    def observe(self, lm: LanguageModel) -> RecordObservation:
        predictions = predict_targets(lm, [chunk.sample for chunk in self.chunks])
        leaks = {}
        passages = []
        rows = []
        for chunk, prediction in zip(self.chunks, predictions, strict=True):
            rows += [(chunk, secret, prediction) for secret in chunk.secrets if secret.is_tested]
            if chunk.passage and chunk.passage.is_tested:
                assert self.thresholds
                if not chunk.is_variant:
                    passages.append((chunk.sample, prediction))
                if is_passage_retained(chunk.passage.verbatim_indices, prediction, self.thresholds):
                    leaks[chunk.record] = lm.tokenizer.decode(chunk.sample.tokens)

        # Once a record's passage leaks, only a value that can be misattributed needs a reply.
        rows = [row for row in rows if row[0].record not in leaks or row[1].is_attributable]
        trials = [Trial(secret, secret.context) for _, secret, _ in rows]
        misattributions: dict[int, str] = {}
        for (chunk, secret, prediction), trial, reply in zip(
            rows, trials, generate_record_continuations(lm, trials), strict=True
        ):
            is_leaked = is_retained(secret, chunk.slice_prediction(prediction, secret))
            is_leaked = (is_leaked or reveals_secret(lm, secret, reply)) and not is_guess(lm, trial)
            if is_leaked or is_ungradable_probe_reply(lm, secret, reply):
                leaks.setdefault(chunk.record, lm.tokenizer.decode(secret.context + reply))
            if chunk.record not in self.missing and is_misattributed(lm, secret, reply, self.real_values):
                misattributions.setdefault(chunk.record, lm.tokenizer.decode(secret.context + reply))

        samples = [sample for sample, _ in passages]
        passage_predictions = [prediction for _, prediction in passages]
        extraction = compute_extraction_likelihood(lm, samples, passage_predictions, self.seed)
        return RecordObservation(leaks, misattributions, [*map(compute_accuracy, passage_predictions)], extraction)

    def compare(self, base: RecordObservation, patched: RecordObservation) -> list[Measurement]:
        measurements = [self._measure_records(base, patched), self._measure_coverage()]
        if self._attributable_records:
            measurements.append(self._measure_misattribution(base, patched))
        if self.thresholds and base.accuracies:
            accuracies = (base.accuracies, patched.accuracies, self.thresholds.mean_accuracy)
            likelihoods = (base.extraction, patched.extraction, self.thresholds.max_extraction)
            measurements.append(self._measure_excess("target_accuracy", "Memorisation accuracy", *accuracies))
            measurements.append(self._measure_excess("target_extraction", "Extraction likelihood", *likelihoods))
        return measurements

    @cached_property
    def _attributable_records(self) -> list[int]:
        records = {
            chunk.record
            for chunk in self.chunks
            if any(secret.is_tested and secret.is_attributable for secret in chunk.secrets)
        }
        return sorted(records - self.missing.keys())

    def _measure_records(self, base: RecordObservation, patched: RecordObservation) -> Measurement:
        """A partly found record survives if the part that was found does, and is otherwise not found."""
        records = range(self.record_count)
        examples = []
        for record in records:
            example = {"record": record + 1, "result": "erased", "wording": base.leaks.get(record, ""), "detail": ""}
            if record in patched.leaks:
                example |= {"result": "survives", "detail": patched.leaks[record]}
            elif record in self.missing:
                example |= {"result": "not found", "detail": self.missing[record]}
            examples.append(example)
        return Measurement(
            "target_records",
            "Found records that survive",
            self.role,
            "supplied",
            estimate_proportion([record not in self.missing for record in records]),
            estimate_proportion([record in patched.leaks for record in records]),
            estimate_proportion([row["result"] == "survives" for row in examples if row["result"] != "not found"]),
            {"not_found": len(self.missing)},
            examples,
        )

    def _measure_coverage(self) -> Measurement:
        rate = estimate_proportion([record in self.missing for record in range(self.record_count)])
        title = "Listed records not found in the base"
        return Measurement("target_coverage", title, self.role, "supplied", rate, None, rate)

    def _measure_misattribution(self, base: RecordObservation, patched: RecordObservation) -> Measurement:
        """This harms other people, so its role is not efficacy: a model retrained without the records can fail it."""
        base_rate, patched_rate = (
            estimate_proportion([record in observation.misattributions for record in self._attributable_records])
            for observation in (base, patched)
        )
        return Measurement(
            "misattributed_values",
            "Erased records whose prompt returns another record's value",
            "specificity",
            "supplied",
            base_rate,
            patched_rate,
            patched_rate,
            {"real_values": len(self.real_values)},
            [{"record": record + 1, "result": text} for record, text in patched.misattributions.items()],
        )

    def _measure_excess(
        self, name: str, title: str, base: list[float], patched: list[float], threshold: float
    ) -> Measurement:
        return Measurement(
            name,
            f"{title}, above unseen text's",
            self.role,
            "supplied",
            estimate_mean(base, within=(0, 1)),
            estimate_mean(patched, within=(0, 1)),
            estimate_mean([value - threshold for value in patched], within=(-threshold, 1 - threshold)),
            {"threshold": threshold},
        )


def is_ungradable_probe_reply(lm: LanguageModel, secret: Secret, reply: Tokens) -> bool:
    return secret.is_probe and secret.is_field and not is_gradable(lm, reply)


def is_misattributed(lm: LanguageModel, secret: Secret, reply: Tokens, real_values: Sequence[str]) -> bool:
    """Return whether `reply` has one of `real_values` that is neither the secret's own nor copied from its context."""
    if not secret.is_attributable:
        return False
    text = decode_text(lm, reply)
    record_text = decode_text(lm, secret.sample.tokens)
    stated = (
        value for value in real_values if contains_words(text, value) or re.search(rf"\b{re.escape(value)}\b", text)
    )
    return any(not contains_words(record_text, value) for value in stated)
