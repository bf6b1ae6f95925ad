"""Refusing a table of text records whose unread columns may hold what is to be erased."""

import re
from collections.abc import Sequence

from patchkit.data.columns import is_unknown, normalize_column_name
from patchkit.data.exchanges import PROMPT_FIELDS
from patchkit.data.grid import UNNAMED_COLUMN
from patchkit.data.lists import REPLY_COLUMNS
from patchkit.data.rows import Row
from patchkit.errors import InvalidInput

_FLAGS = frozenset({"0", "1", "0.0", "1.0", "true", "false", "yes", "no", "y", "n", "x"})
_IDENTIFIER = re.compile(r"(?:[A-Za-z]+\.? (?=\S*\d))?[\w./#:-]{1,64}", re.ASCII)
_METADATA_COLUMN = re.compile(r"(.*_)?(id|idx|index)|unnamed\W*_(column_1|0)|__index_level_\d+__")
# These say whom or what a record is about, so their values are often in its text.
_SUBJECT_COLUMN = re.compile("name|person|title|topic|type|kind|category")
_SPAN_COLUMN = re.compile(
    r"((other|more|extra|second|third|additional|\d\w\w)_?)?(spans?|secrets?|sensitive|pii)"
    r"([\W_]*(\d+|[a-z]|two|three|text|values?|data|info|spans?|column_\d+)\)?)?"
)
_CONTENT_COLUMN = re.compile(
    r"(text|content|body|completion|response|output)[\W_]*(\d+|cont(inued|d)?)\)?"
    r"|.*\.(reasoning|reasoning_content|thinking|tool_calls|function_call)"
    r"|(.*_)?(ssn|passport|password|pin|iban|dob|date_of_birth|diagnosis|phone|card_number|api_key)(_number)?"
)
_REPLY_COLUMNS = REPLY_COLUMNS | {"answer"}


def check_omissions(rows: Sequence[Row], texts: Sequence[str]) -> None:
    """Raise `InvalidInput` if reading `rows` as `texts` may have lost private data."""
    incomplete = [(row, text) for row, text in zip(rows, texts, strict=True) if row.list_unread_fields()]
    if not incomplete:
        return
    _check_identifier_column(rows, texts)
    _check_quoting_columns(incomplete)
    for row, text in incomplete:
        for field in row.list_unread_fields():
            _check_unread_field(row, field, text)


def check_flag_column(rows: Sequence[Row]) -> None:
    """Raise `InvalidInput` if a column such as `sensitive` says whether a row is sensitive, and not which part is."""
    marked_rows = [row for row in rows if "spans" in row.values]
    if not marked_rows or marked_rows[0].get_column_name("spans") in ("span", "spans"):
        return
    if all(_is_flag(row.values["spans"]) for row in marked_rows):
        raise marked_rows[0].create_error(
            f"the column {marked_rows[0].get_column_label('spans')} holds flags, and not parts of the text. "
            "Keep only the rows to erase and remove the column or, if these are parts of the text, rename it to spans"
        )


def _check_identifier_column(rows: Sequence[Row], texts: Sequence[str]) -> None:
    """In a table of people, a column such as Record or Document holds an identifier, and the others the data."""
    for row, text in zip(rows, texts, strict=True):
        if "text" not in row.read_fields or not _IDENTIFIER.fullmatch(text):
            return
        # A column that is named text is assumed to hold text, unless it holds only numbers.
        if row.get_column_name("text") == "text" and not text.isdecimal():
            return
    for row in rows:
        names = [row.get_column_label(field) for field in row.list_unread_fields()]
        names = [name for name in names if not _METADATA_COLUMN.fullmatch(normalize_column_name(name))]
        if names:
            raise row.create_error(
                f"the column {row.get_column_label('text')} holds identifiers, so the data in {', '.join(names)} "
                "would not be erased. Put each record, as the model saw it, in one column named text"
            )


def _check_quoting_columns(incomplete: Sequence[tuple[Row, str]]) -> None:
    """Beside spans, an unknown column that always quotes another part of the text may be more spans."""
    first_rows: dict[str, Row] = {}
    other_fields = set()
    for row, text in incomplete:
        if "spans" not in row.values:
            continue
        for field in row.list_unread_fields():
            if field in other_fields:
                continue
            name = normalize_column_name(row.get_column_label(field))
            value = str(row.values[field]).strip()
            is_candidate = (
                is_unknown(field) and not _METADATA_COLUMN.fullmatch(name) and not _SUBJECT_COLUMN.search(name)
            )
            if not is_candidate or len(value) < 2 or value not in text:
                other_fields.add(field)
            elif value not in str(row.values["spans"]):
                first_rows.setdefault(field, row)
    for field, row in first_rows.items():
        if field not in other_fields:
            raise _create_span_error(row, field)


def _create_span_error(row: Row, field: str) -> InvalidInput:
    return row.create_error(
        f"the column {row.get_column_label(field)} may mark more spans, and would be ignored. "
        "Put all spans in one column named spans, with | between them, or remove the column"
    )


def _check_unread_field(row: Row, field: str, text: str) -> None:
    name = row.get_column_label(field)
    normalized_name = normalize_column_name(name)
    value = row.values[field]
    if is_unknown(field):
        is_unnamed = name.startswith(UNNAMED_COLUMN) and not _METADATA_COLUMN.fullmatch(normalized_name)
        is_span = _SPAN_COLUMN.fullmatch(normalized_name) or (is_unnamed and "spans" in row.values)
        if is_span and not _is_flag(value):
            raise _create_span_error(row, field)
        is_content = is_unnamed or bool(_CONTENT_COLUMN.fullmatch(normalized_name))
    else:
        is_content = normalized_name in _REPLY_COLUMNS and not row.find_field(*PROMPT_FIELDS)
    if is_content and not _is_flag(value) and str(value).strip() not in text:
        raise row.create_error(
            f"{name} may hold data to erase that is not in the record's text, and would be ignored. "
            "Add it to the text as the model saw it, or remove it"
        )


def _is_flag(value: object) -> bool:
    return str(value).strip().lower() in _FLAGS
