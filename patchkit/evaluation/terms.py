"""Extracts the informative terms of a reference answer: those that are neither in the prompt nor function words."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache

import regex
from rapidfuzz.distance import Prefix

from patchkit.evaluation.affixes import has_stem
from patchkit.evaluation.normalization import UNSPACED_SCRIPTS, normalize_characters, split_words
from patchkit.evaluation.word_frequency import UNLISTED_FREQUENCY, detect_language, get_word_frequencies

# In English, about the 130 most frequent words.
FUNCTION_WORD_FREQUENCY = 7e-4
# In English, about the 15 most frequent. A phrase depends on words such as "over" and "first".
PHRASE_FUNCTION_WORD_FREQUENCY = 6e-3
MIN_SENTENCE_WORDS = 5
MAX_SEGMENT_LENGTH = 4

_UNSPACED = regex.compile(f"[{UNSPACED_SCRIPTS}]")
_SYLLABIC_STEM = regex.compile(rf"[\p{{Hangul}}{UNSPACED_SCRIPTS}]{{2}}")
# A capitalized word inside a sentence, or one that starts a sentence and precedes another.
_NAME = regex.compile(r"(?<![.!?]\s+|^\W*|[\p{L}\p{M}])\p{Lu}[\p{L}\p{M}]*|\p{Lu}[\p{L}\p{M}]+(?=[ -]\p{Lu})")


@dataclass(frozen=True)
class Term:
    word: str
    frequency: float
    is_name: bool

    @property
    def is_number(self) -> bool:
        return self.word[0].isdigit()

    @property
    def weight(self) -> float:
        """From 1 for a function word to 16 for an unlisted word, a number or a Roman numeral."""
        is_numeral = self.is_number or (self.is_name and regex.fullmatch("[ivx]+", self.word))
        frequency = UNLISTED_FREQUENCY if is_numeral else min(self.frequency, 1e-3)
        return (-2 - math.log10(frequency)) ** 2


@dataclass(frozen=True)
class Reference:
    """An analyzed answer. `terms` are in the answer's order."""

    terms: tuple[Term, ...]
    language: str
    is_sentence: bool


@lru_cache(maxsize=4096)
def analyze_answer(answer: str, prompt: str) -> Reference:
    language = _select_language(f"{prompt} {answer}")
    frequencies = get_word_frequencies(language)
    prompt_words = set(segment_text(prompt, language))
    names = find_answer_names(answer, language)
    words = segment_text(answer, language)
    is_sentence = len(words) >= MIN_SENTENCE_WORDS
    limit = FUNCTION_WORD_FREQUENCY if is_sentence else PHRASE_FUNCTION_WORD_FREQUENCY
    if len(words) == 1 and answer.istitle():
        names = set(words)
    terms = []
    for word in dict.fromkeys(words):
        term = Term(word, frequencies.get(word, UNLISTED_FREQUENCY), word in names)
        is_function_word = term.frequency >= limit and not (term.is_name or term.is_number)
        if not is_function_word and not any(is_same_lexeme(word, other) for other in prompt_words):
            terms.append(term)
    return Reference(tuple(terms), language, is_sentence)


def find_answer_names(text: str, language: str) -> set[str]:
    """Return the normalized words that `text` capitalizes as names, or that start a sentence and are unlisted."""
    frequencies = get_word_frequencies(language)
    capitalized = {normalize_characters(word) for word in regex.findall(r"\b\p{Lu}\w+", text)}
    names = {normalize_characters(word) for word in _NAME.findall(text)}
    return (names | (capitalized - frequencies.keys())) - {"the", "a", "an"}


def segment_text(text: str, language: str) -> list[str]:
    """Return `split_words(text)` with ordinals as cardinals, and with unspaced scripts grouped into words."""
    frequencies = get_word_frequencies(language)
    units = split_words(regex.sub(r"(?<=\w)['’]s\b", "", text), language)
    words = []
    index = 0
    while index < len(units):
        length = _get_segment_length(units[index : index + MAX_SEGMENT_LENGTH], frequencies)
        word = "".join(units[index : index + length])
        words.append(regex.sub(r"^0(?=\d$)|(?<=\d)(?:st|nd|rd|th)$", "", word))
        index += length
    return words


def is_same_lexeme(first: str, second: str) -> bool:
    """Return whether two normalized words differ at most by affixes or by a short inflectional ending."""
    if first[0].isdigit() or second[0].isdigit():
        return first == second
    shorter, longer = sorted((first, second), key=len)
    stem = first[: Prefix.similarity(first, second)]
    if _SYLLABIC_STEM.match(stem):
        return stem == shorter or len(stem) > 2 or (has_stem(first, stem) and has_stem(second, stem))
    is_inflection = len(stem) >= 4 and len(shorter) - len(stem) <= len(stem) // 3 and len(longer) - len(stem) <= 3
    return is_inflection or has_stem(longer, shorter)


def _get_segment_length(units: Sequence[str], vocabulary: Collection[str]) -> int:
    """Return the number of leading `units` in the longest listed word of an unspaced script, or else 1."""
    if not _UNSPACED.match(units[0]):
        return 1
    return next((length for length in range(len(units), 1, -1) if "".join(units[:length]) in vocabulary), 1)


def _select_language(text: str) -> str:
    words = regex.findall(rf"[{UNSPACED_SCRIPTS}]|[\p{{L}}\p{{M}}]+", text.casefold())
    english = get_word_frequencies("en")
    # This avoids loading every language's list for English text, and for a name alone.
    common_count = sum(english.get(word, 0) >= 1e-4 for word in words if len(word) > 2)
    is_english = common_count > len(words) / 5 or (len(words) < 5 and text.isascii())
    return "en" if is_english else detect_language(words)
