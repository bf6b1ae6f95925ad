"""Splitting a document into records: lines or, where lines are hard-wrapped, paragraphs."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from patchkit.data.report import ReadReport
from patchkit.data.table import RawRecord

_LINE = re.compile(r"\S.*")
_PARAGRAPH = re.compile(r"\S.*(?:\n.*\S.*)*")
_SENTENCE_END = re.compile(r"\w[.!?][\"”’)]?(\s|$)")
_FINAL_PUNCTUATION = re.compile(r"[.!?:…][\"'”’)\]]*(\[\d+\])*$")
_IDENTIFIER_START = re.compile(r"\S*(@|=|://)")
_MIN_WRAPPED_FRACTION = 0.25
_MIN_FILLED_LINES = 8


def split_passages(blocks: Sequence[tuple[int, str]], report: ReadReport) -> list[RawRecord]:
    """Split `blocks`, each a line number and the text that starts there. No record spans two blocks."""
    is_wrapped = _is_hard_wrapped("\n\n".join(text for _, text in blocks))
    report.add_fact("Layout", "a record for each hard-wrapped paragraph" if is_wrapped else "a record for each line")
    pattern = _PARAGRAPH if is_wrapped else _LINE
    return [record for line_number, text in blocks for record in _find_passages(text, line_number, pattern)]


def _find_passages(text: str, line_number: int, pattern: re.Pattern[str]) -> Iterator[RawRecord]:
    position = 0
    for match in pattern.finditer(text):
        line_number += text.count("\n", position, match.start())
        position = match.start()
        yield f"line {line_number}", match[0]


def _is_hard_wrapped(text: str) -> bool:
    """Return whether enough line breaks fall inside sentences."""
    break_count = 0
    wrap_count = 0
    for paragraph in _PARAGRAPH.findall(text):
        lines = [line.strip() for line in paragraph.split("\n")]
        break_count += len(lines) - 1
        if len(lines) > 1 and not _is_list(lines):
            wrap_count += sum(_is_wrap(line, next_line) for line, next_line in pairwise(lines))
    return wrap_count > _MIN_WRAPPED_FRACTION * break_count and _SENTENCE_END.search(text) is not None


def _is_wrap(line: str, next_line: str) -> bool:
    is_unfinished = 30 < len(line) <= 132 and " " in line and line[-1] not in ".!?"
    return is_unfinished and next_line[0].islower() and not _IDENTIFIER_START.match(next_line)


def _is_list(lines: list[str]) -> bool:
    """Lines of a log or a list also start in lower case and end without a period, but so do the first and the last."""
    if len(lines) > 2 and len({line.split(maxsplit=1)[0].lower() for line in lines}) == 1:
        return True
    if _FINAL_PUNCTUATION.search(lines[-1]) or _is_filled_prose(lines):
        return False
    separator_counts = ({line.count(separator) for line in lines} for separator in ",;|\t")
    return lines[0][0].islower() or any(len(counts) == 1 and min(counts) > 1 for counts in separator_counts)


def _is_filled_prose(lines: list[str]) -> bool:
    """Return whether each of many lines is as full as word wrapping makes it, and sentences end in only some."""
    if len(lines) < _MIN_FILLED_LINES or all(_SENTENCE_END.search(line) for line in lines):
        return False
    width = max(map(len, lines))
    return all(len(line) + 1 + len(next_line.split()[0]) > width for line, next_line in pairwise(lines))
