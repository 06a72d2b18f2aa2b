"""What `bpslaunch --min-np` starts."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass

from byteps_like import _network
from byteps_like._settings import read_settings
from byteps_like.errors import UsageError
from byteps_like.launcher import jobs, remote
from byteps_like.launcher.console import Console
from byteps_like.launcher.discovery import Discovery, Hosts
from byteps_like.launcher.elastic import ElasticSupervisor, Slot
from byteps_like.launcher.group import Child, ProcessGroup
from byteps_like.server.elastic import Memberships


@dataclass(frozen=True)
class Elasticity:
    least: int | None
    most: int | None
    script: str | None
    slots_per_host: int
    max_restarts: int


def run_elastic_job(
    command: Sequence[str], workers: int, servers: int, transport: str | None, wishes: Elasticity
) -> int:
    least, most = wishes.least or workers, wishes.most
    if not least <= workers <= (most or workers):
        raise UsageError(f"-np must lie between --min-np and --max-np, but is {workers}")
    job = jobs.whole_job(workers, servers, transport) | {"BYTEPS_MIN_WORKERS": str(least)}
    job |= {"HOROVOD_ELASTIC": "1"} | ({"BYTEPS_MAX_WORKERS": str(most)} if most else {})
    console = Console()
    with contextlib.ExitStack() as stack:
        discovery = None
        if wishes.script is not None:
            discovery = stack.enter_context(Discovery(wishes.script, wishes.slots_per_host))
        site = _Site(command, job, console, discovery)
        settings = read_settings(job)
        memberships = Memberships(settings, site.notices.append)
        scheduler = stack.enter_context(jobs.hosted_scheduler(job, memberships))
        site.group = stack.enter_context(ProcessGroup(console))
        return ElasticSupervisor(
            site.group, console, scheduler, settings, site.hosts, site.start, wishes.max_restarts
        ).run()


class _Site:
    """The hosts, and how to start a process on each."""

    group: ProcessGroup

    def __init__(
        self,
        command: Sequence[str],
        job: dict[str, str],
        console: Console,
        discovery: Discovery | None,
    ) -> None:
        self._command, self._job, self._console, self._discovery = command, job, console, discovery
        self.notices: list[str] = []  # from the scheduler's thread
        self._numbers: dict[str, int] = {}  # by host
        self._local: dict[str, bool] = {}  # by host
        self._complaints = set[str]()
        listed = {} if discovery is None else discovery.hosts
        # Only a job that stays on this host keeps to loopback.
        routes = filter(None, map(_network.address_towards, listed))
        job["DMLC_PS_ROOT_URI"] = next((a for a in routes if not a.startswith("127.")), "127.0.0.1")

    def hosts(self) -> Hosts:
        """The usable ones. It also passes on what there is to say."""
        while self.notices:
            self._console.say(self.notices.pop(0))
        if self._discovery is None:
            return {"localhost": read_settings(self._job).local_size}
        listed, complaints = self._discovery.hosts, {self._discovery.complaint}
        is_closed = self._job["DMLC_PS_ROOT_URI"] == "127.0.0.1"
        beyond = {host for host in listed if is_closed and not self._is_local(host)}
        complaints |= {
            f"cannot use {host}: the job began on loopback. List this host by its network name"
            for host in beyond
        }
        for complaint in filter(None, complaints - self._complaints):
            self._console.say(complaint)
        self._complaints = complaints
        return {host: slots for host, slots in listed.items() if host not in beyond}

    def start(self, slot: Slot, own: dict[str, str]) -> Child:
        if slot.host is None:
            return jobs.start_server(self.group, slot.number, jobs.server_of(self._job) | own)
        number = self._numbers.setdefault(slot.host, len(self._numbers))
        place = {"DMLC_WORKER_ID": str(number), "BYTEPS_LOCAL_RANK": str(slot.number)}
        environment = self._job | place | own | {"PYTHONUNBUFFERED": "1"}
        # Ranks change, so a worker goes by its slot.
        name = str(slot.number) if self._discovery is None else f"{slot.host}:{slot.number}"
        slots, label = max(self.hosts().get(slot.host, 0), slot.number + 1), f"worker {name}"
        if self._is_local(slot.host):
            environment = jobs.with_threads(environment, slots, slot.number)
            return self.group.start(None, name, self._command, environment, label)
        ssh = remote.ssh_command(read_settings(self._job).ssh, slot.host)
        order = remote.order(self._command, environment, slots, slot.number)
        return self.group.start(None, name, ssh, os.environ, label, order)

    def _is_local(self, host: str) -> bool:
        if host not in self._local:
            self._local[host] = _network.is_this_host(host)
        return self._local[host]
