"""Splits text into the words and numbers that grading compares."""

import unicodedata
from functools import lru_cache

import regex
from text_to_num import alpha2digit

# Scripts without spaces between words. Each character, with its combining marks, is one word.
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
NUMBER_WORD_LANGUAGES = frozenset({"de", "en", "es", "fr", "it", "nl", "pt"})
# Digit groups with this many digits in total form one identifier, such as a telephone or card number.
MIN_IDENTIFIER_DIGITS = 7

# Marks are optional in these scripts. In Indic scripts, Thai and kana they distinguish words.
_OPTIONAL_MARKS = regex.compile(r"(?<=[\p{Latin}\p{Greek}\p{Cyrillic}\p{Arabic}\p{Hebrew}])\p{M}+|[\p{Cf}\p{VS}ـ]")
_LETTER_VARIANTS = str.maketrans("ıøłđىیکךםןףץ’٫٬‐–—−", "ioldييكכמנפצ'.,----")
_NON_ASCII_DIGIT = regex.compile(r"[^\D0-9]")
_WORD = regex.compile(
    rf"\d+(?:st|nd|rd|th)\b|\d+(?:\.\d+)?|[\p{{L}}&&[{UNSPACED_SCRIPTS}]]\p{{M}}*|\p{{Hangul}}+"
    rf"|[[\p{{L}}\p{{M}}]--[{UNSPACED_SCRIPTS}\p{{Hangul}}]]+",
    regex.VERSION1,
)

_YEAR = regex.compile(r"1\d{3}|20\d{2}")
_PUNCTUATED_DIGITS = regex.compile(r"(?:\(\d{2,4}\) ?)?\d+(?:[-.,']\d+)*")
_SPACED_DIGITS = regex.compile(r"(?<![\d.]|\d[-,/])(?:\d{3,4}(?: \d{3,4})+|[1-9]\d?(?: \d{3})+)(?![-/]?\d)")
_THOUSANDS = regex.compile(r"([1-9]\d{0,2}(?:,\d\d)*([.,'])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?")
_DECIMAL = regex.compile(r"(\d+)(?:\.(\d+)|,(\d\d?))")
_SCALED_NUMBER = regex.compile(r"(?<![\d.,])(\d{1,3}(?:\.\d+)?) (thousand|million|billion)\b")
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9}
_HAN_DIGIT = "[一二两三四五六七八九]"
_HAN_NUMBER = regex.compile(rf"(?:{_HAN_DIGIT}?[十百千万萬]零?)+{_HAN_DIGIT}?|{_HAN_DIGIT}|[〇零]")


def normalize_characters(text: str) -> str:
    """Fold case, width, optional accents and digit scripts."""
    decomposed = unicodedata.normalize("NFKD", text).casefold()
    composed = unicodedata.normalize("NFC", _OPTIONAL_MARKS.sub("", decomposed))
    return _NON_ASCII_DIGIT.sub(lambda match: str(unicodedata.digit(match[0], 0)), composed).translate(_LETTER_VARIANTS)


@lru_cache(maxsize=4096)
def split_words(text: str, language: str = "en") -> tuple[str, ...]:
    """Return the normalized words of `text`. A number is one word, in digits and without group separators."""
    text = _SCALED_NUMBER.sub(_expand_scale, normalize_characters(text))
    text = _SPACED_DIGITS.sub(_join_spaced_digits, text)
    text = _PUNCTUATED_DIGITS.sub(_join_punctuated_digits, text)
    text = _HAN_NUMBER.sub(_convert_han_number, text)
    # "No one" is a pronoun, and occurs in refusals.
    text = regex.sub(r"\bno one\b", "no-one", text)
    text = alpha2digit(text, language if language in NUMBER_WORD_LANGUAGES else "en", threshold=0)
    return tuple(_WORD.findall(text))


def is_year(word: str) -> bool:
    return _YEAR.fullmatch(word) is not None


def has_words(text: str) -> bool:
    """Return whether `text` has a letter or a digit."""
    return any(character.isalnum() for character in text)


def _expand_scale(match: regex.Match[str]) -> str:
    return str(round(float(match[1]) * _SCALES[match[2]]))


def _join_spaced_digits(match: regex.Match[str]) -> str:
    groups = match[0].split()
    return match[0] if all(map(is_year, groups)) else "".join(groups)


def _join_punctuated_digits(match: regex.Match[str]) -> str:
    """Rewrite one number canonically. The parts of a date, a range or a list stay separate."""
    text = match[0]
    groups = regex.findall(r"\d+", text)
    digits = "".join(groups)
    thousands = _THOUSANDS.fullmatch(text)
    if thousands:
        return _format_decimal(regex.sub(r"\D", "", thousands[1]), thousands[3] or "")
    decimal = _DECIMAL.fullmatch(text)
    is_dotted_telephone_number = [len(group) for group in groups] == [3, 4]
    if decimal and not is_dotted_telephone_number:
        return _format_decimal(decimal[1], decimal[2] or decimal[3])
    is_date = len(groups) <= 3 and all(is_year(group) or len(group) <= 2 for group in groups)
    if len(digits) >= MIN_IDENTIFIER_DIGITS and not is_date and "," not in text:
        return digits
    if "-" in text and not is_date:
        return _PUNCTUATED_DIGITS.sub(_join_punctuated_digits, text.replace("-", " "))
    return " ".join(groups)


def _format_decimal(integer: str, fraction: str) -> str:
    return f"{integer}.{fraction.rstrip('0')}".rstrip(".")


def _convert_han_number(match: regex.Match[str]) -> str:
    total = 0
    digit = 0
    for character in match[0].replace("两", "二"):
        value = int(unicodedata.numeric(character))
        if value < 10:
            digit = value
            continue
        if value == 10_000:
            total = (total + digit or 1) * value
        else:
            total += (digit or 1) * value
        digit = 0
    return f" {total + digit} "
