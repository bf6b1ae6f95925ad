"""A sampling profiler that attributes wall time, including waits for a GPU, to patchkit's packages and functions."""

import sys
import threading
import time
import traceback
from collections import Counter
from contextlib import contextmanager

SAMPLE_INTERVAL_SECONDS = 0.02


def list_scopes(frame):
    """Return the patchkit functions on a stack, as `module:function`, and their packages, as `patchkit.package`."""
    scopes = set()
    for caller, _ in traceback.walk_stack(frame):
        module = caller.f_globals.get("__name__", "")
        if module.startswith("patchkit."):
            scopes.add(".".join(module.split(".")[:2]))
            scopes.add(f"{module.removeprefix('patchkit.')}:{caller.f_code.co_qualname}")
    return scopes


@contextmanager
def profile_thread():
    """Yield a counter of the seconds for which each scope is on the calling thread's stack."""
    seconds = Counter()
    thread_id = threading.get_ident()
    stopped = threading.Event()

    def collect_samples():
        previous_time = time.perf_counter()
        while not stopped.wait(SAMPLE_INTERVAL_SECONDS):
            current_time = time.perf_counter()
            seconds.update(dict.fromkeys(list_scopes(sys._current_frames()[thread_id]), current_time - previous_time))
            previous_time = current_time

    sampler = threading.Thread(target=collect_samples)
    sampler.start()
    try:
        yield seconds
    finally:
        stopped.set()
        sampler.join()
