"""A job of a fixed size: all of it, or one machine's workers."""

import contextlib
import os
import secrets
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from byteps_like._config import gpus
from byteps_like._config.environment import read_settings
from byteps_like._config.limits import raise_file_limit
from byteps_like._config.settings import Settings
from byteps_like._control.rendezvous import LAUNCHER_NAME, PROCESS_NAME
from byteps_like._network import ports
from byteps_like.launcher.start.console import Console
from byteps_like.launcher.start.group import ProcessGroup
from byteps_like.launcher.start.host_share import visible_gpus
from byteps_like.launcher.start.hosts import Hosts, fill, without_user
from byteps_like.launcher.start.spawner import (
    HERE,
    Spawner,
    WorkerOptions,
    address_towards,
    is_here,
)
from byteps_like.launcher.supervise.left_behind import ending_those_left_behind
from byteps_like.launcher.supervise.supervisor import Supervisor
from byteps_like.server.generations import Generations
from byteps_like.server.roles import say_how_to_watch
from byteps_like.server.scheduler import Scheduler

_Environment = dict[str, str]
_FILES_PER_PROCESS = 10  # pipes, logs, and connections to the scheduler
# They describe one process, so a new job must not inherit them.
_NOT_INHERITED = (
    "BYTEPS_RANK",
    "BYTEPS_GLOBAL_RANK",
    "BYTEPS_SIZE",
    "DMLC_NODE_HOST",
    LAUNCHER_NAME,
    PROCESS_NAME,
    gpus.ARE_OWN,
)


@dataclass(frozen=True)
class Shape:
    workers: int
    hosts: Hosts | None = None  # None for this host alone
    servers: int | Hosts = 0
    transport: str | None = None

    def server_hosts(self, count: int, of_workers: Sequence[str]) -> list[str]:
        """Servers that were only counted take turns on the workers' hosts."""
        if isinstance(self.servers, int):
            return [of_workers[number % len(of_workers)] for number in range(count)]
        return list(Counter(self.servers).elements())


def whole_job(shape: Shape, hosts: Sequence[str]) -> _Environment:
    """The environment of a job with its scheduler in the launcher, and workers on `hosts`."""
    named = [] if isinstance(shape.servers, int) else shape.server_hosts(0, [])
    servers = shape.servers if isinstance(shape.servers, int) else len(named)
    job = {
        **{name: text for name, text in os.environ.items() if name not in _NOT_INHERITED},
        "DMLC_ROLE": "worker",
        "DMLC_NUM_SERVER": str(servers),
        "DMLC_PS_ROOT_URI": address_towards([*hosts, *named]),
        "DMLC_PS_ROOT_PORT": "1",  # until the scheduler has one
        "DMLC_WORKER_ID": "0",
        "DMLC_NUM_WORKER": "1",
        "BYTEPS_LOCAL_RANK": "0",
        "BYTEPS_LOCAL_SIZE": str(shape.workers),
        "BYTEPS_FORCE_DISTRIBUTED": "1",
        "BYTEPS_SECRET": os.environ.get("BYTEPS_SECRET", "").strip() or secrets.token_hex(16),
    }
    if job["DMLC_PS_ROOT_URI"] == "127.0.0.1":
        job.pop("DMLC_INTERFACE", None)
    if shape.transport is not None:
        job["BYTEPS_TRANSPORT"] = shape.transport
    if read_settings(job).asynchronous:
        job["DMLC_NUM_SERVER"] = str(servers or 1)
    return job


def run_job(shape: Shape, options: WorkerOptions) -> int:
    taken = fill(shape.hosts or {HERE: shape.workers}, shape.workers)
    job = whole_job(shape, list(taken))
    is_host_per_worker = shape.hosts is None and read_settings(job).transport == "ucx"
    places = _places([1] * shape.workers if is_host_per_worker else list(taken.values()))
    job |= places[0]
    settings = read_settings(job)
    settings.check_asynchronous(shape.workers, settings.servers)
    server_hosts = shape.server_hosts(settings.servers, list(taken))
    processes_on = Counter(taken) + Counter(server_hosts)

    with (
        hosted_scheduler(job, settings, Generations(settings)) as scheduler,
        open_spawner(options, settings) as spawner,
    ):
        if shape.workers == 1 and settings.servers == 0:
            del job["BYTEPS_FORCE_DISTRIBUTED"]
        job |= _torch_store(next(iter(taken)), job, settings)
        starts = []
        for rank, (host, index) in enumerate((h, i) for h, n in taken.items() for i in range(n)):
            own = job | places[rank] | {"HOROVOD_HOSTNAME": without_user(host)}
            place = taken[host], index
            starts.append((host, partial(spawner.start_worker, host, place, str(rank), rank, own)))
        for n, host in enumerate(server_hosts):
            starts.append((host, partial(spawner.start_server, host, processes_on[host], n, job)))
        return Supervisor(spawner, scheduler, settings, starts).run()


