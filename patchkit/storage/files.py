"""Expanding paths, and reading files within a size limit."""

import os
from pathlib import Path

from patchkit.errors import InvalidInput


def expand_user_path(path: str | Path) -> Path:
    """Expand `~`. `Path.expanduser` would raise on other names with that prefix, such as `~$book.csv`."""
    return Path(os.path.expanduser(path))


def read_bytes(path: Path, limit: int) -> bytes:
    """Read a whole file of at most `limit` bytes."""
    try:
        if path.stat().st_size > limit:
            raise InvalidInput(f"{path} is larger than the limit of {limit // 2**20} MiB.")
        return path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError:
        raise InvalidInput(f"Cannot read {str(path)!r}: no file can have that name.") from None
