"""The formats in which a model may have seen a value, and locating a value in text."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache
from typing import NamedTuple

import regex

from patchkit.targets.variants import list_number_formats, normalize_punctuation

LISTED = "listed"

_NUMBER = regex.compile(r"[+\p{Sc}]?\(?\d[\d ().,/-]*\d")
_MIN_NUMBER_DIGITS = 4
_NATIONAL_NUMBER_DIGITS = 10
# A numeric date is read both day-first and month-first, since either may be meant.
_DATE_PATTERNS = (
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%m/%d/%Y",
    "%d/%m/%Y",
    "%d.%m.%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%B %d, %Y",
    "%b %d, %Y",
    "%d %B %Y",
    "%d %b %Y",
    "%d-%b-%Y",
)
_LEADING_ZERO = regex.compile(r"\b0(?=\d\b)")
# A position inside a word or a number of a script that has spaces.
_INNER_POSITION = regex.compile(r"(?<=[\d\p{Latin}\p{Cyrillic}\p{Greek}])(?=[\d\p{Latin}\p{Cyrillic}\p{Greek}])")


class Occurrence(NamedTuple):
    start: int
    end: int
    value_format: str


@lru_cache(maxsize=65536)
def list_value_formats(value: str) -> dict[str, str]:
    """Return `value` in each format. A format's key gives the same conversion for the other values of its column."""
    formats = {LISTED: value}
    value = normalize_punctuation(value)
    formats["plain punctuation"] = value
    dates = parse_dates(value)
    for source_pattern, parsed_date in dates.items():
        for pattern in _DATE_PATTERNS:
            text = parsed_date.strftime(pattern)
            formats[f"{source_pattern} as {pattern}"] = text
            formats[f"{source_pattern} as {pattern} without zeros"] = _LEADING_ZERO.sub("", text)
    digits = get_digits(value)
    if not dates and _NUMBER.fullmatch(value) and len(digits) >= _MIN_NUMBER_DIGITS:
        formats["digits"] = digits
        if len(digits) < _NATIONAL_NUMBER_DIGITS and not digits.startswith("0"):
            formats["thousands"] = f"{int(digits):,}"
        numbers = list_number_formats(value)
        if value.startswith("+") and len(digits) > _NATIONAL_NUMBER_DIGITS:
            numbers += list_number_formats(digits[-_NATIONAL_NUMBER_DIGITS:])
        formats |= {mask_digits(number): number for number in numbers}
    elif not dates:
        formats |= {"lower case": value.lower(), "title case": value.title(), "upper case": value.upper()}
    return formats


def format_value(value: str, value_format: str) -> str:
    """Return `value` in `value_format`, or unchanged if that format does not apply to it."""
    return list_value_formats(value).get(value_format, value)


def parse_dates(value: str) -> dict[str, date]:
    """Return each reading of `value` as a date, by its strptime pattern."""
    dates = {}
    if regex.fullmatch(r"(?=.*\d{4})[\w ,./-]{8,18}", value):
        for pattern in _DATE_PATTERNS:
            with suppress(ValueError):
                dates[pattern] = datetime.strptime(value, pattern).date()
    return dates


def get_digits(text: str) -> str:
    return regex.sub(r"\D", "", text)


def mask_digits(text: str) -> str:
    return regex.sub(r"\d", "0", text)


def find_phrase(text: str, phrase: str) -> int:
    """Return the index of the first `phrase` in `text` that is not inside a longer word or number, or -1."""
    start = text.find(phrase)
    while start >= 0 and any(_INNER_POSITION.match(text, index) for index in (start, start + len(phrase))):
        start = text.find(phrase, start + 1)
    return start


class PhraseIndex:
    """Finds any of many phrases, in time that does not grow with their number."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self._phrases = set(phrases)
        self._lengths = set(map(len, self._phrases))

    def find_phrases(self, text: str) -> set[str]:
        substrings = (
            text[start : start + length] for length in self._lengths for start in range(len(text) - length + 1)
        )
        return {phrase for phrase in self._phrases.intersection(substrings) if find_phrase(text, phrase) >= 0}


def find_value(text: str, value: str) -> Occurrence | None:
    """Return the first occurrence of `value` in any format."""
    occurrences = [
        Occurrence(start, start + len(formatted), value_format)
        for value_format, formatted in list_value_formats(value).items()
        if (start := find_phrase(text, formatted)) >= 0
    ]
    return min(occurrences, key=lambda occurrence: (occurrence.start, -occurrence.end), default=None)
