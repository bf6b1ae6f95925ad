"""The size limits of a data file or directory."""

from pathlib import Path

from patchkit.errors import InvalidInput
from patchkit.storage.files import read_bytes

MAX_DATA_BYTES = 256 * 2**20
MAX_RECORDS = 2_000_000
MAX_FILES = 100_000
MAX_CELLS = 20_000_000


def read_data_bytes(path: Path) -> bytes:
    return read_bytes(path, MAX_DATA_BYTES)


def check_size(byte_count: int, path: Path, condition: str) -> None:
    """`condition` says what `byte_count` measures, such as "once unpacked"."""
    if byte_count > MAX_DATA_BYTES:
        raise InvalidInput(f"{path}, {condition}, is larger than the limit of {MAX_DATA_BYTES // 2**20} MiB.")


def check_count(count: int, unit: str, path: Path) -> None:
    """`unit` is "lines", "records", "files" or "cells"."""
    limit = {"files": MAX_FILES, "cells": MAX_CELLS}.get(unit, MAX_RECORDS)
    if count > limit:
        raise InvalidInput(f"{path} has {count:,} {unit} or more, and the limit is {limit:,}. Give a sample of them.")
