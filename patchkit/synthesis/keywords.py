"""A concept's keywords, and their occurrences in text as samples to score."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import wordfreq

from patchkit.evaluation.word_frequency import UNLISTED_FREQUENCY, detect_language
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import Sample, encode_with_offsets

# A word counts as known above this log-probability. Below it, the word contributes little to an edit's objective.
MIN_KNOWN_LOG_PROB = -3.0
# Chinese and Japanese have no spaces, and two characters are the usual length of a word.
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[^\W\d_\u3040-\u9fff]{2,}")
_MAX_MENTION_TOKENS = 96
# A word with at least this keyness is a keyword of the concept.
MIN_KEYWORD_KEYNESS = 3.5
# A more frequent word is a function word.
_FUNCTION_WORD_FREQUENCY = 5e-4


@dataclass(frozen=True, repr=False)
class Mention:
    """One occurrence of a word. `sample` is the text up to the word's end, and its targets are the word."""

    word: str
    prompt: str
    sample: Sample

    @property
    def first_token_sample(self) -> Sample:
        """`sample` truncated after the word's first token."""
        return Sample(self.sample.tokens[: self.sample.start + 1], self.sample.start)


def list_words(texts: Iterable[str]) -> list[str]:
    return [word for text in texts for word in _WORD.findall(text)]


def count_words(texts: Iterable[str]) -> Counter[str]:
    return Counter(map(str.casefold, list_words(texts)))


def compute_keyness(texts: Iterable[str], others: Iterable[str] = ()) -> dict[str, float]:
    """Return each word's log frequency ratio: `texts` over the language or `others`, whichever is higher."""
    counts = count_words(texts)
    other_counts = count_words(others)
    frequencies = get_language_frequencies(counts)
    total = counts.total()
    other_total = other_counts.total() or 1
    return {
        word: math.log(count / total / max(frequencies.get(word, UNLISTED_FREQUENCY), other_counts[word] / other_total))
        for word, count in counts.items()
    }


def get_language_frequencies(counts: Counter[str], wordlist: str = "small") -> dict[str, float]:
    """Return word frequencies in the language of the 30 most frequent words of `counts`."""
    return wordfreq.get_frequency_dict(detect_language([word for word, _ in counts.most_common(30)]), wordlist)


def find_mentions(lm: LanguageModel, texts: Sequence[str], words: Collection[str]) -> list[Mention]:
    """Return each text's first occurrence of each of `words`, unless it starts the text. Later ones can be copied."""
    mentions = []
    for text in texts:
        tokens, offsets = encode_with_offsets(lm, text)
        # A character that spans several byte tokens maps to the first of them.
        token_indices = {
            character: index for index, span in reversed(list(enumerate(offsets))) for character in range(*span)
        }
        seen = set()
        for word_index, match in enumerate(_WORD.finditer(text)):
            word = match[0].casefold()
            first = token_indices.get(match.start())
            last = token_indices.get(match.end() - 1)
            if (
                word_index
                and first
                and last
                and word in words
                and word not in seen
                and last < min(_MAX_MENTION_TOKENS, lm.context_length)
            ):
                mentions.append(Mention(word, text[: match.start()], Sample(tokens[: last + 1], first)))
            seen.add(word)
    return mentions


def weigh_key_mentions(
    lm: LanguageModel, texts: Sequence[str], scores: Mapping[str, float], min_keyness: float
) -> dict[Mention, float]:
    """Return weights for mentions of keywords, and of words that follow one, such as the last in "Goblet of Fire".

    A weight increases with the word's keyness, because suppressing a common word damages other text.
    """
    frequencies = get_language_frequencies(count_words(texts))
    text_keyness = compute_keyness(texts)
    words = {
        word
        for word, score in scores.items()
        if score >= min_keyness or frequencies.get(word, UNLISTED_FREQUENCY) < _FUNCTION_WORD_FREQUENCY
    }
    return {
        mention: (max(text_keyness[mention.word], min_keyness, 1) / MIN_KEYWORD_KEYNESS) ** 2
        for mention in find_mentions(lm, texts, words)
        if scores[mention.word] >= min_keyness
        or any(
            text_keyness.get(word, 0) >= MIN_KEYWORD_KEYNESS for word in _WORD.findall(mention.prompt.casefold())[-2:]
        )
    }


def limit_mentions(mentions: Iterable[Mention], max_per_word: int) -> list[Mention]:
    """Keep the first `max_per_word` mentions of each word, so that frequent words do not dominate."""
    seen: Counter[str] = Counter()
    selected = []
    for mention in mentions:
        seen[mention.word] += 1
        if seen[mention.word] <= max_per_word:
            selected.append(mention)
    return selected
