"""Writes the launcher's output from a thread, so that a reader that stalls holds nothing up."""

import os
import select
import threading
import time
from collections import deque

_MOST_WAITING_BYTES = 1 << 20
_TIME_IN_A_HURRY = 1.0


class Outlet:
    def __init__(self) -> None:
        self.is_in_a_hurry = False  # a signal handler may set it
        self._waiting = deque[tuple[int, bytes]]()
        self._bytes = 0
        self._changed = threading.Condition()  # guards those two
        threading.Thread(target=self._run, name="output", daemon=True).start()

    def write(self, target: int, data: bytes) -> None:
        if data:
            with self._changed:
                self._waiting.append((target, data))
                self._bytes += len(data)
                self._changed.notify_all()

    def await_room(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._bytes <= _MOST_WAITING_BYTES, seconds)

    def flush(self) -> None:
        """Waits for the reader as long as it takes, unless the launcher has been told to stop."""
        deadline = time.monotonic() + _TIME_IN_A_HURRY
        with self._changed:
            while self._bytes and not (self.is_in_a_hurry and time.monotonic() > deadline):
                self._changed.wait(0.1)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                target, data = self._waiting.popleft()
            write_all(target, data)
            with self._changed:
                self._bytes -= len(data)
                self._changed.notify_all()


def write_all(target: int, data: bytes) -> OSError | None:
    """Returns any error instead of raising it: a closed pipe or full disk must not end the job."""
    while data:
        try:
            data = data[os.write(target, data) :]
        except BlockingIOError:
            select.select([], [target], [])
        except OSError as error:
            return error
    return None
