"""A record as named fields. A row tracks which of its fields are read, so that the others can be reported."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from typing import Any

from patchkit.data.columns import UNKNOWN_PREFIX, Columns, map_columns, normalize_column_name
from patchkit.data.literals import parse_literal
from patchkit.data.report import ReadReport
from patchkit.data.table import Table
from patchkit.errors import InvalidInput

_SURROGATE = re.compile("[\ud800-\udfff]")
_UNNAMED_VALUE = Columns(("text",), {}, {})


class MissingField(ValueError):
    def __init__(self, field: str) -> None:
        super().__init__(f"the field {field} is missing or empty")


@dataclass(frozen=True)
class RowContext:
    """What the rows of one table share. Unless `keeps_nbsp`, non-breaking spaces are read as spaces."""

    table: Table
    report: ReadReport
    keeps_nbsp: bool


class Row:
    """`values` has the fields that are not blank. Its methods raise `ValueError` for a value of the wrong type."""

    __slots__ = ("answer_key", "columns", "context", "location", "read_fields", "values")

    def __init__(self, context: RowContext, location: str, columns: Columns, values: dict[str, Any]) -> None:
        self.context = context
        self.location = location
        self.columns = columns
        self.values = values
        self.read_fields: tuple[str, ...] = ()
        # Set by `resolve_answer_keys` if the answer is a letter or an index.
        self.answer_key: AnswerKey | None = None

    def find_field(self, *fields: str) -> str | None:
        """Return the first of `fields` that has a value."""
        for field in fields:
            if field in self.values:
                return field
        return None

    def require_field(self, *fields: str) -> str:
        field = self.find_field(*fields)
        if field is None:
            raise MissingField(fields[0])
        return field

    def get_column_name(self, field: str) -> str:
        """Return the normalized name of the column that holds `field`."""
        return normalize_column_name(self.columns.name_by_field.get(field, field))

    def get_column_label(self, field: str) -> str:
        """Return the name of the column that holds `field`, as the file spells it."""
        return self.columns.name_by_field.get(field, field.removeprefix(UNKNOWN_PREFIX))

    def add_nested_field(self, field: str, key: str, value: Any) -> None:
        """Record an unknown member of a value in `field`, so that it is treated as an unknown column."""
        self.values[f"{UNKNOWN_PREFIX}{self.get_column_label(field)}.{key}"] = value

    def list_unread_fields(self) -> list[str]:
        return [field for field in self.values if field not in self.read_fields]

    def peek_structure(self, field: str) -> Any:
        """Return the value with a list or dict in a text cell parsed, without marking the field as read."""
        value = self.values[field]
        is_bracketed = isinstance(value, str) and value.rstrip().endswith(("]", "}", ")"))
        return parse_literal(value) if is_bracketed else value

    def mark_read(self, *fields: str) -> None:
        self.read_fields += fields

    def read_text(self, field: str) -> str:
        if field not in self.values:
            raise MissingField(field)
        self.read_fields += (field,)
        return self.format_value(self.values[field], field)

    def format_value(self, value: Any, field: str) -> str:
        if isinstance(value, str):
            if value.isascii():
                return value.strip()
            if _SURROGATE.search(value):
                raise ValueError(f"{field} holds half of a Unicode surrogate pair")
            return (value if self.context.keeps_nbsp else value.replace("\xa0", " ")).strip()
        if isinstance(value, float) and value.is_integer():
            return str(int(value))
        if isinstance(value, int | float | date):
            return str(value)
        if isinstance(value, list) and not self.columns.name_by_field:
            raise ValueError('the record is a list without column names. Use objects, as orient="records" does')
        raise ValueError(f"{field} must be text or a number")

    def create_error(self, message: object) -> InvalidInput:
        return InvalidInput(f"{self.context.table.path}, {self.location}: {message}.")


@dataclass(slots=True, repr=False)
class AnswerKey:
    """The answer is `options[index]`, and was given by `field` as an option's label or index."""

    field: str
    options: tuple[str, ...]
    index: int


def iterate_rows(context: RowContext) -> Iterator[Row]:
    """Yield the table's records that are not blank."""
    for location, record in context.table.records:
        if not isinstance(record, dict):
            if not is_blank(record):
                yield Row(context, location, _UNNAMED_VALUE, {"text": record})
            continue
        columns = map_columns(tuple(record))
        pairs = [pair for pair in zip(columns.fields, record.values(), strict=True) if not is_blank(pair[1])]
        row = Row(context, location, columns, dict(pairs))
        if len(row.values) < len(pairs):
            for field, value in pairs:
                if row.values[field] != value:
                    raise row.create_error(f"two fields mean {field}. Merge them, or rename one")
        if pairs:
            yield row


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, dict):
        return all(map(is_blank, value.values()))
    return value is None or value == [] or value != value  # Parquet has NaN for a missing number.
