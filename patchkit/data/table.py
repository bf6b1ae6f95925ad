"""What a reader of a file format returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

# A location such as "line 3", and the record there: a dict of column values, or a value without a column name.
RawRecord = tuple[str, Any]


@dataclass(frozen=True, repr=False)
class Table:
    """`is_typed` is true for formats that have lists and numbers of their own, and false where every cell is text."""

    path: Path
    records: list[RawRecord]
    is_typed: bool = False


class MissingHeader(Exception):
    """A grid of cells has no row that names a known column."""


def number_records(records: list[Any]) -> list[RawRecord]:
    return [(f"record {number}", record) for number, record in enumerate(records, 1)]
