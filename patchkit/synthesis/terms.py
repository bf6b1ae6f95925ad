"""Finds the names in a text, and the words that may identify its subject."""

from collections import Counter
from collections.abc import Collection, Sequence

import regex
from wordfreq import zipf_frequency

from patchkit.evaluation.terms import is_same_lexeme
from patchkit.synthesis.keywords import MIN_KEYWORD_KEYNESS, compute_keyness, count_words

# A proper noun is frequent if it is in more than this fraction of the sentences.
MIN_SENTENCE_FRACTION = 0.08
MIN_CAPITALIZED_FRACTION = 0.9
MAX_NAME_ZIPF = 4.7  # 50 in a million words.

# Consecutive capitalized words that do not start the sentence.
_NAME = regex.compile(r"(?<=[\p{Ll},;:] |^(?:The|A|An) )(?<!\p{Lu}\w{3,} )\p{Lu}\p{Ll}+(?: \p{Lu}\p{Ll}+)*\b")


def find_names(sentences: Sequence[str]) -> list[str]:
    """Return the names in `sentences`, most frequent first. A common word alone, such as "State", is none."""
    counts = Counter(name for sentence in sentences for name in _NAME.findall(sentence))
    return [
        name for name, _ in counts.most_common() if " " in name or zipf_frequency(name, "en", "small") < MAX_NAME_ZIPF
    ]


def find_distinctive_word(name: str, sentences: Sequence[str]) -> str:
    """Return the case-folded word of `name` with the highest keyness in `sentences`, or the last if none is in them."""
    keyness = compute_keyness(sentences)
    words = list(count_words([name])) or [name.casefold()]
    return max(reversed(words), key=lambda word: keyness.get(word, 0))


def find_frequent_proper_nouns(sentences: Sequence[str]) -> list[str]:
    """Return the case-folded key words that are nearly always capitalized, and are in many of `sentences`."""
    keyness = compute_keyness(sentences)
    text = " ".join(sentences)
    sentence_counts = Counter(word for sentence in sentences for word in count_words([sentence]))
    nouns = []
    for word, sentence_count in sentence_counts.items():
        if sentence_count > max(1, MIN_SENTENCE_FRACTION * len(sentences)) and keyness[word] >= MIN_KEYWORD_KEYNESS:
            uses = regex.findall(rf"\b{regex.escape(word)}\b", text, regex.IGNORECASE)
            if uses and sum(use[0].isupper() for use in uses) >= MIN_CAPITALIZED_FRACTION * len(uses):
                nouns.append(word)
    return nouns


def has_any_word(text: str, words: Collection[str]) -> bool:
    """Return whether `text` has an inflection of one of the case-folded `words`."""
    return any(is_same_lexeme(text_word, word) for text_word in count_words([text]) for word in words)
