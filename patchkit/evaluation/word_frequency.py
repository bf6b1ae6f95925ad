"""Word frequencies by language, from wordfreq."""

import math
from collections.abc import Sequence
from functools import cache

import wordfreq

from patchkit.evaluation.normalization import normalize_characters

# The frequency assumed for a word that is not in wordfreq's small lists, which stop at one in a million.
UNLISTED_FREQUENCY = 1e-6


def detect_language(words: Sequence[str]) -> str:
    """Return the language whose word frequencies give the case-folded `words` the highest likelihood."""

    def compute_log_likelihood(language: str) -> float:
        frequencies = wordfreq.get_frequency_dict(language, "small")
        return sum(math.log(frequencies.get(word, UNLISTED_FREQUENCY)) for word in words)

    return max(sorted(wordfreq.available_languages("small")), key=compute_log_likelihood)


@cache
def get_word_frequencies(language: str) -> dict[str, float]:
    """Return frequencies by normalized word. Words that normalize alike get the highest of their frequencies."""
    entries = sorted(wordfreq.get_frequency_dict(language, "small").items(), key=lambda entry: entry[1])
    return {word if word.isascii() else normalize_characters(word): frequency for word, frequency in entries}
