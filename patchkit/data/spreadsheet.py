"""Reading an xlsx workbook, with each cell as text."""

import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from pathlib import Path
from typing import Any

from patchkit.data.decoding import normalize_newlines
from patchkit.data.grid import GridRow, HeaderFinder, find_header, read_grid
from patchkit.data.limits import check_count, check_size, read_data_bytes
from patchkit.data.report import ReadReport
from patchkit.data.table import MissingHeader, RawRecord, Table
from patchkit.errors import InvalidInput

_SIGNIFICANT_DIGITS = 15  # Excel replaces later digits of a number with zeros.
_DIGIT_MASK = re.compile(r"[#0() -]*0[#0() -]*")  # Such as 00000 for a postal code, or 000-00-0000.
_RETAIN_SHEET = re.compile(r"(?i)\W*(keep|retain)")
# What zipfile, the XML parser and openpyxl raise for a damaged or encrypted workbook.
_FORMAT_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, LookupError, SyntaxError, TypeError, ValueError)


def read_workbook(path: Path, report: ReadReport, header_finder: HeaderFinder = find_header) -> list[Table]:
    """Return a table for each sheet that has a header. Sheets are reported by number, since a title may be private."""
    report.add_fact("Format", "xlsx")
    sheets = _read_sheets(path, report)
    records_by_title: dict[str, list[RawRecord]] = {}
    for number, (title, rows) in enumerate(sheets.items(), 1):
        header = header_finder(cells for _, cells in rows)
        if header:
            records_by_title[title] = read_grid(rows, header, str(path), report, "Give each column a name.")
        elif rows:
            report.ignored_content[f"rows of sheet {number}, which has no known column"] += len(rows)
    if any(sheets.values()) and not records_by_title:
        raise MissingHeader
    if len({bool(_RETAIN_SHEET.match(title)) for title in records_by_title}) > 1:
        raise InvalidInput(f"{path} has a sheet of records to keep beside other sheets. Save each as its own file.")
    if len(records_by_title) > 1:
        report.add_warning(f"Combined the records of {len(records_by_title)} sheets")
    return [Table(path, records) for records in records_by_title.values()]


def _read_sheets(path: Path, report: ReadReport) -> dict[str, list[GridRow]]:
    data = read_data_bytes(path)
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            _check_archive(archive, path)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions that it cannot keep.
            return _format_sheets(data, path, report)
    except _FORMAT_ERRORS:
        raise InvalidInput(f"{path} is not a readable xlsx file. Remove any password, or save it as CSV.") from None


def _check_archive(archive: zipfile.ZipFile, path: Path) -> None:
    """Check the limits before parsing, which takes minutes for millions of rows."""
    check_size(sum(member.file_size for member in archive.infolist()), path, "once unpacked")
    sheets = (archive.read(name) for name in archive.namelist() if name.startswith("xl/worksheets/"))
    check_count(sum(sheet.count(b"</row>") for sheet in sheets), "records", path)


def _format_sheets(data: bytes, path: Path, report: ReadReport) -> dict[str, list[GridRow]]:
    sheets: dict[str, list[GridRow]] = {}
    # openpyxl gives either formulas or their stored results. The second reader advances only to rows with a formula.
    results = _iterate_rows(data, path, data_only=True)
    for title, location, cells in _iterate_rows(data, path, data_only=False):
        if any(cell.data_type == "f" for cell in cells):
            result_cells = next(row for _, result_location, row in results if result_location == location)
            for cell, result in zip(cells, result_cells, strict=True):
                if cell.data_type == "f" and result.value is None and result.data_type == "n":
                    raise InvalidInput(f"{path}, {location}: a formula has no stored result. Save the file in Excel.")
            cells = result_cells
        try:
            texts = [_format_cell(cell, report) for cell in cells]
        except ValueError as error:
            raise InvalidInput(f"{path}, {location}: {error}.") from None
        rows = sheets.setdefault(title, [])
        while texts and not texts[-1]:
            texts.pop()
        if texts:
            rows.append((location, texts))
    return sheets


def _iterate_rows(data: bytes, path: Path, *, data_only: bool) -> Iterator[tuple[str, str, tuple[Any, ...]]]:
    """Yield the sheet title, location and cells of each row. A sheet without rows yields one empty row."""
    from openpyxl import load_workbook

    row_count = 0
    cell_count = 0
    with closing(load_workbook(io.BytesIO(data), read_only=True, data_only=data_only, keep_links=False)) as workbook:
        for sheet_number, sheet in enumerate(workbook.worksheets, 1):
            yield sheet.title, f"sheet {sheet_number}", ()
            sheet.reset_dimensions()  # Some programs declare too small a range, which would hide rows.
            for row_number, cells in enumerate(sheet.iter_rows(), 1):
                # openpyxl fills the gaps between stored rows and cells, so a small file can exceed the limits.
                row_count += 1
                cell_count += len(cells)
                check_count(row_count, "records", path)
                check_count(cell_count, "cells", path)
                yield sheet.title, f"sheet {sheet_number}, row {row_number}", cells


def _format_cell(cell: Any, report: ReadReport) -> str:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        raise ValueError(f"cell {cell.coordinate} holds a formula error. Correct it, or clear it")
    if isinstance(value, str):
        # Excel stores a carriage return as _x000D_, which openpyxl does not decode.
        return normalize_newlines(value.replace("_x000D_", "\r"))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if abs(value) >= 10**_SIGNIFICANT_DIGITS and value % 10 == 0:
            raise ValueError(
                f"cell {cell.coordinate} is a number of more than {_SIGNIFICANT_DIGITS} digits, which Excel rounds. "
                "Format the column as Text, and enter it again"
            )
        return _format_number(value, cell.number_format)
    report.add_warning("Dates and times were read in ISO 8601 form. Store them as text to keep another form")
    if isinstance(value, datetime) and value.time() == time.min:
        return value.date().isoformat()
    return str(value)


def _format_number(value: float, number_format: str) -> str:
    """Return the stored value, except that percentages and digit masks are applied, as Excel displays them."""
    if number_format.endswith("0%"):
        return f"{value * 100:.{_SIGNIFICANT_DIGITS}g}%"
    if value != int(value):
        return f"{value:.{_SIGNIFICANT_DIGITS}g}"
    mask = re.sub(r'[\\"]', "", number_format)
    if value < 0 or not _DIGIT_MASK.fullmatch(mask):
        return str(int(value))
    digits = list(str(int(value)).zfill(mask.count("0")))
    characters = []
    for symbol in reversed(mask):
        if symbol not in "0#":
            characters.append(symbol)
        elif digits:
            characters.append(digits.pop())
    return "".join([*digits, *reversed(characters)])
