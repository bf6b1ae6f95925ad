"""Turning a grid of text cells into records: finding the header, and naming each cell."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from patchkit.data.columns import count_known_fields, get_field, map_columns
from patchkit.data.report import ReadReport
from patchkit.data.table import RawRecord
from patchkit.errors import InvalidInput

MAX_TITLE_ROWS = 19
UNNAMED_COLUMN = "unnamed column"
_MMLU_LETTERS = ["A", "B", "C", "D"]
_MMLU_COLUMNS = ["question", *_MMLU_LETTERS, "answer"]

GridRow = tuple[str, list[str]]


@dataclass(frozen=True, repr=False)
class Header:
    """`names` is the row at `index`. An implicit header is MMLU's, and `index` is then that of the first record."""

    names: list[str]
    index: int
    is_implicit: bool = False

    @property
    def score(self) -> tuple[bool, int, int]:
        return self.is_implicit, count_known_fields(self.names), -self.index


HeaderFinder = Callable[[Iterable[list[str]]], Header | None]


def find_header(rows: Iterable[list[str]]) -> Header | None:
    """Return the earliest of the first rows that names the most known fields, or MMLU's implicit header."""
    first_rows = list(islice(rows, MAX_TITLE_ROWS + 1))
    for index, row in enumerate(first_rows):
        cells = [cell.strip() for cell in row]
        if _is_mmlu_record(cells):
            return Header(_MMLU_COLUMNS, index, is_implicit=True)
        is_translated_header = cells[1:5] == _MMLU_LETTERS and not get_field(cells[0])
        if any(cells[2:]) and not is_translated_header:
            break
    headers = [Header(row, index) for index, row in enumerate(first_rows) if count_known_fields(row)]
    return max(headers, key=lambda header: header.score, default=None)


def read_grid(rows: Sequence[GridRow], header: Header, source: str, report: ReadReport, advice: str) -> list[RawRecord]:
    """Return the records below `header`. `advice` says how to fix a row that is longer than the header."""
    title_count = sum(any(map(str.strip, cells)) for _, cells in rows[: header.index])
    report.ignored_content["rows above the header"] += title_count
    if header.is_implicit:
        report.add_fact("Layout", "MMLU without a header")
        return _read_mmlu(rows[header.index :], source)

    names = _name_columns(header.names, f"{source}, {rows[header.index][0]}")
    column_count = len(names)
    records = []
    for location, cells in rows[header.index + 1 :]:
        if len(cells) > column_count and any(map(str.strip, cells[column_count:])):
            raise InvalidInput(f"{source}, {location}: more cells than the header has names. {advice}")
        if cells != header.names:
            if len(cells) < column_count:
                cells = cells + [""] * (column_count - len(cells))
            records.append((location, dict(zip(names, cells, strict=False))))
    return records


def _name_columns(cells: list[str], location: str) -> list[str]:
    """Give each column a distinct name."""
    names: list[str] = []
    for number, cell in enumerate(cells, 1):
        name = cell.strip() or f"{UNNAMED_COLUMN} {number}"
        if name in names and not get_field(name):
            name = f"{name} (column {number})"
        names.append(name)
    seen_fields = set()
    for field in map_columns(tuple(names)).fields:
        if field in seen_fields and count_known_fields([field]):
            raise InvalidInput(f"{location}: two columns mean {field}. Merge them, or rename one.")
        seen_fields.add(field)
    return names


def _read_mmlu(rows: Sequence[GridRow], source: str) -> list[RawRecord]:
    records: list[RawRecord] = []
    for location, row in rows:
        cells = [cell.strip() for cell in row]
        if _is_mmlu_record(cells):
            records.append((location, dict(zip(_MMLU_COLUMNS, cells, strict=False))))
        elif any(cells):
            raise InvalidInput(
                f"{source}, {location}, record {len(records) + 1}: MMLU has a question, four options and a letter "
                "from A to D. Correct the row, or add a header row."
            )
    return records


def _is_mmlu_record(cells: list[str]) -> bool:
    return len(cells) >= 6 and bool(cells[0]) and cells[5] in _MMLU_LETTERS and not any(cells[6:])
