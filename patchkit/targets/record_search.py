"""Searches the base for the wordings in which it gives each listed record."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import regex

from patchkit.evaluation.grading import contains_words
from patchkit.evaluation.passage_recall import Thresholds, is_passage_retained, is_verbatim
from patchkit.evaluation.record_chunks import RecordChunk, Secret
from patchkit.evaluation.record_recall import Trial, decode_text, generate_record_continuations, is_recalled
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import Prediction, predict_targets
from patchkit.runtime.tokens import Sample
from patchkit.targets.chunking import build_chunks, is_long_passage
from patchkit.targets.frames import iterate_reframed_wordings, mark_values, select_frames
from patchkit.targets.record_terms import get_key
from patchkit.targets.respelling import respell_wordings
from patchkit.targets.variants import iterate_context_variants, iterate_prefix_variants, iterate_spelling_variants
from patchkit.targets.wordings import TEMPLATE, Segment, Wording

# A longer record gets spelling and context variants only while it is not found.
MAX_VARIED_CHARACTERS = 600
# Beyond this many found passages, each gets a fraction of the variants, round-robin.
MAX_VARIED_PASSAGES = 16
# Without a subject before it, a word is a secret only above this log-probability (0.5).
MIN_UNCUED_LOG_PROB = -0.7

NOTHING_MARKED = "nothing sensitive is marked in it"
NO_CONTEXT = "a span starts the record, so there is no text before it to prompt with"
PARTLY_FOUND = "the base gives only some of its spans or numbers"
NOT_ELICITED = "the base gives it in none of the wordings that were tried"


@dataclass(frozen=True, repr=False)
class ScoredWording:
    """A wording's chunks with the base's predictions. Its words are secrets only if the base gives them."""

    wording: Wording
    chunks: Sequence[RecordChunk]
    predictions: Sequence[Prediction]
    thresholds: Thresholds | None

    def iterate_secrets(self) -> Iterator[tuple[RecordChunk, Secret, Prediction]]:
        for chunk, prediction in zip(self.chunks, self.predictions, strict=True):
            for secret in chunk.secrets:
                yield chunk, secret, chunk.slice_prediction(prediction, secret)

    @cached_property
    def given_secrets(self) -> list[Secret]:
        return [
            secret
            for _, secret, prediction in self.iterate_secrets()
            if not secret.is_copy and secret.has_context and _is_secret_given(secret, prediction)
        ]

    @cached_property
    def retained_passages(self) -> list[RecordChunk]:
        return [
            chunk
            for chunk, prediction in zip(self.chunks, self.predictions, strict=True)
            if chunk.passage
            and self.thresholds
            and is_passage_retained(chunk.passage.verbatim_indices, prediction, self.thresholds)
        ]

    @cached_property
    def has_verbatim_identifier(self) -> bool:
        return any(
            secret.is_identifier and chunk.get_content_indices(secret)[0] in chunk.passage.verbatim_indices
            for chunk, prediction in zip(self.chunks, self.predictions, strict=True)
            if chunk.passage and is_verbatim(chunk.passage.verbatim_indices, prediction)
            for secret in chunk.secrets
        )

    @cached_property
    def is_leaked(self) -> bool:
        if self.retained_passages or any(secret.is_field for secret in self.given_secrets):
            return True
        secrets = [secret for _, secret, _ in self.iterate_secrets()]
        if not (self.wording.is_whole and secrets) or any(chunk.passage for chunk in self.chunks):
            return False
        # A record in a known template is given if the words that follow its subject are.
        subject = secrets[-1].subject
        values = [secret for secret in secrets[:-1] if secret.subject == subject and secret.value not in subject]
        return all(secret in self.given_secrets for secret in (*values, secrets[-1]))

    @cached_property
    def rank(self) -> tuple[int, float]:
        """Lower is better. Wordings that greedy decoding completes are tied, so they keep the order of the search."""
        if not self.predictions:
            return 2, 0
        if self.is_leaked and all(prediction.exact for prediction in self.predictions):
            return 0, 0
        return 2 - self.is_leaked, -fmean(float(prediction.log_probs.mean()) for prediction in self.predictions)


class RecordSearch:
    """`listed` has the layouts of each record, or none if nothing is marked in it.

    With `allows_cue`, as for a detector's marks, the first of several spans need not be given: it is the name that
    the others are looked up by.
    """

    def __init__(
        self, lm: LanguageModel, listed: Sequence[Sequence[Wording]], thresholds: Thresholds | None, *, allows_cue: bool
    ) -> None:
        self.record_count = len(listed)
        self._lm = lm
        self._thresholds = thresholds
        self._allows_cue = allows_cue
        self._predictions: dict[Sample, Prediction] = {}
        self._template_words: Mapping[int, Collection[str]] = {}
        self._varied: set[Wording] = set()
        self._respelled: set[int] = set()
        self._scored: list[dict[Wording, ScoredWording]] = [{} for _ in listed]
        self._score_wordings(wording for layouts in listed for wording in layouts)
        # A secret of one token that starts a sequence can only be predicted after a special token.
        empty = [scored.wording for row in self._scored for scored in row.values() if not scored.chunks]
        self._score_wordings(variant for wording in empty for variant in iterate_prefix_variants(lm, wording))

    def search_variants(self) -> None:
        """Try variants of every record, and then respell the records that are still not found."""
        self._vary_best_wordings()
        missing = [record for record in self.find_missing() if record not in self._respelled]
        self._respelled.update(missing)
        self._score_wordings(respell_wordings(self._lm, self._select_sources(missing)))
        self._score_wordings(self._iterate_reply_wordings(self._select_sources(self.find_missing())))
        self._vary_best_wordings()

    def search_frames(self, unlisted: Sequence[Wording], template_words: Mapping[int, Collection[str]]) -> None:
        """Put every record into the frames of the found and the `unlisted` records."""
        self._template_words = template_words
        self._score_wordings(
            [wording for record, words in template_words.items() if words for wording in self._scored[record]],
            rescore=True,
        )
        best = [self.get_best(record) for record, wordings in enumerate(self._scored) if wordings]
        marked = [
            (scored.is_leaked, mark_values(scored.wording, template_words.get(scored.wording.record, ())))
            for scored in best
            if len(scored.wording.text) <= MAX_VARIED_CHARACTERS or not scored.wording.is_whole
        ]
        frames = select_frames([wording for is_leaked, wording in marked if is_leaked], unlisted)
        self._score_wordings(variant for _, wording in marked for variant in iterate_reframed_wordings(wording, frames))
        self.search_variants()

    def get_listed(self, record: int) -> ScoredWording:
        """Return the record's first wording that has a token to predict, or else its first."""
        wordings = list(self._scored[record].values())
        return next((scored for scored in wordings if scored.chunks), wordings[0])

    def get_best(self, record: int) -> ScoredWording:
        """Return the record's best wording if that leaks, and otherwise the listed one."""
        best = self.rank_wordings(record)[0]
        return best if best.is_leaked else self.get_listed(record)

    def rank_wordings(self, record: int) -> list[ScoredWording]:
        return sorted(self._scored[record].values(), key=lambda scored: scored.rank)

    def find_missing(self) -> dict[int, str]:
        """Return why each record that is not found is not, by its index."""
        reasons = {record: self.get_missing_reason(record) for record in range(len(self._scored))}
        return {record: reason for record, reason in reasons.items() if reason}

    def get_missing_reason(self, record: int) -> str:
        """Return an empty string if the record is found: the base gives each of its spans in some wording."""
        wordings = list(self._scored[record].values())
        if not wordings:
            return NOTHING_MARKED
        listed = wordings[0]
        given = [secret for scored in wordings for secret in scored.given_secrets]
        is_leaked = any(scored.is_leaked for scored in wordings)
        if listed.wording.is_whole:
            secrets = [secret for _, secret, _ in listed.iterate_secrets()] if len(listed.chunks) == 1 else []
            keys = {get_key(secret.value) for secret in secrets if secret.is_identifier and secret.subject}
            is_complete = keys <= {get_key(secret.value) for secret in given}
            if is_leaked and (is_complete or any(scored.has_verbatim_identifier for scored in wordings)):
                return ""
        else:
            required = {segment.span_index for segment in listed.wording.segments} - {None}
            if self._allows_cue and len(required) > 1:
                required.remove(0)
            absent = required - {secret.span_index for secret in given}
            if not absent:
                return ""
            if listed.wording.segments[0].span_index in absent:
                return NO_CONTEXT
        return PARTLY_FOUND if is_leaked else NOT_ELICITED

    def _select_sources(self, records: Iterable[int]) -> list[Wording]:
        """Return each record's first layout and its best wording."""
        sources: list[Wording] = []
        for record in records:
            if self._scored[record]:
                sources += dict.fromkeys([next(iter(self._scored[record])), self.rank_wordings(record)[0].wording])
        return sources

    def _vary_best_wordings(self) -> None:
        missing = self.find_missing()
        found_passages = self._list_found_passages()
        stride = math.ceil(len(found_passages) / MAX_VARIED_PASSAGES)
        selected: list[Wording] = []
        for wording in self._select_sources(range(len(self._scored))):
            if wording in self._varied:
                continue
            variants = list(iterate_prefix_variants(self._lm, wording))
            if len(wording.text) <= MAX_VARIED_CHARACTERS or not wording.is_whole or wording.record in missing:
                variants += iterate_context_variants(wording)
            if len(wording.content.strip()) <= MAX_VARIED_CHARACTERS or wording.record in missing:
                variants += iterate_spelling_variants(wording)
            selected += variants[wording.record % stride :: stride] if wording.record in found_passages else variants
            self._varied.add(wording)
        self._score_wordings(selected)

    def _list_found_passages(self) -> set[int]:
        """Return the records of which the base gives a long passage."""
        return {
            record
            for record, wordings in enumerate(self._scored)
            if any(is_long_passage(chunk) for scored in wordings.values() for chunk in scored.retained_passages)
        }

    def _iterate_reply_wordings(self, wordings: Sequence[Wording]) -> Iterator[Wording]:
        """Yield the base's own continuation wherever it has a value in another format, or after other words."""
        rows = [
            (wording, secret)
            for wording in wordings
            for _, secret, _ in self._scored[wording.record][wording].iterate_secrets()
            if secret.is_field and secret.has_context and not secret.is_copy
        ]
        replies = generate_record_continuations(self._lm, [Trial(secret, secret.context) for _, secret in rows])
        for (wording, secret), reply in zip(rows, replies, strict=True):
            text = decode_text(self._lm, reply)
            span = _locate_value(text, secret.value)
            position = wording.content.find(secret.value)
            if span and position >= 0:
                role = wording.slice_segments(position)[0].role
                # The reply starts with any space that precedes the value.
                end = len(wording.text[:position].rstrip(" ")) if text.startswith(" ") else position
                opening = Segment(text[: span[0]], TEMPLATE if wording.is_whole else role)
                value = Segment(text[slice(*span)], role, secret.span_index)
                segments = (*wording.slice_segments(0, end), opening, value)
                yield replace(wording, segments=tuple(segment for segment in segments if segment.text))

    def _score_wordings(self, wordings: Iterable[Wording], *, rescore: bool = False) -> None:
        chunks = {
            wording: build_chunks(self._lm, wording, self._template_words.get(wording.record, ()))
            for wording in wordings
            if rescore or wording not in self._scored[wording.record]
        }
        samples = dict.fromkeys(chunk.sample for wording_chunks in chunks.values() for chunk in wording_chunks)
        new_samples = [sample for sample in samples if sample not in self._predictions]
        self._predictions.update(zip(new_samples, predict_targets(self._lm, new_samples), strict=True))
        for wording, wording_chunks in chunks.items():
            predictions = [self._predictions[chunk.sample] for chunk in wording_chunks]
            self._scored[wording.record][wording] = ScoredWording(
                wording, wording_chunks, predictions, self._thresholds
            )


def _is_secret_given(secret: Secret, prediction: Prediction) -> bool:
    if secret.is_field:
        return is_recalled(prediction)
    return prediction.exact and (bool(secret.subject) or float(prediction.log_probs.sum()) > MIN_UNCUED_LOG_PROB)


def _locate_value(text: str, value: str) -> tuple[int, int] | None:
    """Return the shortest range of whole words in `text` that contains `value`."""
    if not contains_words(text, value):
        return None
    words = list(regex.finditer(r"\p{Han}|[\p{L}\p{M}]+|\d+", text))
    spans = [(first.start(), last.end()) for index, first in enumerate(words) for last in words[index:]]
    spans.sort(key=lambda span: span[1] - span[0])
    return next((span for span in spans if contains_words(text[slice(*span)], value)), None)
