"""The particles, case endings and clitics that languages attach to a word without a space."""

from functools import lru_cache

import regex

from patchkit.evaluation.word_frequency import get_word_frequencies

_KOREAN_SUFFIX = (
    "(?:특별시|광역시|[시군구도씨님들])?"
    "(?:에서|에게|한테|께서|으로|부터|까지|처럼|보다|마다|조차|밖에|[은는이가을를의에와과로도만랑나고께서써뿐])*"
    # The copula and the light verbs conjugate, so any ending may follow them.
    r"(?:[이입였예인일임라란하합했한해되됩됐]\p{Hangul}*|[요야다며죠])?"
)
# Patterns are in normalized spelling: no accents, and no Hebrew final letters.
_TURKISH_SUFFIX = "(?:l[ae]r[iu]?)?(?:n?[dt][ae](?:n|ki)?|n?[iu]n|y[aeiu]|y?l[ae]|s[iu]|l[iu])?(?:y?[dt][iu]r?)?"
_URALIC_SUFFIX = "ssa|sta|lla|lta|lle|ksi|b[ae]n|n[ae]k|[brt]ol|h[eo]z|v[ae]l"
_ARABIC_PREFIX = "[وف]?(?:[بك]?(?:ال)?|لل?)"
_ARABIC_SUFFIX = "(?:ها|هما?|هن|كم|نا|ات|ون|ين|ان|[هكيا])?"
_HEBREW_PREFIX = "ו?(?:כ?ש)?[בכלמ]?ה?"
_HEBREW_SUFFIX = "(?:ימ|ות)?"
_DEVANAGARI_SUFFIX = "(?:ने|को|से|में|का|की|के|पर|जी|ला|चा|ची|चे|च्या|हून|मध्ये|मा|ले|बाट|लाई)?"
_OTHER_INDIC = regex.compile(r"[\u0980-\u0dff]{4,}")


def has_stem(word: str, stem: str, *, allow_prefix: bool = True, allow_suffix: bool = True) -> bool:
    """Return whether the normalized `word` is `stem`, with or without attached affixes."""
    if word == stem:
        return True
    # Most pairs are rejected here, without compiling a pattern.
    if len(word) < len(stem.removeprefix("ال")) or stem.removeprefix("ال")[:-1] not in word:
        return False
    match = _compile_pattern(stem).fullmatch(word)
    if not match or (match["prefix"] and not allow_prefix) or (match["suffix"] and not allow_suffix):
        return False
    # "Canada" is not "Cana" with a Turkish case ending.
    return not match.groupdict().get("case") or word not in get_word_frequencies("en")


@lru_cache(maxsize=4096)
def _compile_pattern(stem: str) -> regex.Pattern[str]:
    prefix = ""
    body = regex.escape(stem)
    suffix = ""
    if regex.match(r"\p{Hangul}", stem):
        suffix = _KOREAN_SUFFIX
    elif regex.match(r"\p{Arabic}{3}", stem):
        prefix = _ARABIC_PREFIX
        # The article is optional, and a final ta marbuta becomes ta before a suffix.
        body = regex.sub("^ال(?=...)", "(?:ال)?", stem).replace("ة", "[ةته]")
        suffix = _ARABIC_SUFFIX
    elif regex.match(r"\p{Hebrew}{3}", stem):
        prefix = _HEBREW_PREFIX
        suffix = _HEBREW_SUFFIX
    elif regex.match(r"\p{Devanagari}{2}", stem):
        suffix = _DEVANAGARI_SUFFIX
    elif _OTHER_INDIC.fullmatch(stem):
        # A suffix starts with a letter. An added vowel sign makes another word.
        suffix = r"(?:\p{L}.*)?"
    elif regex.match(r"\p{Latin}{3}", stem):
        plural = "s|(?<=[sxzo]|[cs]h)es"
        if regex.search("[^aeiou]y$", stem):
            body = f"{body[:-1]}(?:y|ie(?=s$))"
        suffix = f"{plural}|(?P<case>{_URALIC_SUFFIX}|{_TURKISH_SUFFIX})"
    return regex.compile(f"(?P<prefix>{prefix}){body}(?P<suffix>{suffix})")
