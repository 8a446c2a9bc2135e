"""Repeating work that grows with the whole study, without letting it take over the driver."""

import threading
import time
from collections.abc import Iterator

PAUSE_PER_SECOND_OF_WORK = 20


def ticks(closed: threading.Event, seconds: float) -> Iterator[None]:
    """Yield at intervals until `closed` is set. They lengthen with the CPU time that the caller takes in between."""
    worked = 0.0
    while not closed.wait(max(seconds, PAUSE_PER_SECOND_OF_WORK * worked)):
        began = time.thread_time()
        yield
        worked = time.thread_time() - began
