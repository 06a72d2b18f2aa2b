"""Runs this process as a job's scheduler, or as one of its summation servers."""

import contextlib
import os
import shlex
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from byteps_like import _native
from byteps_like._config.environment import read_settings
from byteps_like._config.limits import raise_file_limit, server_threads, usable_cores
from byteps_like._config.other_variables import unknown_variable_warnings
from byteps_like._config.settings import Settings
from byteps_like._control import rendezvous
from byteps_like._control.client import ControlClient, Dismissal
from byteps_like._core.tables import shard_saving
from byteps_like._log import logger, set_level
from byteps_like._network import addresses, ports
from byteps_like._observe.reporter import report_status
from byteps_like.errors import JobError, PeerLostError, SettingsError, UsageError
from byteps_like.server.hosting import defer_termination, run_scheduler

SETTINGS_EXIT_CODE = 2


def serve() -> None:
    """Plays the role that the environment names. Returns when the job has ended well."""
    settings = read_settings()
    if settings.role not in ("server", "scheduler"):
        raise SettingsError("DMLC_ROLE must be 'server' or 'scheduler'")
    set_level(settings.log_level)
    for warning in unknown_variable_warnings():
        logger.warning("%s", warning)
    # Each peer takes a descriptor or more, and so does each stranger until it is turned away.
    raise_file_limit()
    if not settings.distributed:
        print(
            f"byteps_like: one worker machine needs no {settings.role}, unless "
            "BYTEPS_FORCE_DISTRIBUTED=1",
            file=sys.stderr,
        )
    elif settings.role == "scheduler":
        endpoints = _listening_endpoints(settings)
        run_scheduler(endpoints, settings, lambda _: say_how_to_watch(settings))
    else:
        _run_server(settings)


def say_how_to_watch(settings: Settings) -> None:
    """Prints the `bpsctl status` command for other hosts. A job on loopback needs no options."""
    if settings.distributed and not addresses.loopback_named(settings.scheduler_host):
        place = addresses.with_port(settings.scheduler_host, settings.scheduler_port)
        command = f"bpsctl status --scheduler {shlex.quote(place)}"
        secret = "" if settings.secret is None else ", with the job's BYTEPS_SECRET"
        print(f"bpslaunch: to see how the job is doing, run `{command}`{secret}", file=sys.stderr)


def exit_code_of(program: str, action: Callable[[], int | None]) -> int:
    """Runs a command's `action`, and turns this package's errors into one line each."""
    try:
        code = action() or 0
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python's last flush would complain
        return 128 + signal.SIGPIPE
    except (SettingsError, UsageError, JobError) as error:
        print(f"{program}: {error}", file=sys.stderr)
        return 1 if isinstance(error, JobError) else SETTINGS_EXIT_CODE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _run_server(settings: Settings) -> None:
    """Runs one engine on each thread. Each has its own links, memory and share, and no lock."""
    count = settings.server_threads or server_threads(usable_cores())
    endpoint = rendezvous.scheduler_endpoint(settings)
    # Ctrl-C kills the process, since KeyboardInterrupt would reach only the main thread.
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    shard_saving.start_writer()
    serving = set[int]()
    defer_termination(settings.grace_period, lambda: bool(serving))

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


def _listening_endpoints(settings: Settings) -> list[str]:
    if not addresses.loopback_named(settings.scheduler_host) and settings.secret is None:
        logger.warning("anyone who can reach the scheduler can join this job; set BYTEPS_SECRET")
    return ports.listening_endpoints(settings.scheduler_host, [settings.scheduler_port])
