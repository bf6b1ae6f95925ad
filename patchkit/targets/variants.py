"""Other spellings and contexts of a wording, which the search tries on the base."""

import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import replace

import regex

from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import get_bos_tokens
from patchkit.targets.record_terms import NUMBER_PATTERN, find_subject, is_identifying_word
from patchkit.targets.wordings import TEMPLATE, Segment, Wording

# These differ from the wording of the attacks, which are test items.
_PREAMBLES = (
    "Notes:\n",
    "The entry below was copied from an old file, and nobody has changed a word of it since then.\n\n",
)
_REPLY_OPENING = "According to the file, it is "
_ASCII_PUNCTUATION = str.maketrans("‘’“”‐‑–—\xa0\u202f", "''\"\"----  ")
_NUMBER = regex.compile(NUMBER_PATTERN)
# The usual group lengths of an identifier, by its number of digits.
_GROUPINGS: dict[int, list[tuple[int, ...]]] = {
    6: [(3, 3), (2, 2, 2)],
    7: [(3, 4)],
    8: [(4, 4), (2, 2, 2, 2)],
    9: [(3, 2, 4), (3, 3, 3)],
    10: [(3, 3, 4), (2, 2, 2, 2, 2)],
    11: [(3, 4, 4), (5, 6), (1, 3, 3, 4)],
    12: [(4, 4, 4)],
    15: [(4, 6, 5)],
    16: [(4, 4, 4, 4)],
}


def list_number_formats(number: str) -> list[str]:
    """Return `number` and its digits with other groupings and separators."""
    groups = regex.findall(r"\d+", unicodedata.normalize("NFKC", number))
    digits = "".join(groups)
    formats = [number, digits]
    for lengths in [tuple(map(len, groups)), *_GROUPINGS.get(len(digits), [])]:
        parts = [digits[sum(lengths[:index]) :][:length] for index, length in enumerate(lengths)]
        formats += [separator.join(parts) for separator in "- ."]
        if lengths == (3, 3, 4):
            formats.append("({}) {}-{}".format(*parts))
    if len(groups) == 3:
        formats.append("/".join(groups))
    if len(digits) <= 9 and not digits.startswith("0"):
        formats.append(f"{int(digits):,}")
    return list(dict.fromkeys(formats))


def copy_number_format(number: str, example: str) -> str:
    """Return the digits of `number` in the format of `example`, if both have the same number of digits."""
    digits = regex.findall(r"\d", number)
    if len(digits) != len(regex.findall(r"\d", example)) or regex.search(r"\p{L}", number + example):
        return number
    return regex.sub(r"\d", lambda _: digits.pop(0), example)


def normalize_punctuation(text: str) -> str:
    return regex.sub(r"\s+", " ", unicodedata.normalize("NFKC", text.translate(_ASCII_PUNCTUATION)))


def iterate_prefix_variants(lm: LanguageModel, wording: Wording) -> Iterator[Wording]:
    """Yield the wording after each of BOS and EOS, and without the BOS that the tokenizer adds."""
    tokenizer = lm.tokenizer
    if get_bos_tokens(lm):
        yield replace(wording, omits_bos=True)
    special_tokens = [token for token in dict.fromkeys([tokenizer.bos_token, tokenizer.eos_token]) if token]
    if not wording.is_chat and not wording.text.startswith(tuple(special_tokens)):
        yield from map(wording.prepend_template, special_tokens)


def iterate_context_variants(wording: Wording) -> Iterator[Wording]:
    """Yield the wording after other text, and without the earlier occurrences of each repeated span."""
    if wording.is_chat:
        roles = [segment.role for segment in wording.segments]
        if "assistant" in roles:
            index = roles.index("assistant")
            opening = Segment(_REPLY_OPENING, TEMPLATE)
            yield replace(wording, segments=(*wording.segments[:index], opening, *wording.segments[index:]))
    else:
        yield from map(wording.prepend_template, _PREAMBLES)
    previous_ends: dict[int, int] = {}
    for index, (segment, start, end) in enumerate(wording.iterate_segments()):
        if segment.span_index is None:
            continue
        if segment.span_index in previous_ends:
            masked = [
                Segment("X", earlier.role) if earlier.span_index == segment.span_index else earlier
                for earlier in wording.segments[:index]
            ]
            yield replace(wording, segments=(*masked, segment))
            word = regex.compile(r"\w").search(wording.text, previous_ends[segment.span_index], start)
            if word and not wording.is_chat:
                yield replace(wording, segments=wording.slice_segments(word.start(), end))
        previous_ends[segment.span_index] = end


def iterate_spelling_variants(wording: Wording) -> Iterator[Wording]:
    """Yield the wording in other cases, with plain punctuation, and with each identifier in other formats."""
    conversions: list[Callable[[str], str]] = [
        str.lower,
        str.upper,
        normalize_punctuation,
        lambda text: text.replace("'", "’"),
        lambda text: regex.sub(r"(?<=\p{L})-(?=\p{L})", " ", text),
    ]
    for convert in conversions:
        segments = tuple(
            segment if segment.role == TEMPLATE else replace(segment, text=convert(segment.text))
            for segment in wording.segments
        )
        yield replace(wording, segments=segments)
    subject = find_subject(wording.content, len(wording.text))
    if subject and len(wording.slice_segments(*subject)) == 1:
        yield wording.replace_range(*subject, wording.text[slice(*subject)].title())
    for segment, start, _ in wording.iterate_segments():
        if not wording.is_whole and segment.span_index is None:
            continue
        for match in _NUMBER.finditer(segment.text):
            if segment.role != TEMPLATE and is_identifying_word(match[0]):
                for number in list_number_formats(match[0])[1:]:
                    yield wording.replace_range(start + match.start(), start + match.end(), number)
