"""Runs a scheduler for as long as its job needs it."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from byteps_like._config.settings import Settings
from byteps_like.errors import DeadlineError, JobError, PeerLostError
from byteps_like.server.elastic import Memberships
from byteps_like.server.generations import Generations
from byteps_like.server.grace import stay_for_workers
from byteps_like.server.scheduler import Scheduler

# They should hear why the start failed. But a new attempt will soon want the port.
_TIME_FOR_LATECOMERS = 5.0


def run_scheduler(
    endpoints: Sequence[str],
    settings: Settings,
    on_listening: Callable[[str], None],
    parent: int | None = None,
) -> None:
    """Serves until the job is over. Raises if it failed. `parent` is rank 0, if that hosts it."""
    job: Any = Memberships(settings, _say) if settings.is_elastic else Generations(settings)
    scheduler = Scheduler(endpoints, settings, job)
    on_listening(scheduler.endpoint)
    stay_for_workers(settings.grace_period, scheduler.has_workers)
    if not settings.is_elastic:
        _run_fixed_job(scheduler, job, settings.start_timeout, parent)
        return
    scheduler.serve_until(lambda: job.is_over)
    if job.failure is not None:
        raise JobError(f"the job failed: {job.failure.reason}")


def _say(notice: str) -> None:
    print(f"byteps_like: {notice}", file=sys.stderr, flush=True)


def _run_fixed_job(
    scheduler: Scheduler[Generations], job: Generations, timeout: float, parent: int | None
) -> None:
    deadline = time.monotonic() + timeout
    last_call = deadline

    def is_over() -> bool:
        nonlocal last_call
        now = time.monotonic()
        if now > deadline and not job.has_started:
            job.latest.fail(
                DeadlineError,
                f"waited {timeout:g} s (BYTEPS_START_TIMEOUT) for {job.latest.missing()}",
            )
        if parent not in (None, os.getppid()) and not job.has_started:
            job.latest.fail(PeerLostError, "rank 0 has exited")
        if job.is_over and not job.has_started and not job.latest.is_complete:
            last_call = min(last_call, now + _TIME_FOR_LATECOMERS)
            return now > last_call
        return job.is_over

    scheduler.serve_until(is_over)
    if job.current.refusal is not None:
        raise JobError(f"the job did not start: {job.current.refusal.reason}")
    everyone = job.current.participants.values()
    faults = [each.done.failure for each in everyone if each.done and each.done.failure]
    faults += [f"lost {each.label}" for each in everyone if each.lost and not each.done]
    if faults:
        raise JobError(f"the job failed: {faults[0]}")
