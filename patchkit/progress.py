"""Progress and timings, through the `patchkit` logger. The command line shows them on stderr."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
log = logging.getLogger("patchkit")
_OTHER_STAGE = "other"


class _StageClock:
    """Charges elapsed time to the innermost running stage."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.stage = _OTHER_STAGE
        self._last_reading = time.perf_counter()

    def switch_stage(self, stage: str) -> None:
        reading = time.perf_counter()
        self.seconds[self.stage] = self.seconds.get(self.stage, 0) + reading - self._last_reading
        self._last_reading = reading
        self.stage = stage


_CLOCK: ContextVar[_StageClock | None] = ContextVar("stage_clock", default=None)


def track_progress(steps: Sequence[T], description: str) -> Iterable[T]:
    """Iterate, with a progress bar if progress is being logged to a terminal."""
    if len(steps) < 2 or not (log.isEnabledFor(logging.INFO) and sys.stderr.isatty()):
        return steps
    from rich.console import Console
    from rich.progress import track

    return track(steps, description, console=Console(stderr=True), transient=True)


@contextmanager
def record_stage_times() -> Iterator[None]:
    """Log the duration of each stage that the block runs, unless an enclosing block already records them."""
    if _CLOCK.get() is not None:
        yield
        return
    token = _CLOCK.set(_StageClock())
    try:
        yield
        log_stage_times()
    finally:
        _CLOCK.reset(token)


@contextmanager
def time_stage(name: str) -> Iterator[None]:
    """Add a block's duration, without that of the stages nested in it, to the stage `name`."""
    clock = _CLOCK.get() or _StageClock()
    outer_stage = clock.stage
    clock.switch_stage(name)
    try:
        yield
    finally:
        clock.switch_stage(outer_stage)


def get_stage_seconds() -> dict[str, float]:
    """Return the seconds so far of each stage, ending with those outside any stage, such as imports."""
    clock = _CLOCK.get() or _StageClock()
    clock.switch_stage(clock.stage)
    return dict(sorted(clock.seconds.items(), key=lambda item: item[0] == _OTHER_STAGE))


def log_stage_times() -> None:
    """Log the stages so far. Nothing is logged if none has run."""
    seconds = get_stage_seconds()
    if seconds.keys() - {_OTHER_STAGE}:
        log.info("Time: %s", ", ".join(f"{name} {duration:.1f} s" for name, duration in seconds.items()))