def _torch_store(first_host: str, job: _Environment, settings: Settings) -> _Environment:
    """Where torch.distributed's rank 0 would listen. The user's own choice stands."""
    chosen = {
        "MASTER_ADDR": job["DMLC_PS_ROOT_URI"] if is_here(first_host) else without_user(first_host),
        "MASTER_PORT": str(ports.for_torch_store(settings.ports)),
    }
    is_nested = "WORLD_SIZE" in os.environ  # they are then another job's
    return chosen if is_nested else {name: job.get(name) or chosen[name] for name in chosen}


def _torch_place(rank: int, size: int, machine: int) -> _Environment:
    return {"RANK": str(rank), "WORLD_SIZE": str(size), "GROUP_RANK": str(machine)}


def _places(machines: Sequence[int]) -> list[_Environment]:
    """By rank, the variables that say where it is. `machines` gives each one's workers."""
    places: list[_Environment] = []
    across = Counter(index for workers in machines for index in range(workers))
    earlier, size = Counter[int](), sum(machines)
    is_even = len(set(machines)) == 1
    for machine, workers in enumerate(machines):
        for index in range(workers):
            own = {
                "DMLC_NUM_WORKER": len(machines),
                "DMLC_WORKER_ID": machine,
                "BYTEPS_LOCAL_SIZE": workers,
                "BYTEPS_LOCAL_RANK": index,
                **({} if is_even else {"BYTEPS_SIZE": size, "BYTEPS_RANK": len(places)}),
                "HOROVOD_SIZE": size,
                "HOROVOD_RANK": len(places),
                "HOROVOD_LOCAL_SIZE": workers,
                "HOROVOD_LOCAL_RANK": index,
                "HOROVOD_CROSS_SIZE": across[index],
                "HOROVOD_CROSS_RANK": earlier[index],
                **_torch_place(len(places), size, machine),
            }
            earlier[index] += 1
            places.append({name: str(value) for name, value in own.items()})
    return places


def run_machine(options: WorkerOptions) -> int:
    """Starts the workers of the machine that the environment describes."""
    machine = dict(os.environ)
    if not machine.get("BYTEPS_LOCAL_SIZE"):
        machine["BYTEPS_LOCAL_SIZE"] = str(_workers_by_gpus(options.gpus_per_worker))
    settings = read_settings(machine)
    only_one = "BYTEPS_LOCAL_RANK" in settings.given
    if not (settings.distributed or only_one or settings.stated_size):
        return run_job(Shape(settings.local_size), options)
    if settings.rank == 0:
        say_how_to_watch(settings)
    with (
        open_spawner(options, settings) as spawner,
        ending_those_left_behind(spawner.group, settings) as own_name,
    ):
        machine[LAUNCHER_NAME], starts = own_name, []
        for index in [settings.local_rank] if only_one else range(settings.local_size):
            rank = settings.rank + (0 if only_one else index)
            own = machine | {"BYTEPS_LOCAL_RANK": str(index)}
            own |= {"BYTEPS_RANK": str(rank)} if settings.stated_size else {}
            own |= _torch_place(rank, settings.size, settings.worker_id)
            read_settings(own)  # before any of them starts
            place = settings.local_size, index
            starts.append((HERE, partial(spawner.start_worker, HERE, place, str(rank), rank, own)))
        return Supervisor(spawner, None, settings, starts).run()


def _workers_by_gpus(gpus_per_worker: int | None) -> int:
    if gpus_per_worker is not None:
        return max(1, len(visible_gpus(os.environ)) // gpus_per_worker)
    # As in BytePS, a machine has a worker for each GPU that this variable lists.
    devices = os.environ.get("NVIDIA_VISIBLE_DEVICES", "").split(",")
    if devices == ["all"] and (count := len(visible_gpus(os.environ))) > 1:
        print(
            f"bpslaunch: NVIDIA_VISIBLE_DEVICES=all starts one worker, which sees all {count} "
            f"GPUs; for a worker on each, set BYTEPS_LOCAL_SIZE={count}",
            file=sys.stderr,
        )
    return max(1, sum(bool(device.strip()) for device in devices))


@contextlib.contextmanager
def open_spawner(options: WorkerOptions, settings: Settings) -> Iterator[Spawner]:
    raise_file_limit(needed=(settings.size + settings.servers) * _FILES_PER_PROCESS)
    console = Console(options.log_folder, options.has_timestamps, settings.size)
    with ProcessGroup(console) as group:
        yield Spawner(group, console, options, settings)


@contextlib.contextmanager
def hosted_scheduler(
    environment: _Environment, settings: Settings, job: Any
) -> Iterator[Scheduler[Any]]:
    """Runs the scheduler in a thread, and puts its port into `environment`."""
    among = ports.for_schedulers(settings.ports)
    scheduler = Scheduler(ports.listening_endpoints(settings.scheduler_host, among), settings, job)
    scheduler.absences.has_launcher = True
    environment["DMLC_PS_ROOT_PORT"] = scheduler.endpoint.rpartition(":")[2]
    over = threading.Event()
    thread = threading.Thread(target=scheduler.serve_until, args=[over.is_set], name="scheduler")
    thread.start()
    try:
        yield scheduler
    finally:
        over.set()
        thread.join()
