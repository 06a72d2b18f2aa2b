"""Turns a signal to any one rank into a stop of all, at the same step."""

import signal
import threading
from typing import Any

from byteps_like._core import collectives
from byteps_like._core.operations import Max

WARNINGS = (signal.SIGTERM, signal.SIGUSR1)


class Listener:
    def __init__(self) -> None:
        self.is_asked = False
        self.received = 0
        self._earlier: dict[int, Any] = {}

    def listen(self) -> None:
        """Installs the signal handlers. In any thread but the main one it does nothing."""
        if not self._earlier and threading.current_thread() is threading.main_thread():
            self._earlier = {each: signal.signal(each, self._on_signal) for each in WARNINGS}

    def stop_listening(self) -> None:
        """Restores the earlier handlers, unless the program uses `should_stop`."""
        if self.is_asked or threading.current_thread() is not threading.main_thread():
            return
        for number, handler in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._earlier, self.received = {}, 0

    def vote(self) -> int:
        """A signal that some rank has received, or 0. Every rank calls this."""
        return int(collectives.push_pull(self.received, "should_stop", Max))

    def _on_signal(self, number: int, frame: Any) -> None:
        self.received = number
        if callable(earlier := self._earlier.get(number)):
            earlier(number, frame)


listener = Listener()


def should_stop() -> bool:
    """Whether any rank has received SIGTERM or SIGUSR1. Every rank calls it, between two steps.

    From the first call on, those signals no longer end the process.
    """
    listener.is_asked = True
    listener.listen()
    return listener.vote() != 0
