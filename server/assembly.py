"""The scheduler's decisions: who is let in, and when the job starts. It has no socket."""

import secrets
import time
from collections import Counter, deque
from dataclasses import dataclass, field

from byteps_like._messages import (
    Done,
    Message,
    Plan,
    Progress,
    Ready,
    Refusal,
    Register,
    Report,
    Roster,
    Waiting,
)
from byteps_like._settings import Settings
from byteps_like._shares import fill_in_speeds, group_nodes, shard_weights
from byteps_like.errors import PeerLostError, SettingsError
from byteps_like.server.agreement import Agreement, Expected

_MOST_NAMED = 8
_REPORTS_KEPT = 10
_MOST_THREADS = 64


@dataclass
class Participant:
    register: Register
    settings: Settings
    label: str
    rank: int  # of a worker
    report: Report | None = None
    ready: bool = False
    done: Done | None = None
    lost: bool = False
    heard_at: float = field(default_factory=time.monotonic)
    reports: deque[Progress] = field(default_factory=lambda: deque(maxlen=_REPORTS_KEPT))

    @property
    def host(self) -> str:
        return _host(self.register)

    @property
    def is_server(self) -> bool:
        return self.settings.role == "server"

    @property
    def is_present(self) -> bool:
        return self.done is None and not self.lost


