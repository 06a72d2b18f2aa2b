"""Waits for handles, and keeps the time for the report on step times.

The engine's own count would include the exchanges that end while a backward pass goes on.
"""

import time
from typing import TypeVar

from byteps_like._core.handles import Handle
from byteps_like.torch._ops import threads

_T = TypeVar("_T")

is_timed = False
_seconds = 0.0


def wait(handle: Handle[_T], timeout: float | None = None) -> _T:
    global _seconds
    if not is_timed or threads.is_in_background():
        return handle.wait(timeout)
    began = time.perf_counter()
    try:
        return handle.wait(timeout)
    finally:
        _seconds += time.perf_counter() - began


def seconds_waited() -> float:
    """Counts from its first call on."""
    global is_timed
    is_timed = True
    return _seconds
