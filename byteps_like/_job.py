"""This process's membership of a job: `init`, `shutdown`, and who it is."""

import atexit
import contextlib
import os
import subprocess
import sys
import threading
import time
from dataclasses import dataclass

from byteps_like import _native, _rendezvous
from byteps_like._settings import Settings, read_settings
from byteps_like.errors import JobError, SettingsError, UsageError


@dataclass(frozen=True)
class _Job:
    settings: Settings
    member: _rendezvous.Member[_native.Worker]
    pid: int


_lock = threading.RLock()
_job: _Job | None = None
_has_left = False


def init(lazy: bool = True) -> None:
    """Joins the job that the environment describes, and waits until all of it has started.

    Without a launcher the job is this process alone. A second call does nothing, and so does
    `lazy`, which is there for programs written for BytePS.
    """
    global _job
    with _lock:
        if _job is not None:
            return
        if _has_left:
            raise UsageError("this rank has left its job, and cannot call init() again")
        settings = read_settings()
        try:
            _job = _Job(settings, _join(settings), os.getpid())
        except BaseException:
            _native.forget_worker()
            raise
        atexit.register(shutdown)


def shutdown() -> None:
    """Leaves the job, once the exchanges that this rank has begun have ended.

    It runs at exit by itself, and is safe to repeat. Results stay valid.
    """
    global _job, _has_left
    if _job is not None and _job.pid != os.getpid():
        return  # a forked child's exit is no business of the job's
    with _lock:
        job, _job = _job, None
        if job is None:
            return
        atexit.unregister(shutdown)
        _has_left = job.member.control is not None
        left_at = time.monotonic()
        _native.forget_worker()
        job.member.engine.leave()
        with contextlib.suppress(JobError):  # the calls that it concerned have raised it
            job.member.finish(left_at)


def rank() -> int:
    """This worker's index in the job, from 0."""
    return _current().settings.rank


def size() -> int:
    """The number of workers in the job."""
    return _current().settings.size


def local_rank() -> int:
    """This worker's index on its machine, from 0."""
    return _current().settings.local_rank


def local_size() -> int:
    """The number of workers on this machine."""
    return _current().settings.local_size


def get_pushpull_speed() -> tuple[int, float]:
    """Takes the oldest sample of this rank's throughput: (ms since 1970, MB/s).

    A sample covers ten seconds. As in BytePS, (0, -5.0) says that none is waiting.
    """
    job = _current()
    return (job.settings.telemetry and job.member.engine.take_speed_sample()) or (0, -5.0)


def worker() -> _native.Worker:
    return _current().member.engine


def _current() -> _Job:
    job = _job
    if job is None:
        raise UsageError("BytePS has not been initialized; use bps.init().")
    return job


def _join(settings: Settings) -> _rendezvous.Member[_native.Worker]:
    if settings.role not in (None, "worker"):
        raise SettingsError(f"DMLC_ROLE is {settings.role!r}, but only a worker calls init()")
    if settings.local_size > 1 and "BYTEPS_LOCAL_RANK" not in settings.given:
        raise SettingsError(
            f"BYTEPS_LOCAL_SIZE is {settings.local_size}, so BYTEPS_LOCAL_RANK must be set too; "
            "bpslaunch does that"
        )
    if settings.distributed:
        endpoint = _rendezvous.scheduler_endpoint(settings)
        return _rendezvous.join(endpoint, settings, _native.start_worker)
    if settings.size == 1:
        return _rendezvous.alone(settings)
    return _join_by_hand(settings)


def _join_by_hand(settings: Settings) -> _rendezvous.Member[_native.Worker]:
    """One machine's workers, started without a launcher: the first hosts the scheduler."""
    port = settings.scheduler_port
    job = f"port-{port}" if port else f"children-of-{os.getppid()}"
    endpoint = f"ipc://@byteps_like-{os.geteuid()}-{job}"
    if settings.rank == 0:
        command = [sys.executable, "-P", "-m", "byteps_like.server", "--meeting-point", endpoint]
        scheduler = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        threading.Thread(target=scheduler.wait, daemon=True).start()
    return _rendezvous.join(endpoint, settings, _native.start_worker)
