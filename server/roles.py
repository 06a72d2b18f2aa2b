"""Runs this process as a job's scheduler, or as one of its summation servers."""

import contextlib
import ipaddress
import resource
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from byteps_like import _native
from byteps_like._config.cores import server_threads, usable_cores
from byteps_like._config.environment import read_settings
from byteps_like._config.other_variables import doubts
from byteps_like._config.settings import Settings
from byteps_like._control import rendezvous
from byteps_like._control.client import ControlClient, Dismissal
from byteps_like._log import logger, set_level
from byteps_like._observe.reporter import report_status
from byteps_like.errors import JobError, PeerLostError, SettingsError, UsageError
from byteps_like.server.grace import stay_for_workers
from byteps_like.server.hosting import run_scheduler

SETTINGS_EXIT_CODE = 2


def serve(settings: Settings) -> None:
    """Returns when the job has ended well."""
    if settings.role not in ("server", "scheduler"):
        raise SettingsError("DMLC_ROLE must be 'server' or 'scheduler'")
    set_level(settings.log_level)
    for doubt in doubts():
        logger.warning("%s", doubt)
    # Each peer takes a descriptor or more, and so does each stranger until it is turned away.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if not settings.distributed:
        print(
            f"byteps_like: one worker machine needs no {settings.role}, unless "
            "BYTEPS_FORCE_DISTRIBUTED=1",
            file=sys.stderr,
        )
    elif settings.role == "scheduler":
        run_scheduler(
            [_listening_endpoint(settings)], settings, lambda _: say_how_to_watch(settings)
        )
    else:
        _run_server(settings)


def serve_environment() -> None:
    """What `import byteps.server` does under the alias."""
    serve(read_settings())


def say_how_to_watch(settings: Settings) -> None:
    """On the scheduler's own host, `bpsctl status` finds a job by itself."""
    if settings.distributed and _loopback_address(settings) is None:
        command = f"bpsctl status --scheduler {settings.scheduler_host}:{settings.scheduler_port}"
        secret = "" if settings.secret is None else ", with the job's BYTEPS_SECRET"
        print(f"bpslaunch: to see how the job is doing, run `{command}`{secret}", file=sys.stderr)


def exit_code_of(program: str, action: Callable[[], int | None]) -> int:
    """Runs a command's `action`, and turns this package's errors into one line each."""
    try:
        return action() or 0
    except (SettingsError, UsageError, JobError) as error:
        print(f"{program}: {error}", file=sys.stderr)
        return 1 if isinstance(error, JobError) else SETTINGS_EXIT_CODE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _run_server(settings: Settings) -> None:
    """Each thread is a whole engine, with its own links, memory and share, so none takes a lock."""
    count = settings.server_threads or server_threads(usable_cores())
    endpoint = rendezvous.scheduler_endpoint(settings)
    # Only the main thread would see KeyboardInterrupt. The workers report a server's death anyway.
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    serving = set[int]()
    stay_for_workers(settings.grace_period, lambda: bool(serving))

    def run_engine(number: int) -> None:
        control = ControlClient(endpoint, settings)
        with contextlib.closing(control), contextlib.suppress(Dismissal):
            member = rendezvous.join(control, settings, _start_server, count)
            while True:
                report_status(member)
                serving.add(number)
                with contextlib.suppress(*[JobError] * settings.is_elastic):
                    member.finish()
                serving.remove(number)
                try:
                    member = rendezvous.join(control, settings, _start_server, count)
                except PeerLostError:
                    if settings.is_elastic:
                        raise
                    return  # the workers have exited, rather than called init() again

    with ThreadPoolExecutor(count) as threads:
        list(threads.map(run_engine, range(count)))


def _start_server(
    transports: _native.Transports, membership: _native.Membership, _: _native.Layout
) -> _native.Server:
    return _native.start_server(transports, membership)


def _loopback_address(settings: Settings) -> str | None:
    host = "127.0.0.1" if settings.scheduler_host == "localhost" else str(settings.scheduler_host)
    try:
        return host if ipaddress.ip_address(host).is_loopback else None
    except ValueError:
        return None


def _listening_endpoint(settings: Settings) -> str:
    """Loopback if the job names it. Any other name may stand for a service or a NAT address."""
    host = _loopback_address(settings)
    if host is None and settings.secret is None:
        logger.warning("anyone who can reach the scheduler can join this job; set BYTEPS_SECRET")
    return f"tcp://{host or '0.0.0.0'}:{settings.scheduler_port}"
