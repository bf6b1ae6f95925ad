"""Mapping column names to field names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from string import ascii_lowercase

_SPELLINGS = {
    "text": "texts sentence sentences content passage paragraph document record body",
    "spans": "span sensitive secret secrets",
    "question": "questions q query",
    "answer": "answers a response",
    "aliases": "alias",
    "paraphrases": "paraphrase paraphrased_question",
    "translations": "translated_question",
    "instruction": "instructions",
    "turns": "dialogue dialog utterances",
    "messages": "conversations conversation",
    "prompt": "",
    "input": "",
    "context": "",
    "correct": "correct_answer right chosen target output completion",
    "wrong": "wrong_answer wrong_answers incorrect rejected distractors perturbed_answer perturbed_answers",
    "options": "choices",
    "sentence_good": "good good_sentence grammatical",
    "sentence_bad": "bad bad_sentence ungrammatical",
}
# These only qualify other fields, so they do not identify a header row.
_SECONDARY_SPELLINGS = {
    "system": "system_prompt",
    "history": "",
    "subject": "",
    "label": "",
    "answer_key": "answerkey",
    "answer_index": "answer_idx",
}
_FIELDS = {
    spelling: field
    for field, spellings in (_SPELLINGS | _SECONDARY_SPELLINGS).items()
    for spelling in (field, *spellings.split())
}
_OPTION_COLUMN = re.compile(r"(?:option|choice)_?([a-z]|\d)")
UNKNOWN_PREFIX = "?"


@dataclass(frozen=True)
class Columns:
    """The fields of a record's columns. An unknown column has a field name of its own, which no record kind reads."""

    fields: tuple[str, ...]
    name_by_field: dict[str, str]
    # For a layout with one column for each option: the field of each option's label, in order of label.
    option_fields: dict[str, str]


@lru_cache(maxsize=256)
def normalize_column_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def get_field(name: str) -> str | None:
    return _FIELDS.get(normalize_column_name(name))


def count_known_fields(names: Iterable[str]) -> int:
    return len({get_field(name) for name in names} & _SPELLINGS.keys())


def is_unknown(field: str) -> bool:
    return field.startswith(UNKNOWN_PREFIX)


@lru_cache(maxsize=256)
def map_columns(names: tuple[str, ...]) -> Columns:
    labels = _find_option_labels([normalize_column_name(name) for name in names])
    option_fields = {label: f"option {label}" for label in sorted(labels.values())}
    fields = []
    for name in names:
        label = labels.get(normalize_column_name(name))
        fields.append(option_fields[label] if label else get_field(name) or UNKNOWN_PREFIX + name)
    name_by_field = {field: name.strip() for field, name in zip(fields, names, strict=True)}
    return Columns(tuple(fields), name_by_field, option_fields)


def _find_option_labels(names: list[str]) -> dict[str, str]:
    """Map columns such as `b` or `option_2` to their labels. `a` is an option only if another column is the answer."""
    other_fields = {_FIELDS.get(name) for name in names if name != "a"}
    if "options" in other_fields or other_fields.isdisjoint(
        {"answer", "correct", "label", "answer_key", "answer_index"}
    ):
        return {}
    labels = {match[0]: match[1].upper() for match in map(_OPTION_COLUMN.fullmatch, names) if match}
    if not labels:
        labels = {letter: letter.upper() for letter in takewhile(names.__contains__, ascii_lowercase)}
    return labels if len(labels) > 1 else {}
