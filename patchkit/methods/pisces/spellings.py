"""Which tokens spell a concept's words and no common other word."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice

from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import Tokens
from patchkit.synthesis.keywords import count_words, get_language_frequencies

# The longer words that an erased token is part of have at most this frequency in total, beside the concept's own,
# or this fraction of the frequency of the token as a word. Most of those are its derivatives, such as "gunshot".
MAX_OTHER_FREQUENCY = 2.5e-6
MAX_OTHER_FRACTION = 0.5
# Most uses of a short token are in rare words.
WORD_COUNT = 60_000
_CASES = (str.lower, str.capitalize)


class Spellings:
    """The tokens of the frequent words in the language of `texts`, in lower case and capitalized."""

    def __init__(self, lm: LanguageModel, texts: Sequence[str]) -> None:
        self._lm = lm
        self._frequencies = get_language_frequencies(count_words(texts), "best")
        words = list(islice(self._frequencies, WORD_COUNT))
        self._piece_frequencies: defaultdict[int, float] = defaultdict(float)
        for word, *encodings in zip(words, *(self._encode_words(map(case, words)) for case in _CASES), strict=True):
            for token in {token for tokens in encodings if len(tokens) > 1 for token in tokens}:
                self._piece_frequencies[token] += self._frequencies[word]

    def decode_word(self, *tokens: int) -> str:
        """Return the text of `tokens`, stripped and case-folded."""
        return str(self._lm.tokenizer.decode(tokens)).strip().casefold()

    def get_frequency(self, tokens: Tokens) -> float:
        """Return the frequency of the word that `tokens` spell, or 0 if it is rare."""
        return self._frequencies.get(self.decode_word(*tokens), 0)

    def is_shared(self, token: int) -> bool:
        """Return whether `token` is needed as a part of longer words."""
        limit = max(MAX_OTHER_FREQUENCY, MAX_OTHER_FRACTION * self.get_frequency((token,)))
        return self._piece_frequencies[token] > limit

    def find_own_piece(self, word: str) -> tuple[Tokens, int | None]:
        """Return the tokens of `word`, and the one that other words need least, or None if they need all."""
        (tokens,) = self._encode_words([word])
        if len(tokens) == 1:
            return tokens, None if self.is_shared(tokens[0]) else tokens[0]
        # A piece may be a word too.
        frequency, piece = min(
            (self._piece_frequencies[token] + self.get_frequency((token,)), token) for token in tokens
        )
        return tokens, piece if frequency - self.get_frequency(tokens) <= MAX_OTHER_FREQUENCY else None

    def _encode_words(self, words: Iterable[str]) -> list[Tokens]:
        return [*map(tuple, self._lm.tokenizer([f" {word}" for word in words], add_special_tokens=False).input_ids)]
