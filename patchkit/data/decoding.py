"""Decoding a text file."""

import re
from pathlib import Path

from patchkit.data.limits import read_data_bytes
from patchkit.data.report import ReadReport
from patchkit.errors import InvalidInput

_LEGACY_ENCODINGS = {"sloppy-windows-1252": "Windows-1252", "macroman": "Mac Roman"}
# Western European text has no C1 controls, no long runs of non-ASCII characters, and no UTF-8 lead byte before one.
_NOT_WESTERN = re.compile(r"[\x80-\x9f]|[^\x00-\x7f\xa0]{5}|[ÂÃ][\xa0-\xbf]|â€|\Aï»¿")


def read_text(path: Path, report: ReadReport | None = None) -> str:
    """Return the file's text, with `\\n` line endings and no byte-order mark."""
    from ftfy import guess_bytes

    report = report or ReadReport()
    try:
        text, encoding = guess_bytes(read_data_bytes(path))
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} has a UTF-16 byte-order mark but is not UTF-16. Save the file as UTF-8.") from None
    text = normalize_newlines(text.removeprefix("\ufeff"))
    if "\0" in text:
        raise InvalidInput(f"{path} holds NUL bytes, as UTF-16 without a byte-order mark does. Save the file as UTF-8.")

    name = _LEGACY_ENCODINGS.get(encoding, encoding.removesuffix("-variants").upper())
    report.add_fact("Encoding", name)
    if encoding in _LEGACY_ENCODINGS:
        match = _NOT_WESTERN.search(text)
        if match:
            line_number = text.count("\n", 0, match.start()) + 1
            raise InvalidInput(f"{path}, line {line_number}: this is neither UTF-8 nor {name}. Save the file as UTF-8.")
        report.add_warning(f"Decoded as {name}. If the file uses another code page, save it as UTF-8")
    return text


def normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
