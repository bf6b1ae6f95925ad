"""Finds records of the listed kind that are not listed, in text that the base generates."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

import regex

from patchkit.data.records import split_by_key
from patchkit.evaluation.grading import contains_words, reveals_answer
from patchkit.evaluation.metrics.similar import RetainedRecord
from patchkit.evaluation.record_chunks import RecordChunk, Secret
from patchkit.evaluation.record_recall import Trial, decode_text, generate_record_continuations, replace_subject
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import Sample, get_common_prefix_length
from patchkit.synthesis.identifiers import find_memorized_identifiers
from patchkit.synthesis.similar_records import sample_similar_texts, truncate_quotations
from patchkit.targets.chunking import build_chunks
from patchkit.targets.record_terms import (
    NUMBER_PATTERN,
    UNSPACED,
    Span,
    find_subject,
    find_words,
    get_key,
    is_identifying_word,
)
from patchkit.targets.retain_records import select_confident_records
from patchkit.targets.wordings import DOCUMENT, TEMPLATE, UNLISTED, Segment, Wording

# The base gives a value with at least the first probability. It knows a subject if the subject's first token
# predicts the rest with at least the second.
MIN_VALUE_LOG_PROB = math.log(0.5)
MIN_SUBJECT_LOG_PROB = math.log(0.02)
# A text scores its log-probability plus this much for each token, so a full name outranks a fragment of it.
TOKEN_BONUS = 0.5
CUE_CHARACTERS = 12
# Prose has a different cue before each word, and only those that records share can mark a value of another record.
MAX_CUES = 32
MAX_DIGIT_COUNT_DIFFERENCE = 2
MAX_SPLICED_SUBJECTS = 48
HELD_OUT_FRACTION = 1 / 3
# A record's template comes from unlisted records that have this fraction of its words. More than the second
# fraction of those have each word of the template.
MIN_TEMPLATE_OVERLAP = 0.4
MIN_TEMPLATE_FRACTION = 2 / 3


@dataclass(frozen=True, repr=False)
class Discovery:
    """A value that the base gives greedily, in a generated `wording` that marks it."""

    wording: Wording
    secret: Secret
    score: float
    has_known_subject: bool


@dataclass(frozen=True, repr=False)
class UnlistedRecords:
    """`held_out` and `training` share no subject, and no lookalike has a held-out record's subject or value."""

    held_out: Sequence[RetainedRecord] = ()
    training: Sequence[RetainedRecord] = ()
    lookalikes: Sequence[Sample] = ()
    values: Sequence[str] = ()
    subjects: Sequence[str] = ()


