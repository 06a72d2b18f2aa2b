"""Joins a job: finds the other processes through the scheduler, and starts the engine."""

import contextlib
import os
import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import msgspec

from byteps_like import _native
from byteps_like._config.environment import read_settings
from byteps_like._config.settings import Settings
from byteps_like._control import link_probe, tuning
from byteps_like._control.client import ControlClient
from byteps_like._control.links import Links, warn_of_dead_lanes
from byteps_like._control.messages import (
    RECONNECT_TIME,
    Done,
    Plan,
    Ready,
    Register,
    Report,
    Roster,
)
from byteps_like._log import logger
from byteps_like._network.ports import tcp_endpoint
from byteps_like._old_python import add_note
from byteps_like._version import __version__
from byteps_like.errors import JobError, PeerLostError, SettingsError

_E = TypeVar("_E", bound=_native.Worker | _native.Server)
_Starter = Callable[[_native.Transports, _native.Membership, _native.Layout], _E]

PROCESS_NAME = "_BYTEPS_PROCESS"  # by which a launcher knows its child at the scheduler
LAUNCHER_NAME = "_BYTEPS_LAUNCHER"  # by which a scheduler elsewhere knows whose child it is
_PROCESS = os.environ.get(PROCESS_NAME) or f"{os.getenv(LAUNCHER_NAME, '')}/{secrets.token_hex(8)}"
_TIME_TO_HEAR_OF_A_DEATH = RECONNECT_TIME + 1


@dataclass(frozen=True)
class Member(Generic[_E]):
    """A process's place in a running job."""

    engine: _E
    control: ControlClient | None
    roster: Roster
    plan: Plan
    agreed: Settings  # the process's own, and those of the whole job
    # Closed before Done is sent, to stop the thread that uses `control` while the job runs.
    before_done: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def is_outdated(self) -> bool:
        """Whether the scheduler wants another membership."""
        return self.control is not None and self.control.outdated >= self.roster.generation

    def finish(self, left_at: float | None = None) -> None:
        """Waits for the engine to close and tells the scheduler. Raises if the job failed."""
        failure = "it was interrupted"
        try:
            self.engine.wait_closed()
            failure = ""
        except JobError as error:
            failure = str(error)
            raise
        finally:
            self.before_done.close()
            if self.control is not None:
                rows, lost = _native.holds_rows(), self.engine.lost_peers()
                self.control.send(Done(failure, left_at or time.time(), rows, lost))


def alone(settings: Settings) -> Member[_native.Worker]:
    roster = Roster(
        0, 1, 0, bytes(16), ["rank 0"], [""], {}, [(settings.worker_id, settings.local_rank)]
    )
    plan = Plan(
        [0],
        [b""],
        [[0]],
        [1],
        [0.0],
        machines=[0],
        init_digests=[""],
        claimed_ranks=[0],
        gpu_views=[""],
    )
    membership, layout = _membership(roster, plan, settings), tuning.layout(plan, settings)
    engine = _native.start_worker(_native.Transports(), membership, layout)
    return Member(engine, None, roster, plan, settings)


def join(
    control: ControlClient,
    settings: Settings,
    start: _Starter[_E],
    threads: int = 1,
    init_digest: str = "",
    commit: int = 0,
) -> Member[_E]:
    """Joins the job's next generation. After a failure, `control` is good only for closing."""
    while True:
        control.begin_generation(settings)
        engine = links = None  # also frees the ports and memory of an attempt that failed
        try:
            control.await_names()
            links, given = Links(settings), settings.public()
            place = socket.gethostname(), os.getpid(), links.transports.open_shm()
            identity = __version__, *place, given, _PROCESS, threads
            register = Register(*identity, control.generation, commit, *links.offer)
            roster = control.ask(register, Roster)
            for each in roster.warnings:
                logger.warning("%s", each)
            agreed = read_settings(given | roster.agreed)
            agreed.check_asynchronous(roster.workers, len(roster.labels) - roster.workers)
            plan = control.ask(_open_links(links, control, roster, agreed, init_digest), Plan)
            membership, layout = _membership(roster, plan, agreed), tuning.layout(plan, agreed)
            engine = start(links.transports, membership, layout)
            while not engine.wait_connected(0.1):
                control.poll(0)
            warn_of_dead_lanes(engine, roster)
            if isinstance(engine, _native.Worker) and tuning.needs_measuring(plan, agreed):
                plan = _fit_pieces_to_network(engine, roster, plan, agreed)
            control.send(Ready())
            return Member(engine, control, roster, plan, agreed)
        except BaseException as error:
            reason = str(error) or type(error).__name__
            if engine is not None:
                if plan.rdma and any(plan.ucx_addresses):
                    add_note(error, "The job tried RDMA. With DMLC_ENABLE_RDMA=0 it uses TCP.")
                engine.abort(f"could not start: {reason}")
            control.send(Done(reason, time.time(), lost=engine.lost_peers() if engine else []))
            # An elastic job tries again if it loses a process while a generation forms.
            if not (isinstance(error, PeerLostError) and settings.is_elastic) or control.is_cut_off:
                raise


def scheduler_endpoint(settings: Settings) -> str:
    return tcp_endpoint(settings.scheduler_host, settings.scheduler_port)


def _fit_pieces_to_network(
    worker: _native.Worker, roster: Roster, plan: Plan, settings: Settings
) -> Plan:
    """Afterwards the worker counts its rounds and its speed as if it had made no call."""
    speed = link_probe.measure_speed(worker, roster.workers, settings.start_timeout)
    logger.debug("the job sums at %.3g Gbit/s, where 0 stands for a slow network", speed / 1e9)
    plan = msgspec.structs.replace(plan, measured_speed=speed)
    worker.add_process_set(0, 0, range(roster.workers), tuning.layout(plan, settings))
    worker.restart_speed_log()
    return plan


def _open_links(
    links: Links, control: ControlClient, roster: Roster, settings: Settings, init_digest: str
) -> Report:
    try:
        return links.open(roster, settings, init_digest)
    except SettingsError:
        # A dead peer looks like one on another host, so give the scheduler time to report a death.
        deadline = time.monotonic() + _TIME_TO_HEAR_OF_A_DEATH
        while time.monotonic() < deadline:
            control.poll(0.1)
        raise


def _membership(roster: Roster, plan: Plan, settings: Settings) -> _native.Membership:
    me = roster.index

    def peer(other: int) -> tuple[str, _native.Route, bytes]:
        label = roster.labels[other]
        if other == me or min(me, other) >= roster.workers:  # servers do not talk to each other
            return label, _native.Route.NONE, b""
        if plan.hosts[other] == plan.hosts[me]:
            return label, _native.Route.SHM, roster.shm_addresses[other].encode()
        return label, _native.Route.UCX, plan.ucx_addresses[other]

    return _native.Membership(
        index=me,
        token=roster.token,
        generation=roster.generation,
        workers=roster.workers,
        peers=[peer(other) for other in range(len(roster.labels))],
        timeout=settings.timeout,
        heartbeat_timeout=settings.heartbeat_timeout,
        asynchronous=settings.asynchronous,
        max_staleness=settings.max_staleness,
        least_compressed_bytes=settings.least_compressed_bytes,
        most_compressed_tensors=settings.most_compressed_tensors,
        keeps_tables=settings.is_elastic,
    )
