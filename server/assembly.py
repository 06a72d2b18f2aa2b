"""The scheduler's decisions: who is let in, and when the job starts. It has no socket."""

import time
from collections import Counter

from byteps_like._config.settings import Settings
from byteps_like._control.messages import (
    Done,
    Message,
    Progress,
    Ready,
    Refusal,
    Register,
    Report,
    Waiting,
)
from byteps_like.errors import PeerLostError, SettingsError
from byteps_like.server import planning
from byteps_like.server.agreement import Agreement, Expected
from byteps_like.server.participant import MOST_THREADS, Participant, label_of, place_of, some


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
        return sorted(self.participants.values(), key=place_of)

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
        size, by_machine = self._local_size(), self._settings.stated_size is None
        names = [
            f"rank {rank}" + (f" (DMLC_WORKER_ID={rank // size})" if by_machine else "")
            for rank in range(self._size())
            if rank not in self._workers
        ]
        servers = self._servers - len(self._server_threads)
        parts = [some(names), f"{servers} of {self._servers} servers" if servers else ""]
        return " and ".join(filter(None, parts))

    def _size(self) -> int:
        return self._settings.stated_size or self._settings.machines * self._local_size()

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

        expected = self._size() + sum(self._server_threads.values())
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
        sizes = settings.stated_size or "unset", self._settings.stated_size or "unset"
        expected: Expected = {"BYTEPS_SIZE": (*sizes, "the scheduler")}
        if by_machine := self._settings.stated_size is None:
            expected["DMLC_NUM_WORKER"] = (
                settings.machines,
                self._settings.machines,
                "the scheduler",
            )
        if self._settings.distributed:
            expected["DMLC_NUM_SERVER"] = (settings.servers, self._servers, "the scheduler")
        if by_machine and self._workers and not is_server:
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
                + ("DMLC_WORKER_ID and BYTEPS_LOCAL_RANK" if by_machine else "BYTEPS_RANK")
            )
        return settings

    def _check_threads(self, register: Register) -> None:
        threads = self._server_threads.get(register.process, register.threads)
        come = self._threads_come[register.process]
        if register.threads != threads or not come < threads <= MOST_THREADS:
            raise SettingsError("its threads disagree on their number")

    def _send_rosters(self) -> None:
        self._order = sorted(self.participants, key=lambda each: place_of(self.participants[each]))
        rosters = planning.rosters(self.everyone(), self.generation, self._agreement.texts())
        self.outbox.extend(zip(self._order, rosters, strict=True))

    def _send_plan_if_complete(self) -> None:
        if all(each.report is not None for each in self.participants.values()):
            self._is_planned = True
            everyone = [self.participants[address] for address in self._order]
            self._tell_those_waiting(planning.plan(everyone, self._agreement.texts()))
