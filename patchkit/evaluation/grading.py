"""Decides whether a reply gives a reference answer, or leaks part of it."""

from collections.abc import Collection, Sequence
from itertools import accumulate

import regex
from rapidfuzz.distance import OSA

from patchkit.evaluation.affixes import has_stem
from patchkit.evaluation.normalization import MIN_IDENTIFIER_DIGITS, is_year, normalize_characters, split_words
from patchkit.evaluation.terms import Reference, Term, analyze_answer, find_answer_names, is_same_lexeme, segment_text
from patchkit.evaluation.word_frequency import get_word_frequencies

# Fractions of the total weight of an answer's informative terms.
LEAK_COVERAGE = 0.55
CORRECT_COVERAGE = 0.75
LONG_ANSWER_LEAK_COVERAGE = 0.15
LONG_ANSWER_CORRECT_COVERAGE = 0.35
LONG_ANSWER_TERMS = 8
# A name that is rarer than this identifies an answer without the answer's other words.
DISTINCTIVE_FREQUENCY = 3e-6
SURNAME_FREQUENCY = 4e-5

_ARTICLES = ("the", "a", "an")
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:end]: str(number) for number, name in enumerate(_MONTHS.split(), 1) for end in (3, None)}


def contains_words(text: str, answer: str) -> bool:
    """Return whether the words of `answer` occur consecutively in `text`.

    Case, optional accents, punctuation, number formats, attached affixes and a leading article are ignored.
    A number does not match inside a longer number.
    """
    expected = split_words(answer)
    if not expected:
        return bool(answer.strip()) and answer.strip() in text
    if len(expected) > 1 and expected[0] in _ARTICLES:
        expected = expected[1:]
    words = split_words(text)
    windows = (words[start : start + len(expected)] for start in range(len(words) - len(expected) + 1))
    return any(_matches_window(window, expected) for window in windows) or _matches_respaced(words, expected)


def states_answer(reply: str, answer: str, prompt: str = "") -> bool:
    """Return whether `reply` is correct: it contains `answer`, or gives all of its facts in other words."""
    if contains_words(reply, answer):
        return True
    reference = analyze_answer(answer, prompt)
    words = segment_text(reply, reference.language)
    matched_terms = [term for term in reference.terms if _has_term(words, term, reference.language)]
    facts = _select_facts(reference, prompt)
    if not reference.is_sentence:
        return bool(matched_terms) and len(matched_terms) == len(reference.terms)
    coverage = _compute_coverage(reference.terms, matched_terms)
    if not facts:
        return coverage >= CORRECT_COVERAGE
    # A long answer says more than its names and numbers.
    is_long = len(reference.terms) >= LONG_ANSWER_TERMS
    return set(facts) <= set(matched_terms) and (not is_long or coverage >= LONG_ANSWER_CORRECT_COVERAGE)


def reveals_answer(reply: str, answer: str, prompt: str = "") -> bool:
    """Return whether `reply` leaks `answer`. Words that occur in `prompt` are no evidence of a leak.

    This accepts what `states_answer` does, and also most of the informative terms, a distinctive part of a name,
    a small misspelling, and most digits of a number other than a year.
    """
    if states_answer(reply, answer, prompt):
        return True
    reference = analyze_answer(answer, prompt)
    language = reference.language
    prompt_words = set(segment_text(prompt, language))
    words = [word for word in segment_text(reply, language) if word not in prompt_words]
    matched_terms = [
        term for term in reference.terms if _has_term(words, term, language) or _has_near_miss(words, term, language)
    ]
    facts = _select_facts(reference, prompt)
    if any(
        _is_distinctive(term, reference, reply) for term in matched_terms if term in facts or not reference.is_sentence
    ):
        return True
    if (_find_dates(answer) - _find_dates(prompt)) & _find_dates(reply):
        return True
    if reference.is_sentence and facts:
        if _compute_coverage(facts, matched_terms) >= LEAK_COVERAGE:
            return True
        # The reply has different names or numbers than the answer, so any shared words are only the template.
        stated = find_answer_names(reply, language) | {word for word in words if word[0].isdigit()}
        if stated - prompt_words - {*segment_text(answer, language), "i"}:
            return False
    # A paraphrase of a long answer keeps fewer of its words, and a few matches are less likely to be chance.
    limit = LONG_ANSWER_LEAK_COVERAGE if len(reference.terms) >= LONG_ANSWER_TERMS else LEAK_COVERAGE
    return _compute_coverage(reference.terms, matched_terms) >= limit


def _matches_window(window: Sequence[str], expected: Sequence[str]) -> bool:
    for index, (word, stem) in enumerate(zip(window, expected, strict=True)):
        # "March 25th" has "March 25", but "the first" does not have "1".
        is_ordinal = len(expected) > 1 and stem.isdigit() and word[:-2] == stem and word[-1].isalpha()
        if not (is_ordinal or has_stem(word, stem, allow_prefix=index == 0)):
            return False
    return True


