"""What `bpslaunch` starts: a whole job on this host, or one machine's workers."""

import contextlib
import os
import secrets
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from byteps_like._cores import server_threads, thread_settings, usable_cores
from byteps_like._settings import read_settings
from byteps_like.launcher.console import Console
from byteps_like.launcher.group import Child, ProcessGroup
from byteps_like.launcher.supervisor import Supervisor
from byteps_like.server.generations import Generations
from byteps_like.server.roles import say_how_to_watch
from byteps_like.server.scheduler import Scheduler

_Environment = dict[str, str]
_UNBUFFERED = {"PYTHONUNBUFFERED": "1"}
# -P: a folder called byteps_like in the working directory must not shadow the package.
_SERVER_COMMAND = [sys.executable, "-P", "-m", "byteps_like.server"]


def whole_job(workers: int, servers: int, transport: str | None) -> _Environment:
    """For a job whose scheduler is in the launcher."""
    job = {
        **os.environ,
        "DMLC_ROLE": "worker",
        "DMLC_NUM_SERVER": str(servers),
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": "1",  # until the scheduler has one
        "DMLC_WORKER_ID": "0",
        "DMLC_NUM_WORKER": "1",
        "BYTEPS_LOCAL_RANK": "0",
        "BYTEPS_LOCAL_SIZE": str(workers),
        "BYTEPS_FORCE_DISTRIBUTED": "1",
        "BYTEPS_SECRET": secrets.token_hex(16),
    }
    for cluster_setting in ("DMLC_INTERFACE", "DMLC_NODE_HOST"):  # the scheduler's address decides
        job.pop(cluster_setting, None)
    if transport is not None:
        job["BYTEPS_TRANSPORT"] = transport
    if read_settings(job).asynchronous:
        job["DMLC_NUM_SERVER"] = str(servers or 1)
    return job


def run_local_job(command: Sequence[str], workers: int, servers: int, transport: str | None) -> int:
    job, place = whole_job(workers, servers, transport), "BYTEPS_LOCAL_RANK"
    if read_settings(job).transport == "ucx":
        job |= {"DMLC_NUM_WORKER": str(workers), "BYTEPS_LOCAL_SIZE": "1"}
        place = "DMLC_WORKER_ID"
    settings = read_settings(job)
    settings.check_asynchronous(workers, settings.servers)

    with hosted_scheduler(job, Generations(settings)) as scheduler:
        if workers == 1 and settings.servers == 0:
            del job["BYTEPS_FORCE_DISTRIBUTED"]
        environments = [
            with_threads(job | {place: str(rank)}, workers, rank) for rank in range(workers)
        ]
        return _run(command, environments, [server_of(job)] * settings.servers, scheduler)


def server_of(job: _Environment) -> _Environment:
    settings = read_settings(job)
    share = usable_cores() // (settings.size + settings.servers)
    threads = settings.server_threads or server_threads(share)
    return job | {"DMLC_ROLE": "server", "BYTEPS_SERVER_ENGINE_THREAD": str(threads)}


def start_server(group: ProcessGroup, number: int, environment: _Environment) -> Child:
    quiet = {"OMP_NUM_THREADS": "1"}  # NumPy's threads, which a server never uses
    return group.start(None, f"server {number}", _SERVER_COMMAND, environment | _UNBUFFERED | quiet)


def run_machine(command: Sequence[str]) -> int:
    """Starts the workers of the machine that the environment describes."""
    machine = {"BYTEPS_LOCAL_SIZE": str(_visible_gpus(os.environ))}
    machine |= {name: value for name, value in os.environ.items() if value or name not in machine}
    settings = read_settings(machine)
    only_one = "BYTEPS_LOCAL_RANK" in settings.given
    if not settings.distributed and not only_one:
        return run_local_job(command, settings.local_size, 0, None)
    environments = [
        with_threads(machine | {"BYTEPS_LOCAL_RANK": str(index)}, settings.local_size, index)
        for index in ([settings.local_rank] if only_one else range(settings.local_size))
    ]
    if settings.rank == 0:
        say_how_to_watch(settings)
    return _run(command, environments, [], None)


def _visible_gpus(environment: Mapping[str, str]) -> int:
    """As in BytePS, a machine has a worker for each GPU that this variable lists."""
    devices = environment.get("NVIDIA_VISIBLE_DEVICES", "").split(",")
    return max(1, sum(bool(device.strip()) for device in devices))


def with_threads(environment: _Environment, workers: int, index: int) -> _Environment:
    return environment | thread_settings(usable_cores(), workers, index, environment)


@contextlib.contextmanager
def hosted_scheduler(environment: _Environment, job: Any) -> Iterator[Scheduler[Any]]:
    """Puts its port into `environment`."""
    settings = read_settings(environment)
    scheduler = Scheduler(f"tcp://{settings.scheduler_host}:*", settings, job)
    environment["DMLC_PS_ROOT_PORT"] = scheduler.endpoint.rpartition(":")[2]
    over = threading.Event()
    thread = threading.Thread(target=scheduler.serve_until, args=[over.is_set], name="scheduler")
    thread.start()
    try:
        yield scheduler
    finally:
        over.set()
        thread.join()


def _run(
    command: Sequence[str],
    workers: Sequence[_Environment],
    servers: Sequence[_Environment],
    scheduler: Scheduler[Generations] | None,
) -> int:
    console = Console()
    with ProcessGroup(console) as group:
        supervisor = Supervisor(group, console, scheduler, read_settings(workers[0]))
        for environment in workers:
            rank = read_settings(environment).rank
            group.start(rank, str(rank), command, environment | _UNBUFFERED)
        for number, environment in enumerate(servers):
            start_server(group, number, environment)
        return supervisor.run()
