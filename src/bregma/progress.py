"""Logging and timing of named processing stages."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger("bregma")
_timings: ContextVar[dict[str, float] | None] = ContextVar("timings", default=None)


@contextmanager
def track_stage(name: str) -> Iterator[None]:
    """Log `name` on the `bregma` logger, and add the block's duration to `record_timings`."""
    log.info(name)
    start_time = time.perf_counter()
    yield
    if (timings := _timings.get()) is not None:
        timings[name] = timings.get(name, 0.0) + time.perf_counter() - start_time


@contextmanager
def record_timings() -> Iterator[dict[str, float]]:
    """Yield a dictionary that collects the seconds of each stage run inside the block."""
    timings: dict[str, float] = {}
    token = _timings.set(timings)
    try:
        yield timings
    finally:
        _timings.reset(token)