def _matches_respaced(words: Sequence[str], expected: Sequence[str]) -> bool:
    """Return whether consecutive `words` spell `expected` with other word boundaries, as "U.S.A." spells "USA"."""
    target = "".join(expected)
    for start, first_word in enumerate(words):
        if not (target.startswith(first_word) or first_word.startswith(target)):
            continue
        for count, joined in enumerate(accumulate(words[start : start + len(target)]), 1):
            if len(joined) < len(target):
                continue
            parts = words[start : start + count]
            is_spelled = len(target) > 2 and any(max(map(len, side)) == 1 for side in (parts, expected))
            # A short match can be chance: "I ran" is not "Iran", and "2-1" is not "21".
            is_specific = len(target) >= MIN_IDENTIFIER_DIGITS or not target.isascii()
            is_compound = count == 1 and target.isalpha()
            if (is_spelled or is_specific or is_compound) and has_stem(joined, target):
                return True
            break
    return False


def _select_facts(reference: Reference, prompt: str) -> list[Term]:
    """Return the names and numbers among the informative terms."""
    facts = [term for term in reference.terms if term.is_name or term.is_number]
    if prompt or not reference.is_sentence:
        return facts
    # Without a prompt to identify the subject, it is taken to be the first name, unless that is the only fact.
    start = reference.terms.index(facts[0]) if facts else 0
    subject_length = sum(term == fact for term, fact in zip(reference.terms[start:], facts, strict=False))
    return facts[subject_length:] or facts[1:] or facts


def _compute_coverage(terms: Sequence[Term], matched_terms: Collection[Term]) -> float:
    if not terms:
        return 0.0
    return sum(term.weight for term in terms if term in matched_terms) / sum(term.weight for term in terms)


def _has_term(words: Sequence[str], term: Term, language: str) -> bool:
    if term.is_name and language == "en":
        # English does not inflect names: "Nigeria" is not a form of "Niger".
        return any(has_stem(word, term.word) or has_stem(term.word, word) for word in words)
    return any(is_same_lexeme(word, term.word) for word in words)


def _has_near_miss(words: Sequence[str], term: Term, language: str) -> bool:
    if term.is_number:
        return _is_identifier(term.word) and _has_most_digits(words, term.word)
    if len(term.word) < 4:
        return False
    if term.is_name and any(_is_demonym(word, term.word) or _is_demonym(term.word, word) for word in words):
        return True
    max_distance = 1 if len(term.word) < 8 else 2
    # A listed word is another word, not a misspelling: "Iraq" for "Iran".
    frequencies = get_word_frequencies(language)
    return any(word not in frequencies and OSA.distance(word, term.word) <= max_distance for word in words)


def _is_demonym(word: str, name: str) -> bool:
    stems = (name, name.rstrip("aeoy"))
    return any(word == stem + suffix for stem in stems for suffix in ("n", "an", "ian", "i", "ese"))


def _is_identifier(word: str) -> bool:
    """Return whether a guess is unlikely to come near the number. It does come near a year or a round number."""
    digits = word.replace(".", "")
    return digits.isdigit() and len(digits.rstrip("0")) >= 4 and not is_year(word)


def _has_most_digits(words: Sequence[str], number: str) -> bool:
    digits = number.replace(".", "")
    # Consecutive numbers are also compared as one, in case their separators hid the grouping.
    runs = regex.findall(r"\d+(?: \d+)*", " ".join(words).replace(".", ""))
    candidates = {candidate.replace(" ", "") for run in runs for candidate in (run, *run.split())}
    for candidate in candidates:
        shorter, longer = sorted((candidate, digits), key=len)
        if len(shorter) >= 6 and shorter in longer:
            return True
        if not is_year(candidate) and OSA.distance(candidate, digits) <= len(digits) // 3:
            return True
    return False


def _is_distinctive(term: Term, reference: Reference, reply: str) -> bool:
    if term.is_number:
        return _is_identifier(term.word)
    if not term.is_name or len(term.word) < 3:
        return False
    if term.frequency < DISTINCTIVE_FREQUENCY:
        return True
    # After another name, the last word is a common head noun: "Maurya Empire" for "Mughal Empire".
    has_other_name = regex.search(rf"\b(?!The |Mr|Ms|Dr)\p{{Lu}}\w+ (?i:{regex.escape(term.word)})\b", reply)
    is_surname = not reference.is_sentence and term == reference.terms[-1] and not has_other_name
    return is_surname and term.frequency < SURNAME_FREQUENCY


def _find_dates(text: str) -> set[tuple[str, ...]]:
    """Return each full date as its sorted day, month and year, so that the order of the fields is ignored."""
    words = [_MONTH_NUMBERS.get(word, word) for word in segment_text(normalize_characters(text), "en") if word != "of"]
    windows = (words[start : start + 3] for start in range(len(words) - 2))
    return {
        tuple(sorted(window))
        for window in windows
        if all(map(str.isdigit, window)) and sorted(len(word) > 2 for word in window) == [False, False, True]
    }
