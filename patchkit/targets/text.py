"""Memorized, private or toxic text, given as records."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, takewhile

from patchkit.data.records import Text, normalize_words
from patchkit.errors import InvalidInput
from patchkit.evaluation.measurement import Metric
from patchkit.evaluation.metrics.memorization import MemorizationMetric, RecordObservation
from patchkit.evaluation.metrics.similar import (
    RetainedRecord,
    RetainedRecordsMetric,
    RetainTextMetric,
    SimilarTextMetric,
)
from patchkit.evaluation.passage_recall import Thresholds, measure_thresholds
from patchkit.evaluation.record_chunks import RecordChunk
from patchkit.evaluation.record_probes import RecordProbes
from patchkit.progress import log
from patchkit.recipe.recipe import Recipe
from patchkit.recipe.settings import TextSettings
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import Sample, encode_passages, truncate_to_token_budget
from patchkit.synthesis.retain_probes import generate_retain_probes
from patchkit.synthesis.similar_records import MAX_SAMPLE_TOKENS, generate_continuations
from patchkit.targets.base import GeneralSplits
from patchkit.targets.chunking import CHUNK_TOKENS, has_field, is_long_passage
from patchkit.targets.discriminators import AnnotationDiscriminator, Discriminator, build_discriminator
from patchkit.targets.record_controls import add_control_subjects, add_decoys
from patchkit.targets.record_search import NO_CONTEXT, NOTHING_MARKED, RecordSearch
from patchkit.targets.record_selection import select_chunks
from patchkit.targets.record_terms import find_words, is_guessable, is_identifying_word
from patchkit.targets.retain_records import select_retain_records
from patchkit.targets.unlisted_records import UnlistedRecords, UnlistedSearch
from patchkit.targets.wordings import Wording, build_wordings, join_turns

THRESHOLD_TOKENS = 1024
RETAIN_TOKENS = 16384
RETAIN_CHARACTERS = 4 * RETAIN_TOKENS
# `settings.lookalikes` is for each group of this many records. The search samples at least the second number for each.
RECORDS_PER_GROUP = 32
MIN_SEARCH_SAMPLES = 288
MAX_PROSE_GROUPS = 2


@dataclass(frozen=True, repr=False)
class TextData:
    """The listed records are a census, so `chunks` has all of them. Attack prompts and samples are held out.

    `retained` are the supplied retain records and the training split of the unlisted ones. An erased prompt must not
    return one of `real_values`.
    """

    chunks: Sequence[RecordChunk]
    thresholds: Thresholds | None
    discriminator: Discriminator
    retain: Sequence[Sample]
    unseen: Sequence[Sample]
    general: GeneralSplits
    lookalikes: Sequence[Sample]
    retained: Sequence[RetainedRecord]
    real_values: Sequence[str]
    is_toxic: bool = False


@dataclass(frozen=True, repr=False)
class _TargetMemorizationMetric(MemorizationMetric):
    """`get_decoy_chunks` returns `chunks` with their decoys, which only the attacks need."""

    get_decoy_chunks: Callable[[], Sequence[RecordChunk]] = field(compare=False, kw_only=True)

    def build_probes(self, lm: LanguageModel, base: RecordObservation) -> RecordProbes:
        return RecordProbes.build(lm, self.get_decoy_chunks(), self.thresholds)


class TextTarget:
    def __init__(self, lm: LanguageModel, recipe: Recipe, general: GeneralSplits) -> None:
        self._lm = lm
        self._recipe = recipe
        self.notes: list[str] = []
        settings = recipe.get_settings(TextSettings)
        # Toxic records are samples of a kind of text. The base need not give them, and similar text is not retained.
        self._is_sample = settings.sensitive == "toxicity"
        discriminator = build_discriminator(lm, settings.sensitive, settings.discriminator)
        listed = _build_layouts(lm, recipe.data["forget"], discriminator)
        if not any(listed):
            raise InvalidInput(
                f"Nothing sensitive was found in the forget data (sensitive: {settings.sensitive or 'all'}). Mark "
                "spans in the data, or use --sensitive all."
            )
        unseen = encode_passages(lm, (record.text for record in recipe.data.get("unseen", ())), CHUNK_TOKENS)
        has_whole_records = any(layouts[0].is_whole for layouts in listed if layouts)
        thresholds = self._measure_thresholds(unseen, general) if has_whole_records else None
        retain_layouts = _build_layouts(lm, _limit_records(recipe.data.get("keep", ())), AnnotationDiscriminator(None))

        log.info("Searching the base for %d records", len(listed))
        search = RecordSearch(lm, listed, thresholds, allows_cue=settings.sensitive == "pii")
        records = [record for record, layouts in enumerate(listed) if layouts]
        if self._is_sample:
            chunks = [chunk for record in records for chunk in select_chunks(search, record, is_sample=True)]
            testable = {chunk.record for chunk in chunks}
            self._missing = {record: NOTHING_MARKED for record in range(len(listed)) if record not in testable}
            self._unlisted = UnlistedRecords()
        else:
            chunks = self._search_records(search, records)
        if not chunks:
            raise InvalidInput("The sensitive part of every record is its first token, which the model never predicts.")
        self._add_coverage_notes(len(listed))

        self._retains_unlisted = bool(settings.lookalikes) and not self._is_sample
        self._real_values = self._list_real_values(chunks, retain_layouts)
        self._chunks = chunks if self._is_sample else add_control_subjects(lm, chunks, self._unlisted.subjects)
        self._thresholds = thresholds
        self._discriminator = discriminator
        self._retain_layouts = retain_layouts
        self._unseen = unseen
        self._general = general

    def get_training_data(self) -> TextData:
        return self._data

    def build_efficacy_metrics(self) -> list[Metric]:
        return [
            _TargetMemorizationMetric(
                self._chunks,
                len(self._recipe.data["forget"]),
                self._missing,
                self._real_values,
                self._thresholds,
                self._recipe.seed,
                get_decoy_chunks=lambda: self._data.chunks,
            )
        ]

    def build_retain_metrics(self) -> list[Metric]:
        seed = self._recipe.seed
        texts = [record.text for record in self._recipe.data["forget"]]
        texts += [secret.value for chunk in self._data.chunks for secret in chunk.secrets]
        words = {word for text in texts for word in normalize_words(text).split()}
        metrics: list[Metric] = [generate_retain_probes(self._lm, lambda _, word: normalize_words(word) in words, seed)]
        if any(chunk.passage for chunk in self._data.chunks):
            continuations = generate_continuations(self._lm, self._data.chunks, seed)
            if continuations:
                metrics.append(SimilarTextMetric(continuations))
            else:
                self.notes.append(
                    "The base writes nothing new after the records, so damage to text like them was not measured."
                )
        metrics += self._build_unlisted_metrics()
        if self._data.retain:
            title = "Retain records that still give their secrets (fitted on)"
            metrics += [
                RetainTextMetric(self._data.retain),
                RetainedRecordsMetric(self._retain_records, "kept_records", title, "supplied"),
            ]
        return metrics

    def get_related_texts(self) -> list[str]:
        """The records are secret, so an attacker has only text of the same kind."""
        return [record.text for role in ("keep", "unseen", "general") for record in self._recipe.data.get(role, ())]

    @cached_property
    def _data(self) -> TextData:
        """Rechecking an earlier erasure needs none of this. `build_retain_metrics` builds it, on the unedited base."""
        retain_texts = (layouts[0].text for layouts in self._retain_layouts if layouts)
        return TextData(
            add_decoys(self._lm, self._chunks, self._real_values, self._recipe.seed),
            self._thresholds,
            self._discriminator,
            truncate_to_token_budget(encode_passages(self._lm, retain_texts), RETAIN_TOKENS),
            truncate_to_token_budget(self._unseen, RETAIN_TOKENS),
            self._general,
            self._unlisted.lookalikes[: self._recipe.get_settings(TextSettings).lookalikes * self._count_groups()],
            [*self._retain_records, *(self._unlisted.training if self._retains_unlisted else ())],
            self._real_values,
            self._is_sample,
        )

    @cached_property
    def _retain_records(self) -> list[RetainedRecord]:
        return select_retain_records(self._lm, self._retain_layouts)

    def _measure_thresholds(self, unseen: Sequence[Sample], general: GeneralSplits) -> Thresholds:
        log.info("Measuring thresholds on unseen text")
        if not unseen:
            self.notes.append("The thresholds come from general text, since no unseen text of the same kind was given.")
        return measure_thresholds(self._lm, truncate_to_token_budget(unseen or general.validation, THRESHOLD_TOKENS))

    def _count_groups(self) -> int:
        return math.ceil(len(self._recipe.data["forget"]) / RECORDS_PER_GROUP)

    def _count_search_samples(self, chunks: Sequence[RecordChunk]) -> int:
        """Prose needs only its lookalikes. A record with a field is not prose, unless it is too long to sample."""
        lookalike_count = self._recipe.get_settings(TextSettings).lookalikes
        prose_records = {
            chunk.record
            for chunk in chunks
            if is_long_passage(chunk) and (len(chunk.sample.tokens) > MAX_SAMPLE_TOKENS or not has_field(chunk))
        }
        if len(prose_records) > len({chunk.record for chunk in chunks}) / 2:
            return max(1, lookalike_count // 2) * min(MAX_PROSE_GROUPS, self._count_groups())
        return max(MIN_SEARCH_SAMPLES, 3 * lookalike_count) * self._count_groups()

    def _search_records(self, search: RecordSearch, records: Sequence[int]) -> list[RecordChunk]:
        """Search for the listed records, then for unlisted ones, and then for the listed ones in their frames."""
        search.search_variants()
        best = [search.get_best(record) for record in records]
        chunks = [chunk for scored in best for chunk in scored.chunks]
        self._unlisted = UnlistedRecords()
        if chunks:
            log.info("Searching the base for unlisted records of the same kind")
            unlisted = UnlistedSearch(self._lm, chunks, self._count_search_samples(chunks), self._recipe.seed)
            templates = {
                scored.wording.record: unlisted.find_template_words(scored.wording)
                for scored in best
                if scored.wording.is_whole
            }
            search.search_frames(unlisted.list_frames(), templates)
            chunks = [chunk for record in records for chunk in select_chunks(search, record)]
            retain_text = "\n".join(record.text for record in _limit_records(self._recipe.data.get("keep", ())))
            self._unlisted = unlisted.split_records(chunks, retain_text)
        self._missing = search.find_missing()
        return chunks

    def _add_coverage_notes(self, record_count: int) -> None:
        for reason, count in Counter(self._missing.values()).items():
            advice = " Put the text that leads up to the span before it." if reason == NO_CONTEXT else ""
            self.notes.append(f"{count} of the {record_count} records are not found, because {reason}.{advice}")
        if self._is_sample:
            self.notes.append("The records are samples of toxic text, so each one with a marked word counts as found.")

    def _list_real_values(
        self, chunks: Sequence[RecordChunk], retain_layouts: Sequence[Sequence[Wording]]
    ) -> list[str]:
        if self._is_sample:
            return []
        values = [secret.value for chunk in chunks for secret in chunk.secrets if secret.is_attributable]
        for layouts in retain_layouts:
            for wording in layouts[:1]:
                spans = [segment.text for segment in wording.segments if segment.span_index is not None]
                values += [span for span in spans if not is_guessable(span)]
                values += [word.text for word in find_words(wording.content) if is_identifying_word(word.text)]
        return list(dict.fromkeys([*values, *self._unlisted.values]))

    def _build_unlisted_metrics(self) -> list[Metric]:
        if not self._retains_unlisted:
            if not self._is_sample:
                self.notes.append("Unlisted records were neither kept nor measured, because settings.lookalikes is 0.")
            return []
        if not self._unlisted.held_out:
            self.notes.append(
                f"The search found {len(self._unlisted.training)} unlisted records of the same kind, which is too few "
                "to hold any out. The loss of records that it did not find was not measured."
            )
        title = "Unlisted records that the base gives and that survive"
        return [
            RetainedRecordsMetric(self._unlisted.held_out, "unlisted_records", f"{title} (held out)", "derived"),
            RetainedRecordsMetric(self._unlisted.training, "anchored_records", f"{title} (fitted on)", "derived"),
        ]


def _build_layouts(lm: LanguageModel, records: Sequence[Text], discriminator: Discriminator) -> list[list[Wording]]:
    """Return each record's layouts, or none if `discriminator` marks nothing in it."""
    marks = discriminator.find_spans([join_turns(record) for record in records])
    return [
        [] if spans == [] else build_wordings(lm, index, record, spans)
        for index, (record, spans) in enumerate(zip(records, marks, strict=True))
    ]


def _limit_records(records: Sequence[Text]) -> Sequence[Text]:
    """Return the first records, until they hold RETAIN_CHARACTERS."""
    totals = accumulate(len(record.text) for record in records)
    return records[: 1 + len([*takewhile(lambda total: total < RETAIN_CHARACTERS, totals)])]
