"""Lets a server or a scheduler stay while its workers save, when all are told to stop at once."""

import os
import signal
import threading
from collections.abc import Callable


def stay_for_workers(grace_period: float, has_workers: Callable[[], bool]) -> None:
    """SIGTERM then ends the process after that time, or at once if no job is running."""
    timer = threading.Timer(grace_period, os._exit, [128 + signal.SIGTERM])
    timer.daemon = True

    def on_termination(number: int, _: object) -> None:
        if not has_workers():
            os._exit(128 + number)
        signal.signal(number, signal.SIG_IGN)
        timer.start()

    signal.signal(signal.SIGTERM, on_termination)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
