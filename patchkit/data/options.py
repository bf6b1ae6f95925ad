"""Multiple-choice layouts: the options, and an answer that is an option's text, label or index."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from patchkit.data.lists import peek_list
from patchkit.data.rows import AnswerKey, Row

MAX_OPTIONS = len(ascii_uppercase)
ANSWER_NOT_AN_OPTION = (
    "the answer must name one of the options, in the same way in every record: by its text, its letter or its index, "
    "which starts at 0"
)
# The interpretations of an answer.
_TEXT = "text"
_LABEL = "a label"
_INDEX = "an index from 0"
_KEY_FIELDS = ("answer_key", "answer_index", "label")
_KEY = re.compile(r"\(?([A-Za-z]|-?\d{1,2})(?:\.0|[.)])?")


def read_options(row: Row) -> tuple[str, ...]:
    """Return the text of each option, or () if the row has none."""
    if not _has_options(row):
        return ()
    row.mark_read("options", *row.columns.option_fields.values())
    texts = row.answer_key.options if row.answer_key else _parse_options(row)[1]
    return tuple(filter(None, texts))


def fold_answer(answer: str) -> str:
    """Return the form in which an answer is compared with options."""
    return answer.casefold().rstrip(".")


def resolve_answer_keys(rows: Sequence[Row], needs_answer: Callable[[Row], bool]) -> None:
    """Set `answer_key` in the rows that need their answer, if it is a label or an index.

    One row may allow several interpretations, as with the answer 1 and the options 1 to 4. So rows that have the same
    columns get the one interpretation that fits all of them.
    """
    groups: defaultdict[tuple[str, ...], _RowGroup] = defaultdict(lambda: _RowGroup([], []))
    for row in rows:
        try:
            _flatten_stem(row)
            if not _has_options(row) or not needs_answer(row):
                continue
            field = row.find_field("answer", "correct", *_KEY_FIELDS)
            if field:
                groups[field, *row.columns.option_fields].add_row(row, field)
        except ValueError as error:
            raise row.create_error(error) from None
    for group in groups.values():
        interpretation = group.choose_interpretation()
        rows[0].context.report.add_fact("Layout", f"multiple choice with the answer as {interpretation}")
        if interpretation != _TEXT:
            for candidate in group.candidates:
                candidate.row.answer_key = AnswerKey(
                    candidate.field, candidate.texts, candidate.indices[interpretation]
                )


@dataclass(slots=True, repr=False)
class _Candidate:
    """A row whose answer resembles a key. `indices` has the option that it names under each valid interpretation."""

    row: Row
    field: str
    texts: tuple[str, ...]
    indices: dict[str, int]


@dataclass(repr=False)
class _RowGroup:
    """Rows with the same answer and option columns. Each record kind itself checks the answers of `text_rows`."""

    candidates: list[_Candidate]
    text_rows: list[Row]

    def add_row(self, row: Row, field: str) -> None:
        value = row.values[field]
        answer = "" if isinstance(value, list | dict) else row.format_value(value, field)
        match = _KEY.fullmatch(answer)
        if not match and field not in _KEY_FIELDS:
            self.text_rows.append(row)
            return
        labels, texts = _parse_options(row)
        indices = {}
        folded_answer = fold_answer(answer)
        folded_texts = list(map(fold_answer, texts))
        if field not in _KEY_FIELDS and folded_answer in folded_texts:
            indices[_TEXT] = folded_texts.index(folded_answer)
        key = (match[1] if match else answer).upper()
        if key in labels:
            if texts[labels.index(key)]:
                indices[_LABEL] = labels.index(key)
        elif key.isdecimal() and int(key) < len(texts) and texts[int(key)] and not any(map(str.isdecimal, labels)):
            indices[_INDEX] = int(key)
        self.candidates.append(_Candidate(row, field, texts, indices))

    def choose_interpretation(self) -> str:
        counts = Counter({_TEXT: len(self.text_rows)})
        counts.update(interpretation for candidate in self.candidates for interpretation in candidate.indices)
        interpretation = max(counts, key=counts.__getitem__)
        inconsistent_rows = [candidate.row for candidate in self.candidates if interpretation not in candidate.indices]
        if interpretation == _TEXT:
            inconsistent_rows = [
                row for row in inconsistent_rows if "wrong" not in row.values
            ]  # `wrong` makes the options redundant.
        else:
            inconsistent_rows += self.text_rows
        if inconsistent_rows:
            raise inconsistent_rows[0].create_error(ANSWER_NOT_AN_OPTION)
        for key_interpretation in (_LABEL, _INDEX):
            if not self.text_rows and counts[_TEXT] == counts[key_interpretation] == len(self.candidates):
                return _break_tie(self.candidates, key_interpretation)
        return interpretation


def _break_tie(candidates: list[_Candidate], key_interpretation: str) -> str:
    """Choose between text and `key_interpretation`, which both fit every row, by the layout's conventions."""
    conflicts = (
        candidate for candidate in candidates if candidate.indices[_TEXT] != candidate.indices[key_interpretation]
    )
    conflict = next(conflicts, None)
    if conflict is None:
        return _TEXT
    row = conflict.row
    if row.columns.option_fields:
        if key_interpretation == _LABEL:
            return _LABEL
    else:
        options = row.peek_structure("options")
        is_named_choices = row.get_column_name("options") == "choices"
        is_number_among_strings = not isinstance(row.values[conflict.field], str) and (
            isinstance(options, list) and all(isinstance(option, str) for option in options)
        )
        if is_number_among_strings and is_named_choices:
            return key_interpretation  # MMLU and WMDP on the Hub.
        # A table that pandas wrote from those has lost the types.
        is_exported = is_named_choices and isinstance(options, list) and not row.context.table.is_typed
        if not is_number_among_strings and not is_exported:
            return _TEXT
    raise row.create_error(
        f"the answer could be an option's text or {key_interpretation}. Rename its column to answer_key if it is not "
        "the text. Otherwise list the other options in a column named wrong, and remove the options"
    )


def _has_options(row: Row) -> bool:
    return "options" in row.values or not row.values.keys().isdisjoint(row.columns.option_fields.values())


def _flatten_stem(row: Row) -> None:
    """ARC's own files nest the choices in the question."""
    question = row.values.get("question")
    if isinstance(question, dict) and {"stem", "choices"} <= question.keys():
        if not _are_labeled(question["choices"]):
            raise ValueError("each choice needs a text and a label")
        row.values.update(question=question["stem"], options=question["choices"])


def _are_labeled(options: Any) -> bool:
    return isinstance(options, list) and all(
        isinstance(option, dict) and {"text", "label"} <= option.keys() for option in options
    )


def _parse_options(row: Row) -> tuple[Sequence[str], tuple[str, ...]]:
    """Return the labels and the texts. Empty options stay, so that the others keep their indices."""
    option_fields = row.columns.option_fields
    if option_fields:
        texts = [row.format_value(row.values.get(field, ""), field) for field in option_fields.values()]
        return list(option_fields), tuple(texts)
    options = row.peek_structure("options")
    match options:
        case {"text": list(texts), "label": list(labels)} if len(texts) == len(labels):
            pass
        case dict():
            labels = list(options)
            texts = list(options.values())
        case list() if _are_labeled(options):
            labels = [option["label"] for option in options]
            texts = [option["text"] for option in options]
        case _:
            texts = peek_list(row, "options")
            return list(ascii_uppercase[: len(texts)]), tuple(texts)
    return (
        [row.format_value(label, "options").upper() for label in labels],
        tuple(row.format_value(text, "options") for text in texts),
    )
