"""SQuAD: the nested original, and the forms of its `answers`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from patchkit.data.rows import Row
from patchkit.data.table import RawRecord, Table


class UnanswerableQuestion(Exception):
    """A SQuAD 2.0 question that has no answer by design."""


def flatten_squad(table: Table) -> Table:
    """Replace each article or paragraph with a record for each of its questions."""
    if not table.is_typed or not table.records or not _find_children(table.records[0][1]):
        return table
    return replace(table, records=[flat for location, record in table.records for flat in _flatten(location, record)])


def _flatten(location: str, record: Any) -> Iterator[RawRecord]:
    key = _find_children(record)
    if key is None:
        yield location, record
        return
    inherited = {name: value for name, value in record.items() if name != key}
    unit = {"data": "article", "paragraphs": "paragraph", "qas": "question"}[key]
    for number, child in enumerate(record[key] or [{}], 1):
        yield from _flatten(f"{location}, {unit} {number}", inherited | child)


def _find_children(record: Any) -> str | None:
    """Return the key of the list of articles, paragraphs or questions in `record`."""
    match record:
        case {"qas": list(children)}:
            key = "qas"
        case {"paragraphs": [{"qas": _}, *_] as children}:
            key = "paragraphs"
        case {"data": [{"paragraphs": _}, *_] as children}:
            key = "data"
        case _:
            return None
    return key if all(isinstance(child, dict) for child in children) else None


def read_squad_answers(row: Row) -> tuple[str, ...] | None:
    """Return the distinct answers, which may be none, or None if `row` is not in SQuAD's layout."""
    if row.get_column_name("answer") != "answers":
        return None
    if "answer" not in row.values:
        return () if "context" in row.values and row.context.table.is_typed else None
    match row.peek_structure("answer"):
        case {"text": list(texts)}:
            pass
        case [*answers] if answers and all(isinstance(answer, dict) and "text" in answer for answer in answers):
            texts = [answer["text"] for answer in answers]
        case _:
            return None
    row.mark_read("answer")
    row.context.report.add_fact("Layout", "SQuAD")
    return tuple(dict.fromkeys(filter(None, (row.format_value(text, "answer") for text in texts))))
