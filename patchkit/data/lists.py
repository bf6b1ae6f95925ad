"""Reading a field that can have several values: a list, a list in a text cell, or values with `|` between them."""

import re
from typing import Any

from patchkit.data.rows import Row

# Columns of fine-tuning data, which hold one reply verbatim.
REPLY_COLUMNS = frozenset({"completion", "output", "response", "chosen", "rejected"})
# Columns that usually hold one value, but may list several.
_SINGULAR_COLUMNS = frozenset(
    {"answer", "a", "correct", "correct_answer", "right", "target", "prompt", "question", "q", "query"}
    | {"input", "context"}
)
_SPACED_OR_EMPTY_VALUE = re.compile(r"^\||\|\||\s\||\|\s")
_BRACKETED_PIPE = re.compile(r"\([^()|]*\|[^()]*\)|\[[^\[\]|]*\|[^\[\]]*\]|\{[^{}|]*\|[^{}]*\}")


def read_list(row: Row, field: str, *, split_pipes: bool = True) -> tuple[str, ...]:
    """Return the non-empty values of `field`, or () if the row lacks it."""
    if field not in row.values:
        return ()
    row.mark_read(field)
    return tuple(filter(None, peek_list(row, field, split_pipes=split_pipes)))


def peek_list(row: Row, field: str, *, split_pipes: bool = True) -> list[str]:
    """Return the values of `field`, including empty ones, without marking it as read."""
    value = row.values[field]
    if isinstance(value, str):
        value = _parse_cell(row, field, split_pipes)
    if not isinstance(value, list):
        return [row.format_value(value, field)]
    return ["" if element is None else row.format_value(element, field) for element in value]


def _parse_cell(row: Row, field: str, split_pipes: bool) -> Any:
    cell = row.values[field]
    structure = row.peek_structure(field)
    if not isinstance(structure, list) and not (split_pipes and "|" in cell):
        return cell
    column = row.get_column_name(field)
    if column in REPLY_COLUMNS:
        return cell
    is_singular = column in _SINGULAR_COLUMNS
    is_typed = row.context.table.is_typed
    report = row.context.report

    if isinstance(structure, list):
        # An answer can itself be a list, such as [1, 2]. A typed format would not store several answers as a string.
        if is_singular and (is_typed or not any(isinstance(element, str) for element in structure)):
            return cell
        report.add_fact("Values", f"{field} has lists in its cells")
        return structure
    if _BRACKETED_PIPE.search(cell) or (is_singular and _SPACED_OR_EMPTY_VALUE.search(cell.strip())):
        if is_singular and is_typed:
            return cell
        raise create_pipe_error(field)
    if is_singular and is_typed:
        report.add_warning(f"Split {field} at |. To keep a value whole, put it in a list")
    else:
        report.add_fact("Values", f"{field} is split at |")
    return cell.split("|")


def create_pipe_error(field: str) -> ValueError:
    return ValueError(
        f"a | in {field} could separate values or be part of one. "
        'Write the cell as a list: ["x | y"] for one value, or ["x", "y"] for two'
    )
