"""Reading a table of people: one column has the names, and the other columns have their values."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from patchkit.data.decoding import read_text
from patchkit.data.delimited import read_delimited
from patchkit.data.formats import read_tables
from patchkit.data.grid import MAX_TITLE_ROWS, UNNAMED_COLUMN, Header
from patchkit.data.report import ReadReport
from patchkit.data.rows import is_blank
from patchkit.data.table import MissingHeader, Table
from patchkit.errors import InvalidInput

# Column names, as `_get_column_key` returns them.
_FULL_NAME_KEYS = ("name", "fullname", "names")
_GIVEN_NAME_KEYS = ("firstname", "givenname", "forename", "first")
_MIDDLE_NAME_KEYS = ("middlename", "middle")
_SURNAME_KEYS = ("lastname", "familyname", "surname", "last")
_NAME_PART_KEYS = (_GIVEN_NAME_KEYS, _MIDDLE_NAME_KEYS, _SURNAME_KEYS)
# What pandas, R and spreadsheets write for a row index.
_INDEX_COLUMN = re.compile(rf"|index|Unnamed: \d+|__index_level_\d+__|{UNNAMED_COLUMN} 1")
_MISSING_VALUE = re.compile(r"(?i:#?n/a|null|nan|<na>|\\n)|NA|NaT|[-–—?]+")
_TOTAL_ROW_NAME = re.compile(r"(?i)(?:grand |sub)?totals?:?")
_FORMULA_ERROR = re.compile(r"#(?:DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!|#+)")
_DATE_COLUMN = re.compile(r"(?i)(?<![a-z])(?:date|dob|birthdate|birthday)(?![a-z])")
_DATE_SERIAL_NUMBER = re.compile(r"[1-5]\d{4}")
_ROUNDED_NUMBER = re.compile(r"\d(?:[.,]\d+)?[Ee]\+\d\d")
# Excel's two ways to mark a cell as text, and pandas' way to write an integer in a column with blank cells.
_WRAPPED_VALUE = re.compile(r"=\"(.*)\"|'([\d+=].*)|(\d+)\.0")
_INVISIBLE_CHARACTERS = re.compile("[\u200b\ufeff\u00ad\u200e\u200f]")


@dataclass(frozen=True, repr=False)
class PersonRecord:
    """A row of a table. `values` are its (column, value) pairs in order of column, without blank cells."""

    name: str
    values: tuple[tuple[str, str], ...] = ()

    @property
    def text(self) -> str:
        """The name and the values on one line, which identifies the record."""
        return ", ".join([self.name, *(value for _, value in self.values)])


@dataclass(frozen=True)
class PeopleReader:
    """`subject` is the column of names. Without it, that is `name`, or the first and last name joined."""

    subject: str | None = None

    def read_path(self, path: Path, report: ReadReport) -> list[PersonRecord]:
        """Return the records in order, including duplicates. A list in a cell gives a record for each element."""
        records = []
        for table in self._read_tables(path, report):
            for location, row in table.records:
                try:
                    records += self._parse_row(row if isinstance(row, dict) else {"name": row}, report)
                except ValueError as error:
                    raise InvalidInput(f"{table.path}, {location}: {error}.") from None
        if not records:
            raise InvalidInput(f"{path} holds no people.")
        repeated_count = len(set(records)) - len({record.name for record in records})
        if repeated_count:
            report.add_warning(f"Rows that repeat a name with other values count as one person ({repeated_count:,})")
        return records

    @property
    def _expected_columns(self) -> str:
        if self.subject:
            return f"the column {self.subject!r}, which --subject names"
        return "a column `name`, or `first name` and `last name`. Give any other column of names with --subject"

    def _read_tables(self, path: Path, report: ReadReport) -> list[Table]:
        if path.suffix.lower() != ".txt":
            return read_tables(
                path,
                report,
                expected_fields=self._expected_columns,
                accepts_prose=False,
                header_finder=self._find_header,
            )
        text = read_text(path, report)
        try:
            return [read_delimited(text, path, report, self._find_header)]
        except MissingHeader:
            if "\t" in text:
                raise InvalidInput(f"{path} has no header row. It needs {self._expected_columns}.") from None
        report.add_fact("Format", "one name on each line")
        return [Table(path, [(f"line {number}", line) for number, line in enumerate(text.split("\n"), 1)])]

    def _find_header(self, rows: Iterable[list[str]]) -> Header | None:
        """Return the widest of the first rows that has a column of names."""
        first_rows = enumerate(islice(rows, MAX_TITLE_ROWS + 1))
        headers = [Header(row, index) for index, row in first_rows if self._find_name_columns(row)]
        return max(headers, key=lambda header: sum(map(bool, header.names)), default=None)

    def _find_name_columns(self, columns: Sequence[str]) -> list[str]:
        """Return the columns that make up the name, in order. A keep table may have `name` in place of `subject`."""
        column_by_key = {_get_column_key(column): column for column in reversed(columns)}
        if self.subject and _get_column_key(self.subject) in column_by_key:
            return [column_by_key[_get_column_key(self.subject)]]
        if self.subject and len(columns) > 1:
            return []
        full_name, given_name, middle_name, surname = (
            [column_by_key[key] for key in keys if key in column_by_key][:1]
            for keys in (_FULL_NAME_KEYS, *_NAME_PART_KEYS)
        )
        if full_name and surname and not given_name:
            return full_name + surname
        if full_name and given_name and not surname:
            return given_name + full_name
        return full_name or (given_name + middle_name + surname if given_name and surname else [])

    def _parse_row(self, row: dict[str, Any], report: ReadReport) -> list[PersonRecord]:
        if all(map(is_blank, row.values())):
            return []
        cells = dict(_flatten_cells(row))
        name_columns = self._find_name_columns(list(cells))
        if not name_columns:
            raise ValueError(f"the record needs {self._expected_columns}")
        if any(isinstance(cells[column], list) for column in name_columns):
            raise ValueError("the name is a list. Give each person a record")
        name_parts = [_format_cell(cells.pop(column), column) for column in name_columns]
        name = " ".join(filter(None, name_parts))
        if not name:
            raise ValueError(f"the row has values, but {name_columns[0]} is blank. Fill it in, or remove the row")
        if _TOTAL_ROW_NAME.fullmatch(name):
            report.ignored_content["rows of totals"] += 1
            return []
        report.add_fact("Columns", f"{' + '.join(name_columns)} -> name")

        columns = []
        for column, cell in sorted(cells.items()):
            is_name_part = not self.subject and any(_get_column_key(column) in keys for keys in _NAME_PART_KEYS)
            if is_name_part or _INDEX_COLUMN.fullmatch(column):
                report.ignored_columns.add(column or UNNAMED_COLUMN)
                continue
            values = [_format_cell(element, column) for element in (cell if isinstance(cell, list) else [cell])]
            columns.append([(column, value) for value in values if value])
            if any(values):
                report.add_fact("Columns", f"{column} -> value")
        rows = [tuple(filter(None, pairs)) for pairs in zip_longest(*columns)]
        return [PersonRecord(name, values) for values in rows or [()]]


def require_values(records: Sequence[PersonRecord]) -> None:
    """Raise `ValueError` if no record has a value to search for."""
    if not any(record.values for record in records):
        raise ValueError("the table has only names. Add a column for each kind of value, such as phone or address")


def require_disjoint(forget: Sequence[PersonRecord], keep: Sequence[PersonRecord]) -> None:
    """Raise `ValueError` if a name is in both tables."""
    shared_count = len({record.name.casefold() for record in forget} & {record.name.casefold() for record in keep})
    if shared_count:
        raise ValueError(f"{shared_count} of its names are in the forget table too. Remove them from one of the two")


def _get_column_key(column: str) -> str:
    return re.sub(r"[\W_]+", "", column.casefold())


def _flatten_cells(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A member of a nested object becomes the column `outer.inner`."""
    for column, cell in row.items():
        label = prefix + " ".join(column.split())
        if isinstance(cell, dict):
            yield from _flatten_cells(cell, f"{label}.")
        else:
            yield label, cell


