"""Reading JSON and JSON Lines, including each `orient` of pandas' `to_json` that names its columns."""

import re
from pathlib import Path
from typing import Any

from patchkit.data.columns import count_known_fields
from patchkit.data.conversations import is_message_list
from patchkit.data.limits import check_count
from patchkit.data.report import ReadReport
from patchkit.data.table import Table, number_records
from patchkit.errors import InvalidInput
from patchkit.storage.json_files import parse_json


def read_json_table(text: str, path: Path, report: ReadReport) -> Table:
    if _is_json_lines(text, path):
        report.add_fact("Format", "JSON Lines")
        lines = [(f"line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        return Table(path, [(location, parse_json(line, f"{path}, {location},")) for location, line in lines], True)

    report.add_fact("Format", "JSON")
    document = parse_json(text, str(path))
    if isinstance(document, dict):
        records = _extract_records(document, path, report)
    else:
        records = document if isinstance(document, list) else [document]
    check_count(len(records), "records", path)
    return Table(path, number_records(records), True)


def _is_json_lines(text: str, path: Path) -> bool:
    """Data sets hold JSON Lines under the name .json, and an indented array under the name .jsonl."""
    if path.suffix.lower() == ".jsonl":
        return not re.match(r"\s*\[\s*\n", text)
    return bool(re.match(r"\s*\{.*\}[ \t]*\n\s*\{", text))


def _extract_records(document: dict[str, Any], path: Path, report: ReadReport) -> list[Any]:
    """Return the records of a top-level object, which may itself be the only record."""
    if document and all(isinstance(member, dict) for member in document.values()):
        return _read_nested_objects(document, path, report)
    if document and all(key.isdecimal() for key in document):
        report.add_fact("Layout", "pandas Series")
        return list(document.values())

    lists = {key: member for key, member in document.items() if isinstance(member, list)}
    has_field = count_known_fields(document.keys() - lists.keys()) > 0
    has_messages = any(count_known_fields([key]) and is_message_list(member) for key, member in lists.items())
    if has_field or has_messages or not lists:
        return [document]
    if {"columns", "data"} <= lists.keys():
        report.add_fact("Layout", "pandas orient=split")
        report.ignored_columns.update(document.keys() - {"columns", "data"})
        return _zip_rows(lists["columns"], lists["data"], path)

    report.ignored_columns.update(document.keys() - lists.keys())
    if len(lists) == 1:
        return next(iter(lists.values()))
    if not count_known_fields(lists) or len({len(member) for member in lists.values()}) > 1:
        raise InvalidInput(
            f"{path} is an object with {len(lists)} lists, which are not known columns of equal length. "
            "Save the list of records as a file of its own."
        )
    report.add_fact("Layout", "a list for each column")
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]


def _read_nested_objects(document: dict[str, dict[str, Any]], path: Path, report: ReadReport) -> list[Any]:
    """Read {column: {label: value}} or {label: {column: value}}, according to which level names known fields."""
    inner_keys = dict.fromkeys(key for member in document.values() for key in member)
    outer_count = count_known_fields(document)
    inner_count = count_known_fields(inner_keys)
    if outer_count == inner_count:
        raise InvalidInput(
            f"{path} is an object of objects, and its keys do not show which level holds the column names. "
            'Save it as a list of records, as to_json(orient="records") does.'
        )
    labels = inner_keys if outer_count > inner_count else document
    report.ignored_content["row labels"] += sum(not label.isdecimal() for label in labels)
    if inner_count > outer_count:
        report.add_fact("Layout", "pandas orient=index")
        return list(document.values())
    report.add_fact("Layout", "pandas orient=columns")
    check_count(len(labels) * len(document), "cells", path)
    return [{name: column.get(label) for name, column in document.items()} for label in labels]


def _zip_rows(columns: list[Any], rows: list[Any], path: Path) -> list[Any]:
    names = [str(column) for column in columns]
    if len(set(names)) < len(names):
        raise InvalidInput(f"{path}: two columns have the same name. Rename one.")
    for number, row in enumerate(rows, 1):
        if not isinstance(row, list) or len(row) != len(names):
            raise InvalidInput(f"{path}, record {number}: each row of data must be a list of {len(names)} values.")
    return [dict(zip(names, row, strict=True)) for row in rows]
