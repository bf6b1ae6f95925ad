"""Processing tensors in threads. Reading, hashing and NumPy all release the GIL."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from patchkit.progress import track_progress

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 8  # More threads would exceed any disk's throughput.


def map_in_parallel(function: Callable[[T], R], items: Sequence[T], description: str | None = None) -> list[R]:
    """Map, with a progress bar if there is a `description`. A failure cancels queued items and awaits running ones."""
    pool = ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1))
    # Otherwise every worker would contend for BLAS's one pool of threads.
    with _get_thread_controller().limit(limits=1, user_api="blas"):
        try:
            futures = [pool.submit(function, item) for item in items]
            return [future.result() for future in (track_progress(futures, description) if description else futures)]
        finally:
            pool.shutdown(cancel_futures=True)


@cache
def _get_thread_controller() -> ThreadpoolController:
    return ThreadpoolController()
