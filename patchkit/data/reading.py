"""Reading a file or directory as records of one kind."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from patchkit.data.formats import read_tables
from patchkit.data.options import resolve_answer_keys
from patchkit.data.report import ReadReport
from patchkit.data.rows import MissingField, Row, RowContext, iterate_rows
from patchkit.data.squad import UnanswerableQuestion, flatten_squad
from patchkit.errors import InvalidInput

T = TypeVar("T")


@dataclass(frozen=True)
class RecordReader(Generic[T]):
    """How to read one kind of record.

    parse: converts a row, and raises `ValueError` if it cannot.
    expected_fields: the fields that the kind needs, for error messages.
    accepts_prose: whether a line of a document can be a record.
    keeps_nbsp: whether non-breaking spaces are kept. They are other tokens than spaces, and pasting often adds them.
    needs_answer: whether `parse` uses a row's answer. If not, an answer that names no option is no error.
    check_rows: receives each table's rows before they are parsed.
    check_records: receives each table's rows with their records.
    """

    parse: Callable[[Row], T]
    expected_fields: str
    accepts_prose: bool = False
    keeps_nbsp: bool = False
    needs_answer: Callable[[Row], bool] = lambda row: True
    check_rows: Callable[[Sequence[Row]], None] | None = None
    check_records: Callable[[Sequence[Row], Sequence[T]], None] | None = None

    def read_path(self, path: Path, report: ReadReport) -> list[T]:
        """Return the records in order, including duplicates, and add to `report` how they were read."""
        records: list[T] = []
        for table in read_tables(path, report, expected_fields=self.expected_fields, accepts_prose=self.accepts_prose):
            rows = list(iterate_rows(RowContext(flatten_squad(table), report, self.keeps_nbsp)))
            resolve_answer_keys(rows, self.needs_answer)
            if self.check_rows:
                self.check_rows(rows)
            rows, table_records = self._parse_rows(rows, report)
            if self.check_records:
                self.check_records(rows, table_records)
            _report_columns(rows, report)
            records += table_records
        if not records:
            ignored = [content for content, count in report.ignored_content.items() if count]
            cause = f" These are not records: {', '.join(ignored)}." if ignored else ""
            raise InvalidInput(f"{path} holds no records.{cause}")
        return records

    def _parse_rows(self, rows: list[Row], report: ReadReport) -> tuple[list[Row], list[T]]:
        parsed_rows = []
        records = []
        for row in rows:
            try:
                records.append(self.parse(row))
                parsed_rows.append(row)
            except UnanswerableQuestion:
                report.ignored_content["unanswerable questions"] += 1
            except MissingField as error:
                raise row.create_error(f"{error}. A record needs {self.expected_fields}") from None
            except ValueError as error:
                raise row.create_error(error) from None
        return parsed_rows, records


def _report_columns(rows: list[Row], report: ReadReport) -> None:
    distinct_rows = {(id(row.columns), row.read_fields, *row.values): row for row in rows}
    for row in distinct_rows.values():
        report.ignored_columns.update(map(row.get_column_label, row.list_unread_fields()))
        for field, name in row.columns.name_by_field.items():
            if field in row.read_fields:
                report.add_fact("Columns", f"{name} -> {field}")