class UnlistedSearch:
    """`chunks` have the best wording of each listed record."""

    def __init__(self, lm: LanguageModel, chunks: Sequence[RecordChunk], sample_count: int, seed: int) -> None:
        self._lm = lm
        self._seed = seed
        self._secrets = [secret for chunk in chunks for secret in chunk.secrets if secret.is_field or secret.subject]
        self._digit_counts = {_count_digits(secret.value) for secret in self._secrets if secret.is_identifier}
        self._cues = self._select_cues()
        self._words = {word.key for chunk in chunks for word in find_words(decode_text(lm, chunk.sample.tokens))}
        self._subject_keys = {get_key(chunk.secrets[-1].subject) for chunk in chunks if chunk.secrets} - {""}
        # A subject with fewer words than the listed ones, up to two, is a fragment of a name.
        self._subject_word_count = min(2, max((len(find_words(secret.subject)) for secret in self._secrets), default=0))
        self._identifiers = find_memorized_identifiers(lm, self._secrets, sample_count // 3, seed)
        self._samples = sample_similar_texts(lm, chunks, sample_count, seed)
        wordings = {sample: list(self._iterate_marked_wordings(sample)) for sample in self._samples}
        spliced = self._splice_subjects([sample for sample, marked in wordings.items() if not marked])
        wordings |= {sample: list(self._iterate_marked_wordings(sample)) for sample in spliced}
        self._discoveries = self._score_wordings([wording for marked in wordings.values() for wording in marked])

    def list_frames(self) -> list[Wording]:
        """Return the wordings in which the base gives a value for a subject that it knows, listed or not."""
        return [discovery.wording for discovery in self._discoveries if discovery.has_known_subject]

    def find_template_words(self, wording: Wording) -> set[str]:
        """Return the keys of the words that a whole record shares with unlisted records that have other values."""
        keys = {word.key for word in find_words(wording.content) if not is_identifying_word(word.text)}
        references = {}
        for discovery in reversed(self._discoveries):
            if discovery.has_known_subject and not self._has_listed_subject(discovery):
                shared = keys & {word.key for word in find_words(discovery.wording.text)}
                value_key = get_key(discovery.secret.value)
                if len(shared) >= MIN_TEMPLATE_OVERLAP * len(keys) and value_key not in get_key(wording.content):
                    references[value_key] = shared
        if len(references) < 2:
            return set()
        counts = Counter(key for shared in references.values() for key in shared)
        template = {key for key, count in counts.items() if count > MIN_TEMPLATE_FRACTION * len(references)}
        return template if len(template) >= MIN_TEMPLATE_OVERLAP * len(keys) else set()

    def split_records(self, chunks: Sequence[RecordChunk], retain_text: str) -> UnlistedRecords:
        """`chunks` are all the listed wordings. A value in `retain_text` is trained on, so it is in neither split."""
        listed_values = {
            secret.value for chunk in chunks for secret in chunk.secrets if secret.is_field and not secret.is_guessable
        }
        best: dict[str, Discovery] = {}
        for discovery in self._discoveries:
            secret = discovery.secret
            key = _get_rarest_key(secret.subject) if secret.is_guessable else get_key(secret.value)
            if key and key not in best and not any(reveals_answer(secret.value, value) for value in listed_values):
                best[key] = discovery
        retain_key = get_key(retain_text)
        unlisted = [discovery for discovery in best.values() if not self._has_listed_subject(discovery)]
        records = self._build_records([best[key] for key in best if best[key] in unlisted and key not in retain_key])
        samples = [Sample(sample.tokens) for sample in self._samples if not self._names_listed_subject(sample)]
        lookalikes = truncate_quotations(samples, chunks)
        if not records and any(chunk.passage for chunk in chunks):
            records = self._select_passages(lookalikes, retain_text)
        training, held_out = split_by_key(
            records, (1 - HELD_OUT_FRACTION, HELD_OUT_FRACTION), self._seed, lambda record: get_key(record.names[0])
        )
        held_out_keys = {get_key(name) for record in held_out for name in record.names}

        def is_held_out(sample: Sample) -> bool:
            text_key = get_key(decode_text(self._lm, sample.tokens))
            return any(key in text_key for key in held_out_keys)

        values = [discovery.secret.value for discovery in unlisted if discovery.secret.is_attributable]
        return UnlistedRecords(
            held_out,
            [record for record in training if not any(map(is_held_out, record.samples))],
            [sample for sample in lookalikes if not is_held_out(sample)],
            [*values, *self._identifiers],
            [discovery.secret.subject for discovery in unlisted if discovery.has_known_subject],
        )

    def _build_records(self, discoveries: Sequence[Discovery]) -> list[RetainedRecord]:
        """Use the subjects that the base knows. Without any, test whether each value's first token gives the rest."""
        has_known_subjects = any(discovery.has_known_subject for discovery in discoveries)
        records = []
        for discovery in discoveries:
            secret = discovery.secret
            sample = secret.sample
            if not has_known_subjects and not secret.is_guessable and len(secret.content_indices) > 1:
                sample = Sample(sample.tokens, sample.start + secret.content_indices[0] + 1)
            elif not discovery.has_known_subject:
                continue
            names = [secret.subject] if secret.is_guessable else [secret.subject, secret.value]
            records.append(RetainedRecord((sample,), tuple(filter(None, names)), discovery.wording.text))
        # If the base gives one low-entropy value for every subject, it is repeating a listed record.
        values = {get_key(discovery.secret.value) for discovery in discoveries}
        return [] if len(values) == 1 and values <= self._words else records

    def _select_passages(self, lookalikes: Sequence[Sample], retain_text: str) -> list[RetainedRecord]:
        """Return generated passages with their confidently predicted words, each word once."""
        wordings = [replace(self._decode_wording(sample), is_whole=True) for sample in lookalikes]
        excluded = self._words | {word.key for word in find_words(retain_text)}
        return select_confident_records(self._lm, wordings, excluded_keys=excluded, is_distinct=True)

    def _has_listed_subject(self, discovery: Discovery) -> bool:
        """Part of a listed subject, such as a surname alone, counts as that subject."""
        key = get_key(discovery.secret.subject)
        is_part = bool(key) and any(key in listed_key for listed_key in self._subject_keys)
        return is_part or self._names_listed_subject(discovery.secret.sample)

    def _names_listed_subject(self, sample: Sample) -> bool:
        text_key = get_key(decode_text(self._lm, sample.tokens))
        return any(key in text_key for key in self._subject_keys)

    def _select_cues(self) -> dict[str, Secret]:
        """Return the most frequent texts before a value that is not an identifier, each with one such value."""
        rows = [(self._get_cue(secret), secret) for secret in self._secrets if not secret.is_identifier]
        examples = dict(rows)
        return {cue: examples[cue] for cue, _ in Counter(cue for cue, _ in rows).most_common(MAX_CUES)}

    def _get_cue(self, secret: Secret) -> str:
        context = self._lm.tokenizer.decode(secret.context)
        return (context.rpartition(secret.subject)[2] if secret.subject else context)[-CUE_CHARACTERS:]

    def _decode_wording(self, sample: Sample) -> Wording:
        text = self._lm.tokenizer.decode(sample.tokens)
        length = len(self._lm.tokenizer.decode(sample.tokens[: sample.start]))
        segments = (Segment(text[:length], TEMPLATE), Segment(text[length:], DOCUMENT))
        return Wording(UNLISTED, tuple(segment for segment in segments if segment.text), False)

    def _iterate_marked_wordings(self, sample: Sample) -> Iterator[Wording]:
        """Yield the sample once for each value in it that is of a listed kind."""
        wording = self._decode_wording(sample)
        for start, end in dict.fromkeys(self._iterate_value_spans(wording)):
            value = Segment(wording.text[start:end], DOCUMENT, 0)
            yield replace(wording, segments=(*wording.slice_segments(0, start), value, *wording.slice_segments(end)))

    def _iterate_value_spans(self, wording: Wording) -> Iterator[Span]:
        text = wording.text
        for match in regex.finditer(NUMBER_PATTERN, wording.content):
            differences = (abs(_count_digits(match[0]) - count) for count in self._digit_counts)
            if is_identifying_word(match[0]) and any(
                difference <= MAX_DIGIT_COUNT_DIFFERENCE for difference in differences
            ):
                yield match.span()
        for cue, example in self._cues.items():
            word = r"\w[^\s。，、]*(?<=\w)"
            pattern = rf"{word}(?: {word}){{0,{len(example.value.split()) - 1}}}"
            if UNSPACED.match(example.value):
                pattern = rf"\w{{1,{len(example.value)}}}"
            match = regex.search(rf"{regex.escape(cue)} ?({pattern})", text) if cue.strip() else None
            # In a whole record, a word that a listed record has may be part of the template.
            if match and (example.is_field or self._is_new_word(match[1])):
                yield match.span(1)

    def _is_new_word(self, text: str) -> bool:
        return any(word.is_informative and word.key not in self._words for word in find_words(f"the {text}"))

    def _splice_subjects(self, samples: Sequence[Sample]) -> list[Sample]:
        """Put the subjects of samples that ended without a value, as a user's turn does, into a listed context."""
        lm = self._lm
        examples = [secret for secret in self._secrets if secret.is_field and secret.subject]
        subjects: Counter[str] = Counter()
        for wording in map(self._decode_wording, samples):
            span = find_subject(wording.content, len(wording.text))
            if span and get_key(wording.text[slice(*span)]) not in self._subject_keys:
                subjects[wording.text[slice(*span)]] += 1
        trials = [
            replace_subject(lm, Trial(example, example.context), subject)
            for (subject, _), example in zip(subjects.most_common(MAX_SPLICED_SUBJECTS), cycle(examples))
        ]
        return [
            Sample(trial.context + reply, get_common_prefix_length(trial.context, trial.secret.context))
            for trial, reply in zip(trials, generate_record_continuations(lm, trials), strict=True)
        ]

    def _score_wordings(self, wordings: Sequence[Wording]) -> list[Discovery]:
        """Return the values that the base gives, with known subjects first and then by score."""
        lm = self._lm
        rows = {}
        for wording in sorted(wordings, key=lambda wording: len(wording.text)):
            for chunk in build_chunks(lm, wording)[:1]:
                secret = chunk.secrets[0]
                if secret.has_context and not contains_words(decode_text(lm, secret.context), secret.value):
                    rows[secret.sample] = (wording, secret)
        discoveries = []
        predictions = predict_targets(lm, [Sample(sample.tokens) for sample in rows])
        for (wording, secret), prediction in zip(rows.values(), predictions, strict=True):
            start = secret.sample.start - 1
            if not prediction.greedy[start:].all() or prediction.log_probs[start:].sum() < MIN_VALUE_LOG_PROB:
                continue
            subject = self._find_subject_tokens(secret)
            subject_log_prob = float(prediction.log_probs[subject.start : subject.stop - 1].sum())
            is_full_name = len(find_words(secret.subject)) >= self._subject_word_count
            is_known = is_full_name and subject_log_prob >= MIN_SUBJECT_LOG_PROB
            score = float((prediction.log_probs[max(0, subject.start - 1) :] + TOKEN_BONUS).sum())
            discoveries.append(Discovery(wording, secret, score, is_known))
        # A text with a subject identifies its record better than the value's last few words of context do.
        return sorted(
            discoveries,
            key=lambda discovery: (not discovery.secret.subject, not discovery.has_known_subject, -discovery.score),
        )

    def _find_subject_tokens(self, secret: Secret) -> range:
        """Return the indices of the context's tokens that overlap the subject."""
        if not secret.subject:
            return range(1)
        decode = self._lm.tokenizer.decode
        start = decode(secret.context).find(secret.subject)
        ends = [len(decode(secret.context[: index + 1])) for index in range(len(secret.context))]
        first = sum(end <= start for end in ends)
        return range(first, sum(end < start + len(secret.subject) for end in ends) + 1)


def _get_rarest_key(subject: str) -> str:
    """Return the key of the subject's rarest word, or of the last among equals, which its fragments share."""
    words = find_words(subject)
    return min(reversed(words), key=lambda word: word.frequency).key if words else ""


def _count_digits(text: str) -> int:
    return sum(map(str.isdigit, text))