class Assembly:
    """One generation. It takes in messages and events, and leaves its answers in `outbox`."""

    def __init__(
        self,
        settings: Settings,
        outbox: list[tuple[bytes, Message]],
        generation: int,
        agreement: Agreement | None = None,
    ) -> None:
        self.outbox, self.generation = outbox, generation
        self.participants: dict[bytes, Participant] = {}
        self.refusal: Refusal | None = None  # why the job will never start
        self._settings = settings
        self._servers = settings.servers if settings.distributed else 0
        self._agreement = agreement or Agreement(settings)
        self._workers: dict[int, Participant] = {}
        self._server_threads: dict[str, int] = {}  # by process; each thread takes part by itself
        self._threads_come: Counter[str] = Counter()
        self._order: list[bytes] = []  # by index, once all have registered
        self._is_planned = False
        self._never_coming = ""

    @property
    def started(self) -> bool:
        return self.is_complete and all(each.ready for each in self.participants.values())

    @property
    def finished(self) -> bool:
        return self.is_complete and not any(each.is_present for each in self.participants.values())

    @property
    def is_complete(self) -> bool:
        return bool(self._order)

    @property
    def has_workers(self) -> bool:
        return bool(self._workers)

    def everyone(self) -> list[Participant]:
        """By index: the ranks, then the servers' threads."""
        return sorted(self.participants.values(), key=_place)

    def on_message(self, sender: bytes, message: Message) -> None:
        """From one that was admitted."""
        participant = self.participants[sender]
        participant.heard_at = time.monotonic()
        if isinstance(message, Report) and self.is_complete and participant.report is None:
            participant.report = message
            self._send_plan_if_complete()
        elif isinstance(message, Ready) and self._is_planned:
            participant.ready = True
        elif isinstance(message, Progress):
            participant.reports.append(message)
        elif isinstance(message, Done) and participant.done is None:
            participant.done = message
            if not participant.ready:
                self.fail(PeerLostError, f"{participant.label} gave up: {message.failure}")
            elif message.failure:
                self.fail(PeerLostError, message.failure)

    def on_loss(self, sender: bytes) -> None:
        participant = self.participants[sender]
        participant.lost = True
        self.fail(PeerLostError, f"lost {participant.label} during start-up")

    def on_exit(self, label: str) -> None:
        """A launcher saw a process end. That is no fault as long as no worker wants the job."""
        if not self.is_complete:
            self._never_coming = self._never_coming or label
            self._fail_if_hopeless()

    def fail(self, error: type[Exception], reason: str) -> None:
        """Ends the start-up. A job that runs finds its faults by itself."""
        if self.refusal is None and not self.started:
            self.refusal = Refusal(error.__name__, reason)
            self._tell_those_waiting(self.refusal)

    def remind(self) -> None:
        if self.refusal is None:
            self._tell_those_waiting(Waiting(self.missing()))

    def missing(self) -> str:
        if self.is_complete:
            late = [each for each in self.participants.values() if each.report is None]
            late = late or [each for each in self.participants.values() if not each.ready]
            return some([each.label for each in late])
        size = self._local_size()
        names = [
            f"rank {rank} (DMLC_WORKER_ID={rank // size})"
            for rank in range(self._settings.machines * size)
            if rank not in self._workers
        ]
        servers = self._servers - len(self._server_threads)
        parts = [some(names), f"{servers} of {self._servers} servers" if servers else ""]
        return " and ".join(filter(None, parts))

    def _local_size(self) -> int:
        """The workers know it; a scheduler's environment need not have it."""
        first = next(iter(self._workers.values()), None)
        return (self._settings if first is None else first.settings).local_size

    def _tell_those_waiting(self, message: Message) -> None:
        for address, participant in self.participants.items():
            if participant.is_present and not participant.ready:
                self.outbox.append((address, message))

    def admit(self, sender: bytes, register: Register) -> None:
        if self.refusal is not None:
            self.outbox.append((sender, self.refusal))
            return
        try:
            settings = self._checked_settings(register)
        except SettingsError as error:
            self.outbox.append((sender, Refusal(SettingsError.__name__, str(error))))
            return
        role = "a server" if settings.role == "server" else f"rank {settings.rank}"
        participant = Participant(register, settings, label_of(role, register), settings.rank)
        self.participants[sender] = participant
        if participant.is_server:
            self._server_threads[register.process] = register.threads
            self._threads_come[register.process] += 1
        else:
            self._workers[settings.rank] = participant
        self._agreement.adopt(settings, participant.label)

        expected = self._settings.machines * self._local_size() + sum(self._server_threads.values())
        if len(self.participants) == expected and len(self._server_threads) == self._servers:
            self._send_rosters()
        else:
            self.outbox.append((sender, Waiting(self.missing())))
            self._fail_if_hopeless()

    def seat(self, everyone: list[tuple[bytes, Participant]]) -> None:
        """Instead of admitting them one by one, for a membership that has been chosen."""
        self.participants = dict(everyone)
        self._workers = {each.rank: each for _, each in everyone if not each.is_server}
        self._send_rosters()

    def _fail_if_hopeless(self) -> None:
        if self._never_coming and self._workers:
            self.fail(PeerLostError, f"{self._never_coming} exited without calling init()")

    def _checked_settings(self, register: Register) -> Settings:
        settings = self._agreement.read(register)
        if self.is_complete:
            raise SettingsError("its job has all its processes already; use another port")
        is_server = settings.role == "server"
        expected: Expected = {
            "DMLC_NUM_WORKER": (settings.machines, self._settings.machines, "the scheduler")
        }
        if self._settings.distributed:
            expected["DMLC_NUM_SERVER"] = (settings.servers, self._servers, "the scheduler")
        if self._workers and not is_server:
            expected["BYTEPS_LOCAL_SIZE"] = (settings.local_size, self._local_size(), "other ranks")
        self._agreement.check(settings, expected)

        if is_server:
            self._check_threads(register)
        if is_server and len(self._server_threads.keys() | {register.process}) > self._servers:
            raise SettingsError(
                f"its job has all {self._servers} servers (DMLC_NUM_SERVER) already"
            )
        if not is_server and settings.rank in self._workers:
            raise SettingsError(
                f"{self._workers[settings.rank].label} has that rank already; check "
                "DMLC_WORKER_ID and BYTEPS_LOCAL_RANK"
            )
        return settings

    def _check_threads(self, register: Register) -> None:
        threads = self._server_threads.get(register.process, register.threads)
        come = self._threads_come[register.process]
        if register.threads != threads or not come < threads <= _MOST_THREADS:
            raise SettingsError("its threads disagree on their number")

    def _send_rosters(self) -> None:
        self._order = sorted(self.participants, key=lambda each: _place(self.participants[each]))
        ordered = self.everyone()
        numbers: dict[str, int] = {}
        for server in ordered[len(self._workers) :]:
            number = numbers.setdefault(server.register.process, len(numbers))
            server.label = label_of(f"server {number}", server.register)
        token = secrets.token_bytes(16)
        labels = [each.label for each in ordered]
        addresses = [each.register.shm_address for each in ordered]
        agreed = self._agreement.texts()
        seats = [(e.settings.worker_id, e.settings.local_rank) for e in ordered if not e.is_server]
        for index, address in enumerate(self._order):
            roster = Roster(
                index, len(self._workers), self.generation, token, labels, addresses, agreed, seats
            )
            self.outbox.append((address, roster))

    def _send_plan_if_complete(self) -> None:
        reports = [report for each in self._order if (report := self.participants[each].report)]
        if len(reports) < len(self._order):
            return
        self._is_planned = True
        hosts = [report.host for report in reports]
        speeds = fill_in_speeds([report.link_speed for report in reports])
        # A server's threads share one link, even where each counts as a host of its own.
        machines, first_host = list(hosts), dict[str, int]()
        for index in range(len(self._workers), len(hosts)):
            process = self.participants[self._order[index]].register.process
            machines[index] = first_host.setdefault(process, hosts[index])
        workers = [self._workers[rank].settings for rank in range(len(self._workers))]
        nodes = group_nodes(hosts, [each.worker_id for each in workers])
        addresses = [report.ucx_address for report in reports]
        weights = shard_weights(machines, nodes, speeds)
        wishes = [report.wish for report in reports[: len(workers)]]
        claimed = [each.rank if each.global_rank is None else each.global_rank for each in workers]
        self._tell_those_waiting(
            Plan(hosts, addresses, nodes, weights, speeds, machines, wishes, claimed)
        )


def _place(each: Participant) -> tuple[bool, int, str, int, str]:
    rank = 0 if each.is_server else each.rank
    return each.is_server, rank, each.register.host, each.register.pid, each.register.process


def label_of(role: str, register: Register) -> str:
    return f"{role} (pid {register.pid} on {_host(register)})"


def _host(register: Register) -> str:
    name = register.host[:255]
    return name if name.isprintable() else repr(name)


def some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
