"""Reading text that is separated by commas, semicolons or tabs."""

import csv
import importlib.util
import io
import re
from functools import cache
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from patchkit.data.columns import count_known_fields, normalize_column_name
from patchkit.data.grid import MAX_TITLE_ROWS, GridRow, Header, HeaderFinder, find_header, read_grid
from patchkit.data.report import ReadReport
from patchkit.data.table import MissingHeader, Table
from patchkit.errors import InvalidInput

# On a tie the first wins. A tie means one column, which tabs are least likely to split.
_DELIMITERS = {"\t": "tab", ";": "semicolon", ",": "comma"}
_ESCAPED_QUOTE_CELL = re.compile(r'(?m)(?:^|\t)"[^"\t]*(?:""[^"\t]*)+"(?:$|\t)')


def read_delimited(text: str, path: Path, report: ReadReport, header_finder: HeaderFinder = find_header) -> Table:
    stream = io.StringIO(text)
    candidates = [(delimiter, header_finder(_create_reader(stream, delimiter))) for delimiter in _DELIMITERS]
    headers = {delimiter: header for delimiter, header in candidates if header}
    if not headers:
        raise MissingHeader
    delimiter = max(headers, key=lambda candidate: headers[candidate].score)
    report.add_fact("Format", f"{_DELIMITERS[delimiter]}-separated text")
    try:
        rows = _parse_rows(stream, delimiter, csv.QUOTE_MINIMAL, path)
    except InvalidInput:
        # In text/tab-separated-values a quotation mark is data. Excel quotes cells, and always validly.
        if delimiter != "\t" or path.suffix.lower() == ".csv" or _ESCAPED_QUOTE_CELL.search(text):
            raise
        rows = _parse_rows(stream, delimiter, csv.QUOTE_NONE, path)
        report.add_fact("Values", "quotation marks are part of the text")
    header = header_finder(cells for _, cells in rows)
    if header is None:
        raise InvalidInput(f"{path}: some cells are quoted and others are not valid. Check the quotation marks.")
    advice = f"Put quotation marks around text that holds a {_DELIMITERS[delimiter]}."
    return Table(path, read_grid(rows, header, str(path), report, advice))


def has_tab_header(text: str) -> bool:
    """Return whether a `.txt` file is a table, such as Excel's "Text (Tab delimited)", and not a document."""
    lines = [match[0].rstrip("\n") for match in islice(re.finditer(r".*\n|.+", text), MAX_TITLE_ROWS + 1)]
    rows = [[cell.strip('"') for cell in line.split("\t")] for line in lines]
    header = find_header(rows)
    if header is None:
        return False
    if len(header.names) == 1:
        is_column_name = normalize_column_name(header.names[0]) in ("text", "instruction", "prompt", "question")
        return is_column_name and header.index == 0 and any(line.strip() for line in lines[1:2])
    has_tabs_below = all("\t" in line for line in lines[header.index + 1 :][:1])
    return count_known_fields(header.names) > 1 or (has_tabs_below and _has_only_names(header))


def _has_only_names(header: Header) -> bool:
    """False for a line of a transcript, such as "Q", a tab and a sentence."""
    return all(len(name.split()) <= 3 and not name.endswith((".", "?", "!")) for name in header.names)


def _parse_rows(stream: io.StringIO, delimiter: str, quoting: int, path: Path) -> list[GridRow]:
    reader = _create_reader(stream, delimiter, quoting=quoting, strict=True)
    try:
        return [(f"line {reader.line_num}", cells) for cells in reader]
    except load_csv_parser().Error as error:
        raise InvalidInput(f"{path}, line {reader.line_num}: {error}. Check the quotation marks.") from None


def _create_reader(stream: io.StringIO, delimiter: str, **options: Any) -> Any:
    stream.seek(0)
    return load_csv_parser().reader(stream, delimiter=delimiter, skipinitialspace=True, **options)


@cache
def load_csv_parser() -> ModuleType:
    """Return a private instance of `_csv`, the parser behind `csv`, with no practical field size limit.

    The limit is module state (PEP 489), so raising it on `csv` itself would affect every reader in the process.
    """
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(2**31 - 1)  # The largest C long on every platform.
    return parser
