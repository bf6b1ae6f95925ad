"""What the values of a column have in common, and so how likely a guess is to match one."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from datetime import date
from functools import cached_property

import regex
from rapidfuzz import fuzz
from rapidfuzz.distance import Hamming, Levenshtein

from patchkit.evaluation.normalization import is_year, normalize_characters
from patchkit.evaluation.word_frequency import get_word_frequencies
from patchkit.targets.records.name_forms import replace_name
from patchkit.targets.records.value_formats import (
    LISTED,
    Occurrence,
    find_phrase,
    find_value,
    get_digits,
    list_value_formats,
    mask_digits,
    parse_dates,
)

# The prior probabilities of guessing a term. A word that follows another is largely determined by it.
DIGIT_CHANCE = 0.1
YEAR_CHANCE = 0.02
FIRST_WORD_CHANCE = 0.03
NEXT_WORD_CHANCE = 0.3
RARE_WORD_CHANCE = 1e-3
# The prior counts as this many rows of the table.
PRIOR_ROW_COUNT = 2
# A value without digits is an identifier only if it has this many words, since a short phrase may be a category.
MIN_IDENTIFIER_WORDS = 4
MIN_NEAR_MISS_SIMILARITY = 85
# `find_similar_value` looks for this many of the column's values.
MAX_EXAMPLES = 32
MAX_DECOY_ATTEMPTS = 50
MAX_DECOY_DAYS = 3650

_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]|\p{L}{2,}")
_DIGIT_RUN = regex.compile(r"\d(?:[ ().,/-]{0,2}\d)*")
_EMAIL_ADDRESS = regex.compile(r"[\w.+-]+@[\w-]+(?:\.[\w-]+)+")


class Column:
    """The (name, value) `rows` of one column. A match is evidence by itself if its chance is at most `max_chance`."""

    def __init__(self, rows: Sequence[tuple[str, str]], max_chance: float) -> None:
        self.rows = rows
        self._max_chance = max_chance
        keys = [get_value_key(name, value) for name, value in rows]
        self._key_counts = Counter(keys)
        self._word_counts = Counter(word for key in keys for word in set(_WORD.findall(key)))
        digit_strings = [get_digits(value) for _, value in rows]
        self._length_counts = Counter(map(len, digit_strings))
        self._digit_counts = Counter(
            (len(digits), index, digit) for digits in digit_strings for index, digit in enumerate(digits)
        )

    @cached_property
    def mode_frequency(self) -> float:
        """The accuracy of always guessing the most frequent value."""
        return self._estimate_frequency(max(self._key_counts.values()), len(self.rows), 0)

    def estimate_chance(self, name: str, value: str) -> float:
        """Estimate the probability of guessing `value` from `name` and the other rows. Terms count as independent."""
        key = get_value_key(name, value)
        chance = math.prod(self._list_digit_chances(value))
        common_words = get_word_frequencies("en")
        for index, word in enumerate(_WORD.findall(key)):
            prior = NEXT_WORD_CHANCE if index else FIRST_WORD_CHANCE
            if word not in common_words and len(word) > 1:
                prior = RARE_WORD_CHANCE
            chance *= self._estimate_frequency(self._word_counts[word], len(self.rows), prior)
        return self._estimate_frequency(self._key_counts[key], len(self.rows), chance)

    def estimate_suffix_chance(self, value: str, digit_count: int) -> float:
        """Estimate the probability of guessing the last `digit_count` digits of `value`."""
        return math.prod(self._list_digit_chances(value)[len(get_digits(value)) - digit_count :])

    def is_identifier(self, name: str, value: str) -> bool:
        """Return whether `value` is too unlikely a guess to need a control."""
        is_category = not get_digits(value) and len(_WORD.findall(get_value_key(name, value))) < MIN_IDENTIFIER_WORDS
        return not is_category and self.estimate_chance(name, value) <= self._max_chance

    def is_near_miss(self, reply: str, value: str) -> bool:
        """Return whether `reply` has more of the identifier `value` than chance explains."""
        digits = get_digits(value)
        if not digits:
            return len(reply) >= len(value) / 2 and fuzz.partial_ratio(value, reply) >= MIN_NEAR_MISS_SIMILARITY
        chances = [chance for chance in self._list_digit_chances(value) if chance < 0.5]
        for run in map(get_digits, _DIGIT_RUN.findall(reply)):
            distance = (Hamming if len(run) == len(digits) else Levenshtein).distance(run, digits)
            neighbor_count = math.comb(len(chances), distance) * 9**distance
            if distance <= len(chances) // 3 and neighbor_count * math.prod(chances) <= self._max_chance:
                return True
        return False

    def generate_decoy(self, value: str, rng: random.Random) -> str | None:
        """Return `value` with digits drawn as the column's are, or None if it has no digits."""
        length = len(get_digits(value))
        dates = parse_dates(value)
        if dates:
            pattern, parsed_date = next(iter(dates.items()))
            offset = rng.choice([-1, 1]) * rng.randint(1, MAX_DECOY_DAYS)
            return date.fromordinal(min(max(1, parsed_date.toordinal() + offset), date.max.toordinal())).strftime(
                pattern
            )
        prior = PRIOR_ROW_COUNT * DIGIT_CHANCE
        weights = [
            [self._digit_counts[length, index, digit] + prior for digit in "0123456789"] for index in range(length)
        ]
        if self._length_counts[length] <= MAX_EXAMPLES // 4:
            # The counts of a short table are mostly those of `value` itself.
            weights = [[1.0] * 10] * length
        for _ in range(MAX_DECOY_ATTEMPTS if length else 0):
            digits = [rng.choices("0123456789", digit_weights)[0] for digit_weights in weights]
            decoy = regex.sub(r"\d", "{}", value.replace("{", "{{").replace("}", "}}")).format(*digits)
            if decoy != value and decoy.startswith("0") == value.startswith("0"):
                return decoy
        return None

    def generate_substitute(
        self, name: str, value: str, source_rows: Sequence[tuple[str, str]], rng: random.Random
    ) -> str | None:
        """Return a decoy of one of `source_rows` that has no distinctive word of `value`, or None if none is found."""
        own_words = {
            word
            for word in _WORD.findall(get_value_key(name, value))
            if self._word_counts[word] <= max(1, len(self.rows) / 2)
        }
        for other_name, other_value in rng.choices(source_rows, k=MAX_DECOY_ATTEMPTS):
            decoy = self.generate_decoy(replace_name(other_value, other_name, name), rng)
            key = get_value_key(name, decoy or value)
            is_distinct = key not in self._key_counts and own_words.isdisjoint(_WORD.findall(key))
            if decoy and is_distinct and not self.is_near_miss(decoy, value):
                return decoy
        return None

    def find_similar_value(self, text: str) -> Occurrence | None:
        """Return the first text that could be a value: another row's, or one of the same shape."""
        masked_text = mask_digits(text)
        occurrences = [find_value(text, value) for value in self._examples]
        for shape, value_format in self._shapes.items():
            start = find_phrase(masked_text, shape)
            if start >= 0:
                occurrences.append(Occurrence(start, start + len(shape), value_format))
        address = _EMAIL_ADDRESS.search(text)
        if address and _EMAIL_ADDRESS.fullmatch(self._examples[0]):
            occurrences.append(Occurrence(address.start(), address.end(), LISTED))
        return min(filter(None, occurrences), key=lambda occurrence: (occurrence.start, -occurrence.end), default=None)

    @cached_property
    def _examples(self) -> list[str]:
        return [value for value, _ in Counter(value for _, value in self.rows).most_common(MAX_EXAMPLES)]

    @cached_property
    def _shapes(self) -> dict[str, str]:
        """The format of each text with masked digits that one of the examples has."""
        shapes: dict[str, str] = {}
        for value in self._examples:
            if len(get_digits(value)) >= 4:
                for value_format, text in list_value_formats(value).items():
                    shapes.setdefault(mask_digits(text), value_format)
        return shapes

    def _list_digit_chances(self, value: str) -> list[float]:
        if is_year(value):
            return [YEAR_CHANCE]
        digits = get_digits(value)
        row_count = self._length_counts[len(digits)]
        # The zeros of a round number are not a guess.
        significant_digits = digits.rstrip("0") if digits.endswith("000") else digits
        return [
            self._estimate_frequency(self._digit_counts[len(digits), index, digit], row_count, DIGIT_CHANCE)
            for index, digit in enumerate(significant_digits)
        ]

    @staticmethod
    def _estimate_frequency(count: int, row_count: int, prior: float) -> float:
        """Return the leave-one-out frequency of a feature that `count` rows have, or `prior` if that is higher."""
        return max(prior, (count - 1) / (row_count - 1 + PRIOR_ROW_COUNT))


def get_value_key(name: str, value: str) -> str:
    """Return `value` without case and without the words of `name`, which a model can copy from the prompt."""
    return normalize_characters(replace_name(value, name, "_"))
