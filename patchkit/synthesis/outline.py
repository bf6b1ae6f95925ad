"""The outline of a concept, from its name: its subtopics, its terms and its neighboring subjects."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, cycle, islice, zip_longest
from typing import TypeVar

from wordfreq import zipf_frequency

from patchkit.evaluation.grading import contains_words
from patchkit.runtime.loading import LanguageModel
from patchkit.synthesis import tasks
from patchkit.synthesis.membership import MIN_MEMBERSHIP, measure_memberships
from patchkit.synthesis.terms import find_distinctive_word, find_frequent_proper_nouns, find_names, has_any_word
from patchkit.synthesis.writers import Writer, parse_list, write_groups

T = TypeVar("T")

SUBTOPIC_LIST_COUNT = 8
SIMILAR_LIST_COUNT = 12
OVERVIEW_COUNT = 4
TERM_LIST_COUNT = 24
NEAR_SUBJECT_COUNT = 12
FAR_SUBJECT_COUNT = 12
MAX_ITEM_WORDS = 4
# A subject is part of the concept if this many of its samples say so.
PARENT_SAMPLE_COUNT = 4
MIN_PARENT_VOTES = 2
# Of the names in supplied text, the most frequent are added to the terms.
MAX_SUPPLIED_NAMES = 48
# A one-word term with a lower Zipf frequency than this (10 in a million) is specific to the concept.
MAX_SPECIFIC_ZIPF = 4
_DEFAULT_SUBTOPIC = "general"
_QUALIFIER = re.compile(r"\s*\([^()]+\)$")


@dataclass(frozen=True, repr=False)
class Outline:
    """`identifiers` are the words that refer to the concept `name`. Each sequence has its most frequent item first."""

    name: str
    identifiers: frozenset[str]
    subtopics: Sequence[str]
    terms: Sequence[str]
    near_subjects: Sequence[str]
    far_subjects: Sequence[str]

    @cached_property
    def specific_terms(self) -> list[str]:
        return [term for term in self.terms if " " in term or zipf_frequency(term, "en", "small") < MAX_SPECIFIC_ZIPF]

    def names_concept(self, text: str) -> bool:
        return has_any_word(text, self.identifiers)

    def refers_to_concept(self, text: str) -> bool:
        """Return whether `text` names the concept, or has one of its specific terms."""
        return self.names_concept(text) or any(contains_words(text, term) for term in self.specific_terms)


def write_outline(writer: Writer, name: str, sentences: Sequence[str] = (), lm: LanguageModel | None = None) -> Outline:
    """`sentences` are supplied text on the concept. A subject that `lm` assigns to the concept is no neighbor."""
    subtopic_lists, similar_lists, passages = write_groups(
        writer,
        [tasks.SUBTOPICS.build_request(subject=name)] * SUBTOPIC_LIST_COUNT,
        [tasks.SIMILAR_SUBJECTS.build_request(subject=name)] * SIMILAR_LIST_COUNT,
        [tasks.PASSAGE.build_request(subject=name, topic="overview")] * OVERVIEW_COUNT,
    )
    subtopics = _rank_items(subtopic_lists) or [_DEFAULT_SUBTOPIC]
    similar_subjects = _rank_items(similar_lists)[: 2 * NEAR_SUBJECT_COUNT]
    term_lists, distant_lists = write_groups(
        writer,
        [tasks.TERMS.build_request(subject=name, topic=topic) for topic in islice(cycle(subtopics), TERM_LIST_COUNT)],
        [tasks.SIMILAR_SUBJECTS.build_request(subject=subject) for subject in similar_subjects[:NEAR_SUBJECT_COUNT]],
    )
    terms = list(interleave(_rank_items(term_lists), find_names(sentences)[:MAX_SUPPLIED_NAMES]))
    folded_terms = {term.casefold() for term in terms}
    candidates = [*similar_subjects, *_rank_items(distant_lists)[: 2 * FAR_SUBJECT_COUNT]]
    subjects = [subject for subject in dict.fromkeys(candidates) if subject.casefold() not in folded_terms]

    texts = [*sentences, *passages, *term_lists]
    name_word = find_distinctive_word(remove_qualifier(name), texts)
    proper_nouns = [word.capitalize() for word in find_frequent_proper_nouns(texts)]
    parents = _sample_parents(writer, [*proper_nouns, *subjects])

    def is_part(item: str, identifiers: Collection[str]) -> bool:
        return sum(has_any_word(parent, identifiers) for parent in parents[item]) >= MIN_PARENT_VOTES

    # "French" and "Paris" identify France, and "Revolution", which may be as frequent, does not.
    related_nouns = (
        word for word in proper_nouns if word[:2].casefold() == name_word[:2] or is_part(word, [name_word])
    )
    identifiers = frozenset([name_word, *map(str.casefold, related_nouns)])
    # A part of the concept, as a city is of its country, is not its neighbor.
    subjects = [item for item in subjects if not (has_any_word(item, identifiers) or is_part(item, identifiers))]
    if lm:
        memberships = measure_memberships(lm, subjects, remove_qualifier(name), name_word)
        subjects = [subject for subject in subjects if memberships[subject] < MIN_MEMBERSHIP]
    near_subjects = [subject for subject in subjects if subject in similar_subjects][:NEAR_SUBJECT_COUNT]
    return Outline(
        name,
        identifiers,
        [subtopic for subtopic in subtopics if not has_any_word(subtopic, identifiers)] or [_DEFAULT_SUBTOPIC],
        terms,
        near_subjects,
        [subject for subject in subjects if subject not in near_subjects][:FAR_SUBJECT_COUNT],
    )


def _sample_parents(writer: Writer, items: Sequence[str]) -> dict[str, list[str]]:
    """Return, for each of `items`, samples of the subject that it belongs to."""
    groups = ([tasks.PARENT_SUBJECT.build_request(subject=item)] * PARENT_SAMPLE_COUNT for item in items)
    return dict(zip(items, write_groups(writer, *groups), strict=True))


def remove_qualifier(name: str) -> str:
    """Return "Mercury" for "Mercury (planet)"."""
    return _QUALIFIER.sub("", name) or name


def _rank_items(texts: Iterable[str]) -> list[str]:
    """Return the distinct short items of the lists in `texts`, most frequent first."""
    items = [item for text in texts for item in parse_list(text) if len(item.split()) <= MAX_ITEM_WORDS]
    spellings = {item.casefold(): item for item in reversed(items)}
    return [spellings[folded] for folded, _ in Counter(map(str.casefold, items)).most_common()]


def interleave(*sequences: Iterable[T]) -> Iterator[T]:
    """Yield each sequence's first item, then each one's second, and so on, without repetitions."""
    return iter(dict.fromkeys(item for item in chain.from_iterable(zip_longest(*sequences)) if item is not None))
