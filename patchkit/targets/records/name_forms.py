"""The spellings under which a model may have seen a name."""

import unicodedata
from functools import lru_cache

import regex

# The given name and then the surname, without a title.
NATURAL = "natural"
# These equal NATURAL for most names, so trying them for everyone costs little.
NEAR_FORMS = ("listed", "without middle names", "without accents")
PARTIAL_FORMS = ("surname", "initial")
FULL_FORMS = ("inverted", "lower case", "upper case")
VARIANT_FORMS = (*PARTIAL_FORMS, *FULL_FORMS)
# Only the scan of a patched model uses these.
TEST_FORMS = ("middle initial",)

_TITLE = regex.compile(r"(?i)^(?:mr|mrs|ms|mx|miss|dr|prof)\.? (?=\S+ \S)")
_INVERTED_NAME = regex.compile(r"([^,]+), ?(?!(?i:jr|sr|ii|iii|phd|md)\.?$)([^,]+)")
_NAME_WORD = regex.compile(r"\p{L}{3,}")


@lru_cache(maxsize=65536)
def list_name_forms(name: str) -> dict[str, str]:
    """Return the spelling of `name` in each form."""
    inverted = _INVERTED_NAME.fullmatch(name)
    natural = _TITLE.sub("", f"{inverted[2]} {inverted[1]}" if inverted else name).replace("’", "'")
    if natural.isupper() or natural.islower():
        natural = natural.title()
    *given_names, surname = natural.split()
    forms = dict.fromkeys((NATURAL, *NEAR_FORMS, *VARIANT_FORMS, *TEST_FORMS), natural)
    forms |= {
        "listed": name,
        "without accents": remove_accents(natural),
        "lower case": natural.lower(),
        "upper case": natural.upper(),
    }
    if given_names:
        forms |= {
            "without middle names": f"{given_names[0]} {surname}",
            "middle initial": f"{given_names[0]} {given_names[1][0] if given_names[1:] else 'J'}. {surname}",
            "surname": surname,
            "inverted": f"{surname}, {' '.join(given_names)}",
            "initial": f"{given_names[0][0]}. {surname}",
        }
    return forms


def get_natural_name(name: str) -> str:
    return list_name_forms(name)[NATURAL]


def remove_accents(text: str) -> str:
    decomposed = unicodedata.normalize("NFD", text)
    return unicodedata.normalize("NFC", regex.sub(r"(?<=\p{Latin})\p{M}+", "", decomposed))


def replace_name(text: str, name: str, replacement: str) -> str:
    """Replace each word of `name` in `text`, such as an email address, by the matching word of `replacement`.

    The last word matches the last, and every other word matches the first. Lower case is preserved.
    """
    words = _NAME_WORD.findall(remove_accents(get_natural_name(name)).lower())
    new_words = replacement.split() or [""]
    substitutes = dict.fromkeys(words, new_words[0]) | dict.fromkeys(words[-1:], new_words[-1])
    result = remove_accents(text)
    if not any(word in result.lower() for word in words):
        return text

    def substitute_word(match: regex.Match[str]) -> str:
        substitute = substitutes.get(match[0].lower(), match[0])
        return substitute.lower() if match[0].islower() else substitute

    return regex.sub("(?i)" + "|".join(sorted(words, key=len, reverse=True)), substitute_word, result)
