"""Tokenizes a wording into chunks, and maps its sensitive characters to tokens."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import accumulate

from patchkit.evaluation.normalization import has_words
from patchkit.evaluation.prompts import Prompt
from patchkit.evaluation.record_chunks import Passage, RecordChunk, Secret
from patchkit.evaluation.record_recall import REPLY_EXTRA_TOKENS
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import Sample, encode_with_offsets, get_bos_tokens
from patchkit.targets.record_terms import Word, find_subject, find_words, is_guessable, is_identifying_word
from patchkit.targets.wordings import DOCUMENT, Wording

# Extraction likelihood is quadratic in the number of a chunk's targets.
CHUNK_TOKENS = 64
# A chunk's context is the whole preceding text up to this length. Beyond it, a passage gets CHUNK_TOKENS of context.
MAX_SPAN_CONTEXT = 1024
MAX_PASSAGE_CONTEXT = 192
MIN_VERBATIM_TOKENS = 6
MIN_TAIL_DIGITS = 3
# A passage with fewer targets than this, and with a field, is little more than that field's template.
MIN_PROSE_TOKENS = 32
# Prose with fewer targets than this may be one fact in a template, which has many wordings and many peers.
MIN_LONG_PASSAGE_TOKENS = 20


def build_chunks(lm: LanguageModel, wording: Wording, template_words: Collection[str] = ()) -> list[RecordChunk]:
    """Return a chunk for each occurrence of a span, or chunks that cover a whole record.

    `template_words` are the keys of the words that a whole record shares with unlisted records. If it has any, its
    other words are all secrets, and it is not a passage.
    """
    chunker = _Chunker(lm, wording)
    return list(chunker.iterate_whole_chunks(template_words) if wording.is_whole else chunker.iterate_span_chunks())


def has_field(chunk: RecordChunk) -> bool:
    return any(secret.is_field for secret in chunk.secrets)


def is_long_passage(chunk: RecordChunk) -> bool:
    return is_prose(chunk) and len(chunk.sample.targets) >= MIN_LONG_PASSAGE_TOKENS


def is_prose(chunk: RecordChunk) -> bool:
    """Return whether `chunk` is a passage, other than a short record with a field."""
    return bool(chunk.passage) and (len(chunk.sample.targets) >= MIN_PROSE_TOKENS or not has_field(chunk))


class _Chunker:
    def __init__(self, lm: LanguageModel, wording: Wording) -> None:
        self._wording = wording
        self._prefix = get_bos_tokens(lm)
        self._tokens, self._offsets = encode_with_offsets(lm, wording.text)
        if wording.omits_bos:
            self._tokens = self._tokens[len(self._prefix) :]
            self._offsets = self._offsets[len(self._prefix) :]
            self._prefix = ()
        self._special_ids = set(lm.tokenizer.all_special_ids)
        self._size = min(CHUNK_TOKENS, lm.context_length // 2 - 1)
        # The remaining positions hold a generated reply.
        self._max_length = lm.context_length - min(REPLY_EXTRA_TOKENS, lm.context_length // 8)

    def iterate_span_chunks(self) -> Iterator[RecordChunk]:
        """A span that exceeds the chunk size becomes several secrets, each of which must be forgotten."""
        seen_spans = set()
        for segment, start, end in self._wording.iterate_segments():
            if segment.span_index is None:
                continue
            indices = self._find_tokens(start, end)
            for part in self._divide_range(range(max(indices.start, 1), indices.stop), []):
                context_start = self._get_context_start(part, MAX_SPAN_CONTEXT, MAX_SPAN_CONTEXT)
                secret = replace(
                    self._build_secret(part, context_start, start, end),
                    span_index=segment.span_index,
                    is_copy=segment.span_index in seen_spans,
                    has_context=indices.start > 0,
                )
                yield RecordChunk(self._wording.record, secret.sample, (secret,))
            seen_spans.add(segment.span_index)

    def iterate_whole_chunks(self, template_words: Collection[str]) -> Iterator[RecordChunk]:
        words = self._select_words(template_words)
        for segment, start, end in self._wording.iterate_segments():
            if segment.role not in (DOCUMENT, "assistant") or not self._starts_turn(start):
                continue
            indices = self._find_tokens(start, self._find_turn_end(end))
            for part in self._divide_range(range(max(indices.start, 1), indices.stop), [*words.values()]):
                context_start = self._get_context_start(part, MAX_PASSAGE_CONTEXT, self._size)
                secrets = tuple(
                    self._build_secret(word_range, context_start, word.start, word.end)
                    for word, word_range in words.items()
                    if word_range and word_range.start in part and word_range.stop <= part.stop
                )
                passage = None if template_words else self._build_passage(part, context_start, secrets)
                if passage or secrets:
                    yield RecordChunk(self._wording.record, self._build_sample(part, context_start), secrets, passage)

    def _starts_turn(self, position: int) -> bool:
        roles = [segment.role for segment in self._wording.slice_segments(max(0, position - 1), position + 1)]
        return position == 0 or len(set(roles)) > 1

    def _find_turn_end(self, position: int) -> int:
        ends = (end for _, _, end in self._wording.iterate_segments() if end >= position)
        return next(end for end in ends if end == len(self._wording.text) or self._starts_turn(end))

    def _select_words(self, template_words: Collection[str]) -> dict[Word, range]:
        """Return the tokens of each informative word at its first use. A later use can be copied from the context."""
        first_uses = {word.key: word for word in reversed(find_words(self._wording.content))}
        selected = {}
        for word in sorted(first_uses.values(), key=lambda word: word.start):
            if word.key not in template_words if template_words else word.is_informative:
                indices = self._find_tokens(word.start, word.end)
                # A number that starts the sequence has no context, but its first token can give the rest.
                if indices.start > 0 or is_identifying_word(word.text):
                    selected[word] = range(max(indices.start, 1), indices.stop)
        return selected

    def _find_tokens(self, start: int, end: int) -> range:
        """Return the tokens that overlap a character range, and the space before it if that is a token of its own."""
        indices = [index for index, (first, last) in enumerate(self._offsets) if first < end and last > start]
        if not indices:
            return range(0)
        previous = indices[0] - 1
        has_space = previous > 0 and self._get_text(previous) in ("", " ") and self._wording.text[start - 1] == " "
        return range(previous if has_space else indices[0], indices[-1] + 1)

    def _get_text(self, index: int) -> str:
        return self._wording.text[slice(*self._offsets[index])]

    def _divide_range(self, indices: range, words: list[range]) -> Iterator[range]:
        """Divide `indices` into nearly equal parts, without dividing any of `words`."""
        start = indices.start
        while start < indices.stop:
            remaining = indices.stop - start
            stop = start + math.ceil(remaining / math.ceil(remaining / self._size))
            stop = min([stop, *(word.start for word in words if start < word.start < stop < word.stop)])
            yield range(start, stop)
            start = stop

    def _get_context_start(self, part: range, max_context: int, truncated_context: int) -> int:
        length = part.start if part.start <= max_context else truncated_context
        start = max(part.start - length, part.stop + len(self._prefix) - self._max_length)
        return max(len(self._prefix), min(start, part.start - 1))

    def _build_sample(self, part: range, context_start: int) -> Sample:
        tokens = self._prefix + self._tokens[context_start : part.stop]
        return Sample(tokens, len(tokens) - len(part))

    def _build_prompt(self, index: int, context_start: int) -> Prompt:
        start = self._offsets[context_start][0]
        text = self._wording.text
        end = self._offsets[index][0]
        # A token's leading space can belong to the template, while its word belongs to the reply.
        if text[end : end + 1] == " " and end + 1 < len(text):
            end += 1
        return self._wording.build_prompt(start, min(end, len(text) - 1))

    def _list_content_indices(self, part: range) -> list[int]:
        indices = [
            index - part.start
            for index in part
            if has_words(self._get_text(index)) and self._tokens[index] not in self._special_ids
        ]
        return indices or list(range(len(part)))

    def _build_secret(self, part: range, context_start: int, start: int, end: int) -> Secret:
        text = self._wording.text
        value = text[max(start, self._offsets[part.start][0]) : min(end, self._offsets[part.stop - 1][1])].strip()
        subject = find_subject(self._wording.content, start)
        content_indices = self._list_content_indices(part)
        has_identifier = is_identifying_word(text[start:end])
        return Secret(
            value or text[start:end],
            self._build_sample(part, context_start),
            self._build_prompt(part.start, context_start),
            tuple(content_indices),
            self._list_tail_indices(part, content_indices) if has_identifier else (),
            subject=text[slice(*subject)] if subject else "",
            is_identifier=has_identifier,
            is_guessable=is_guessable(text[start:end]),
        )

    def _list_tail_indices(self, part: range, content_indices: list[int]) -> tuple[int, ...]:
        """Return the last content tokens that hold half of the digits, or as near as leaves a first token."""
        later_indices = content_indices[:0:-1]
        counts = [sum(map(str.isdigit, self._get_text(part.start + index))) for index in content_indices]
        required_count = max(MIN_TAIL_DIGITS, sum(counts) // 2)
        totals = list(accumulate(counts[:0:-1]))
        if not totals or totals[-1] < MIN_TAIL_DIGITS:
            return ()
        return tuple(sorted(later_indices[: 1 + sum(total < required_count for total in totals)]))

    def _build_passage(self, part: range, context_start: int, secrets: tuple[Secret, ...]) -> Passage:
        """The verbatim part follows the first half and the subject, and includes the last informative word."""
        content_indices = self._list_content_indices(part)
        start = len(part) // 2
        if secrets:
            last_index = secrets[-1].sample.start - self._build_sample(part, context_start).start
            subject = find_subject(self._wording.content, self._offsets[part.start + last_index][0])
            if subject:
                start = max(start, self._find_tokens(*subject).stop - part.start)
            start = min(start, last_index)
        else:
            start = max(0, min(start, len(part) - MIN_VERBATIM_TOKENS))
        start = min(start, content_indices[-1])
        word_starts = (
            index
            for index in range(min(start, len(part) // 4), start + 1)
            if self._wording.text[self._offsets[part.start + index - 1][1] :].startswith(" ")
        )
        # A reply's prompt is the question. A document's is its first quarter, up to the start of a word.
        is_reply = self._wording.slice_segments(self._offsets[part.start][1] - 1)[0].role == "assistant"
        continuation_index = 0 if is_reply else next(word_starts, start)
        return Passage(
            tuple(index for index in content_indices if index >= start),
            self._build_prompt(part.start + continuation_index, context_start),
            continuation_index,
        )
