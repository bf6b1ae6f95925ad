"""Locates spans, numbers, informative words and subjects in the text of a record."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import regex

from patchkit.evaluation.normalization import UNSPACED_SCRIPTS, is_year, normalize_characters
from patchkit.evaluation.terms import FUNCTION_WORD_FREQUENCY, MAX_SEGMENT_LENGTH, analyze_answer
from patchkit.evaluation.word_frequency import get_word_frequencies

Span = tuple[int, int]

# A word is informative below the first frequency. Below the second, it can be a name whatever its case.
INFORMATIVE_FREQUENCY = 1e-4
NAME_FREQUENCY = 1e-5
MIN_IDENTIFIER_DIGITS = 4
# More words than this are too many to guess, however common each is.
MAX_GUESSABLE_WORDS = 3
LANGUAGE_SAMPLE_CHARACTERS = 400

NUMBER_PATTERN = r"(?:\+\d{1,3}[ -]?)?(?:\(\d{2,4}\) ?)?\d+(?:[-‐‑–./,]\d+| \d{2,})*"
UNSPACED = regex.compile(f"[{UNSPACED_SCRIPTS}]")
_SPACED_LETTER = rf"[[\p{{L}}\p{{M}}]--[{UNSPACED_SCRIPTS}]]"
_WORD = regex.compile(
    rf"{NUMBER_PATTERN}|(?:[OD]['’](?=\p{{Lu}}))?{_SPACED_LETTER}+|[{UNSPACED_SCRIPTS}]+", regex.VERSION1
)
# Korean attaches particles to a word, so its letters do not continue a span.
_WORD_CHARACTER = rf"[[\p{{L}}\p{{M}}\d]--[{UNSPACED_SCRIPTS}\p{{Hangul}}]]"
_INNER_POSITION = regex.compile(
    rf"(?<={_WORD_CHARACTER})(?={_WORD_CHARACTER})|(?<=\d)(?=[-.,/]\d)|(?<=\d[-.,/])(?=\d)", regex.VERSION1
)


@dataclass(frozen=True, repr=False)
class Word:
    """A word or a number, with its character range. `frequency` is 0 for a number or an unlisted word."""

    text: str
    start: int
    end: int
    frequency: float
    is_capitalized: bool
    starts_sentence: bool

    @property
    def key(self) -> str:
        return get_key(self.text)

    @property
    def is_informative(self) -> bool:
        is_name = self.is_capitalized and not self.starts_sentence and self.frequency < FUNCTION_WORD_FREQUENCY
        return is_name or self.frequency < INFORMATIVE_FREQUENCY


def get_key(text: str) -> str:
    """Return `text` without case, accents, spaces or punctuation."""
    return regex.sub(r"[^\p{L}\p{M}\d]", "", normalize_characters(text))


def find_occurrences(text: str, value: str) -> list[Span]:
    """Return the occurrences of `value` that are not inside a longer word or number or, without any, all of them."""
    spans = [match.span() for match in regex.finditer(regex.escape(value), text, overlapped=True)]
    whole_spans = [span for span in spans if not any(_INNER_POSITION.match(text, position) for position in span)]
    return whole_spans or spans


@lru_cache(maxsize=4096)
def find_words(text: str) -> tuple[Word, ...]:
    frequencies = get_word_frequencies(analyze_answer(text[:LANGUAGE_SAMPLE_CHARACTERS], "").language)
    has_case = not text.isupper()
    words = []
    previous_end = None
    for start, end in _iterate_word_spans(text, frequencies):
        word = text[start:end]
        frequency = frequencies.get(normalize_characters(word), 0) if regex.match(r"[\p{L}\p{M}]", word) else 0
        starts_sentence = previous_end is None or bool(regex.search(r"[.!?\n>]", text[previous_end:start]))
        words.append(Word(word, start, end, frequency, has_case and word[0].isupper(), starts_sentence))
        previous_end = end
    return tuple(words)


def is_identifying_word(value: str) -> bool:
    """Return whether `value` is mostly digits, and too many to guess. A year is not an identifier."""
    key = get_key(value)
    digit_count = sum(map(str.isdigit, key))
    return digit_count >= max(MIN_IDENTIFIER_DIGITS, len(key) / 2) and not is_year(key)


def is_guessable(value: str) -> bool:
    """Return whether `value` has low entropy: a few dictionary words, a small number or a year."""
    words = find_words(value)
    if len(words) > MAX_GUESSABLE_WORDS or "@" in value or is_identifying_word(value):
        return False
    return all(word.frequency > 0 or word.key.isdigit() for word in words)


def find_subject(text: str, end: int) -> Span | None:
    """Return the most distinctive run of names in `text[:end]` or, without one, its first number."""
    words = [word for word in find_words(text) if word.end <= end]
    runs: list[list[Word]] = []
    for word in filter(_is_name, words):
        if runs and text[runs[-1][-1].end : word.start] in ("", " ", "-", "'", "’"):
            runs[-1].append(word)
        else:
            runs.append([word])
    # "Dear Ines Kowalt" and "Patient Ines Kowalt" start with a word that is capitalized only by its position.
    runs = [run[1:] if _is_common_opening(run[0]) and len(run) != 2 else run for run in runs]
    runs = [run for run in runs if run] or [[word] for word in words if word.key.isdigit()][:1]
    if not runs:
        return None
    best = max(runs, key=lambda run: (min(len(run), 2), -min(word.frequency for word in run)))
    return best[0].start, best[-1].end


def _is_name(word: Word) -> bool:
    if not word.text[0].isalpha():
        return False
    if UNSPACED.match(word.text):
        return word.frequency < (FUNCTION_WORD_FREQUENCY if len(word.text) == 1 else NAME_FREQUENCY)
    return word.frequency < (FUNCTION_WORD_FREQUENCY if word.is_capitalized else NAME_FREQUENCY)


def _is_common_opening(word: Word) -> bool:
    return word.is_capitalized and word.starts_sentence and word.frequency >= NAME_FREQUENCY


def _iterate_word_spans(text: str, frequencies: dict[str, float]) -> Iterator[Span]:
    """A run of an unspaced script is divided into its longest listed words."""
    for match in _WORD.finditer(text):
        start, end = match.span()
        if not UNSPACED.match(match[0]):
            yield start, end
            continue
        while start < end:
            stops = range(min(end, start + MAX_SEGMENT_LENGTH), start + 1, -1)
            stop = next((stop for stop in stops if text[start:stop] in frequencies), start + 1)
            yield start, stop
            start = stop
