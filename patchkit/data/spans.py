"""Reading the parts of a text that are marked as sensitive."""

from patchkit.data.lists import read_list
from patchkit.data.rows import Row


def read_spans(row: Row, text: str) -> tuple[str, ...]:
    cell = row.values.get("spans")
    if cell is None:
        return ()
    # A cell that occurs whole in the text is one span, even if it has a `|` or resembles a list.
    if isinstance(cell, str) and cell.strip() in text:
        return (row.read_text("spans"),)
    spans = read_list(row, "spans")
    if not spans and row.peek_structure("spans") != []:
        raise ValueError("spans has only empty values")
    if any(span not in text for span in spans):
        raise ValueError("a span does not occur in its text. A spreadsheet may have reformatted a number or date")
    return spans
