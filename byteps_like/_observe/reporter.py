"""A thread in each process that tells the scheduler how it is doing, for `bpsctl status`."""

import contextlib
import heapq
import threading
from typing import Any

from byteps_like import _native
from byteps_like._control.client import ControlClient, Dismissal
from byteps_like._control.messages import MOST_LISTED, Progress, report_interval
from byteps_like._control.rendezvous import Member
from byteps_like._observe.waits import read_view
from byteps_like.errors import JobError, SettingsError


def report_status(member: Member[Any]) -> None:
    """Until `member.finish`, a thread has the use of its connection to the scheduler."""
    if member.control is not None:
        reporter = _Reporter(member.engine, member.control, len(member.roster.labels))
        member.before_done.callback(reporter.stop)


class _Reporter:
    def __init__(
        self, engine: _native.Worker | _native.Server, control: ControlClient, processes: int
    ) -> None:
        self._engine, self._control = engine, control
        self._interval = report_interval(processes)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="bps-reporter", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopping.wait(self._interval) and not self._control.has_lost_scheduler():
            self._control.send(self._progress())
            with contextlib.suppress(
                Dismissal, JobError, SettingsError
            ):  # none stops a running job
                self._control.poll(0)

    def _progress(self) -> Progress:
        time, total_bytes, lateness, open_rounds = self._engine.read_gauges()
        by_rank = [(rank, *each) for rank, each in enumerate(lateness) if each[1]]
        waits = read_view(self._engine).stalled if isinstance(self._engine, _native.Worker) else []
        return Progress(
            time,
            total_bytes,
            heapq.nlargest(MOST_LISTED, by_rank, key=lambda each: each[1]),
            [
                (key, title, seconds, ranks[:MOST_LISTED])
                for key, title, seconds, ranks in open_rounds
            ],
            [(key, title, seconds) for key, title, seconds, *_ in waits[:1]],
        )
