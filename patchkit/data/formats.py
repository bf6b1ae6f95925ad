"""Choosing the reader for a path."""

from pathlib import Path

from patchkit.data.decoding import read_text
from patchkit.data.delimited import has_tab_header, read_delimited
from patchkit.data.directory import list_data_files
from patchkit.data.grid import HeaderFinder, find_header
from patchkit.data.json_records import read_json_table
from patchkit.data.limits import check_count
from patchkit.data.markdown import read_markdown
from patchkit.data.parquet import read_parquet
from patchkit.data.plain_text import split_passages
from patchkit.data.report import ReadReport
from patchkit.data.spreadsheet import read_workbook
from patchkit.data.table import MissingHeader, Table
from patchkit.errors import InvalidInput

_TABLE_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".xlsx")
_SUFFIXES = (".txt", ".md", ".markdown", *_TABLE_SUFFIXES)


def read_tables(
    path: Path,
    report: ReadReport,
    *,
    expected_fields: str,
    accepts_prose: bool,
    header_finder: HeaderFinder = find_header,
) -> list[Table]:
    """Return the tables of a file or a directory. Unless `accepts_prose`, a directory's documents are ignored."""
    paths = [path]
    if path.is_dir():
        suffixes = _SUFFIXES if accepts_prose else _TABLE_SUFFIXES
        paths = list_data_files(path, suffixes, report, as_documents=accepts_prose)
    all_tables = []
    record_count = 0
    for file_path in paths:
        try:
            tables = _read_file(file_path, report, accepts_prose, header_finder)
        except MissingHeader:
            raise InvalidInput(
                f"{file_path} has no header row with a known column. It needs {expected_fields}."
            ) from None
        record_count += sum(len(table.records) for table in tables)
        check_count(record_count, "records", path)
        all_tables += tables
    return all_tables


def _read_file(path: Path, report: ReadReport, accepts_prose: bool, header_finder: HeaderFinder) -> list[Table]:
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise InvalidInput(
            f"{path} must be a directory, or a file that ends in one of {', '.join(_SUFFIXES)}. "
            "Save a spreadsheet as xlsx or CSV, and a document as plain text."
        )
    if suffix == ".parquet":
        return [read_parquet(path, report)]
    if suffix == ".xlsx":
        return read_workbook(path, report, header_finder)

    text = read_text(path, report)
    check_count(text.count("\n"), "lines", path)
    if not text.strip():
        return []
    if suffix in _TABLE_SUFFIXES and text.startswith("```"):
        raise InvalidInput(f"{path}, line 1: the data is in a Markdown code fence. Remove the lines that have ```.")
    if suffix in (".json", ".jsonl"):
        return [read_json_table(text, path, report)]
    if suffix in (".md", ".markdown"):
        return read_markdown(text, path, report, prefer_tables=not accepts_prose)
    if suffix != ".txt" or has_tab_header(text):
        return [read_delimited(text, path, report, header_finder)]
    report.add_fact("Format", "plain text")
    return [Table(path, split_passages([(1, text)], report))]
