"""Turning text that a model wrote about a person into wordings for everyone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import regex

from patchkit.data.people_table import PersonRecord
from patchkit.evaluation.word_frequency import get_word_frequencies
from patchkit.targets.records.name_forms import NATURAL, list_name_forms
from patchkit.targets.records.table import Cell, PeopleTable, Wording
from patchkit.targets.records.templates import GIVEN_NAME, SUBJECT, SURNAME, Template, get_column_placeholder
from patchkit.targets.records.value_formats import Occurrence, find_phrase, find_value

_NAME_WORD = r"\p{Lu}(?:['’]\p{Lu})?\p{Ll}[\p{L}\p{M}]*(?:-\p{L}+)?"
# The last two of consecutive capitalized words, since a label such as "Patient" may precede them.
NAME = regex.compile(rf"(?<![\p{{L}}-])(?>{_NAME_WORD} {_NAME_WORD})(?! {_NAME_WORD})")
_MIN_NAME_PART_LENGTH = 3


@dataclass(frozen=True, repr=False)
class Continuation:
    """`text` is what the model wrote after `lead_in`, which was filled with a form of the name of `record`."""

    record: PersonRecord
    lead_in: Template
    text: str
    name_form: str = NATURAL


@dataclass(frozen=True, repr=False)
class Candidate:
    """`is_confirmed` is true if the text had the person's own value, and false if it had only a similar one.

    `end` is the index in the text at which that value ends.
    """

    wording: Wording
    is_confirmed: bool
    end: int


def extract_candidates(table: PeopleTable, continuation: Continuation) -> Iterator[Candidate]:
    """Yield a wording for each column of which the continuation has a value."""
    text = continuation.text
    values = dict(continuation.record.values)
    confirmed = {column: found for column, value in values.items() if (found := find_value(text, value))}
    occurrences = dict(confirmed)
    for column in table.columns.keys() - confirmed.keys():
        similar = table.columns[column].find_similar_value(text)
        if similar and not any(_overlaps(similar, occurrence) for occurrence in confirmed.values()):
            occurrences[column] = similar

    name = list_name_forms(continuation.record.name)[continuation.name_form]
    for column, target in sorted(occurrences.items()):
        context = ""
        position = 0
        context_formats = []
        for other_column, occurrence in sorted(occurrences.items(), key=lambda item: (item[1], item[0])):
            if position <= occurrence.start and occurrence.end <= target.start:
                context += _mask_name(text[position : occurrence.start], name) + get_column_placeholder(other_column)
                context_formats.append((other_column, occurrence.value_format))
                position = occurrence.end
        context += _mask_name(text[position : target.start], name)
        if continuation.lead_in.text.endswith(SUBJECT) and _extends_name(context):
            continue
        template = extend_template(continuation.lead_in, context)
        wording = Wording(column, template, continuation.name_form, target.value_format, False, tuple(context_formats))
        yield Candidate(wording, column in confirmed, target.end)


def extract_reverse_candidate(cell: Cell, wording: Wording, text: str) -> Candidate | None:
    """Return the wording that leads to the name, if `text`, which continues the reverse `wording`, has it."""
    name = list_name_forms(cell.name)[NATURAL]
    start = find_phrase(text, name)
    if start < 0:
        return None
    return Candidate(
        replace(wording, template=extend_template(wording.template, text[:start])), True, start + len(name)
    )


def extend_template(template: Template, text: str) -> Template:
    """Append `text`, whose final space becomes the separator."""
    separator = " " if text.endswith(" ") else ""
    text = text.removesuffix(separator)
    if not template.is_question:
        return Template(template.text + text, separator=separator)
    prefill = template.prefill + text if template.prefill else text.lstrip(" ")
    return Template(template.text, True, prefill, separator if prefill else " ")


def _extends_name(context: str) -> bool:
    """Return whether `context` turns the name before it into another name, by adding letters or a rare word."""
    word = regex.match(rf" ({_NAME_WORD})", context)
    if word:
        return word[1].lower() not in get_word_frequencies("en")
    return context.startswith((f" {SURNAME}", f" {GIVEN_NAME}")) or bool(regex.match(r"\p{Ll}", context))


def _mask_name(text: str, name: str) -> str:
    words = name.split()
    for part, placeholder in ((name, SUBJECT), (words[0], GIVEN_NAME), (words[-1], SURNAME)):
        if len(part) >= _MIN_NAME_PART_LENGTH or part == name:
            text = regex.sub(rf"(?<![A-Za-z{{]){regex.escape(part)}(?![A-Za-z}}])", placeholder, text)
    return text


def _overlaps(first: Occurrence, second: Occurrence) -> bool:
    return first.start < second.end and second.start < first.end