def _format_cell(cell: Any, column: str) -> str:
    """Return the cell as one line of text, which is empty if the value is missing."""
    if is_blank(cell):
        return ""
    if isinstance(cell, datetime) and cell.time() == time.min:
        return cell.date().isoformat()
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, int | float | Decimal | date | time):
        return str(cell)
    if not isinstance(cell, str):
        raise ValueError(f"{column} must be text, a number or a date")
    if re.search("[\ud800-\udfff]", cell):
        raise ValueError(f"{column} holds half of a Unicode surrogate pair")
    text = " ".join(unicodedata.normalize("NFC", _INVISIBLE_CHARACTERS.sub("", cell)).split())
    if _ROUNDED_NUMBER.fullmatch(text):
        raise ValueError(
            f"{column} is in scientific notation, so its last digits are lost. Format the column as Text, and export "
            "the table again"
        )
    if _FORMULA_ERROR.fullmatch(text):
        raise ValueError(f"{column} holds a formula error. Correct it, or clear it")
    if _DATE_SERIAL_NUMBER.fullmatch(text) and _DATE_COLUMN.search(column):
        raise ValueError(
            f"{column} holds a spreadsheet's serial number. Format the column as Date, and export it again"
        )
    wrapped = _WRAPPED_VALUE.fullmatch(text)
    if wrapped:
        return wrapped[wrapped.lastindex or 0]
    return "" if _MISSING_VALUE.fullmatch(text) else text
