"""Flushing files to disk, so that they survive a crash."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event

from patchkit.errors import Refused

_FLUSH_SECONDS = 0.03


def flush_path(path: Path) -> None:
    """Wait until a file's contents, or a directory's list of names, are on the disk."""
    if path.is_dir() and sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
        if sys.platform == "linux":
            # Writing into the pages that this frees takes half the system time of fresh ones, and evicts nothing.
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)


def flush_tree(directory: Path) -> None:
    for path in (*directory.rglob("*"), directory):
        flush_path(path)


@contextmanager
def flush_periodically(paths: Sequence[Path]) -> Iterator[None]:
    """Keep flushing files while they are written. Otherwise the disk would start only when the arithmetic ends."""
    done = Event()

    def flush_until_done() -> None:
        while not done.wait(_FLUSH_SECONDS):
            for path in paths:
                flush_path(path)

    with ThreadPoolExecutor(1) as pool:
        flusher = pool.submit(flush_until_done)
        try:
            yield
        finally:
            done.set()
        flusher.result()
    for path in paths:
        flush_path(path)


def require_space(directory: Path, byte_count: int) -> None:
    free_bytes = shutil.disk_usage(directory).free
    if byte_count > free_bytes:
        raise Refused(
            f"This needs {byte_count / 1e6:,.0f} MB on the disk of {directory.parent}, "
            f"and {free_bytes / 1e6:,.0f} MB are free."
        )
