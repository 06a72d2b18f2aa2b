"""The memberships of an elastic job.

A generation ends when its engines do. Each process that is left then registers again, and the next
one forms as soon as all of the last one's have either done so or are gone.
"""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from byteps_like._config.environment import read_settings
from byteps_like._config.settings import MAX_PROCESSES, Settings
from byteps_like._control.messages import (
    DISMISSED,
    Accepted,
    Done,
    Goodbye,
    Message,
    News,
    Refusal,
    Register,
    Waiting,
)
from byteps_like.errors import DeadlineError, JobError, SettingsError
from byteps_like.server.agreement import Agreement
from byteps_like.server.assembly import Assembly
from byteps_like.server.participant import MOST_THREADS, Participant, label_of, some

_NOTICE_INTERVAL = 60.0
_UNNEEDED = Refusal(DISMISSED, "the job has finished")


@dataclass
class _Process:
    """A worker, or one thread of a server."""

    register: Register
    settings: Settings
    is_waiting: bool = True  # for a generation; otherwise it is in the current one
    was_seated: bool = False

    @property
    def is_server(self) -> bool:
        return self.settings.role == "server"


class Memberships:
    """Takes in messages and events, and leaves its answers in `outbox`."""

    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self.outbox: list[tuple[bytes, Message]] = []
        self.current = Assembly(settings, self.outbox, 0)
        self.failure: Refusal | None = None
        self.has_started = False
        self.is_finishing = False  # a worker has done all its training, and left
        # By the names that processes give themselves, for a launcher.
        self.pids: dict[str, int] = {}  # of all that have registered
        self.seated = set[str]()  # in some generation
        self.given_up = set[str]()
        self._settings, self._say = settings, say
        self._agreement = Agreement(settings)
        self._processes: dict[bytes, _Process] = {}  # the oldest first
        self._retired = set[str]()
        self._had_state = False
        self._waiting_since: float | None = time.monotonic()
        self._next_notice = 0.0

    @property
    def connected(self) -> set[bytes]:
        return set(self._processes)

    @property
    def is_over(self) -> bool:
        return self.failure is not None or (self.is_finishing and not self._workers())

    def is_in_last_generation(self, name: str) -> bool:
        return any(each.register.process == name for each in self.current.participants.values())

    def retire(self, name: str) -> None:
        """That process leaves at the next commit."""
        self._retired.add(name)
        self._advance()

    def on_message(self, sender: bytes, message: Message) -> None:
        if isinstance(message, Register):
            self._register(sender, message)
        elif isinstance(message, Goodbye) and sender in self._processes:
            self.is_finishing |= message.has_finished
            self._remove(sender)
        elif sender in self._processes and not self._processes[sender].is_waiting:
            self.current.on_message(sender, message)
            return
        self._advance()

    def on_disconnection(self, sender: bytes) -> None:
        if sender in self._processes:
            self._give_up(self._processes[sender].register.process, "it stopped answering")
            self._advance()

    def remind(self) -> None:
        """Once a second."""
        self.current.remind()
        self._watch_the_clock(time.monotonic())
        self._advance()
        missing = Waiting(self._missing())
        self.outbox.extend((a, missing) for a, each in self._processes.items() if each.is_waiting)

    def dismiss(self) -> None:
        last_word = self.failure or _UNNEEDED
        self.outbox.extend((address, last_word) for address in self._processes)

    def _register(self, sender: bytes, register: Register) -> None:
        self.outbox.append((sender, Accepted(register.generation)))
        self.pids[register.process] = register.pid
        try:
            settings = self._agreement.read(register)
            self._agreement.check(settings, {})
            if register.process in self.given_up:
                raise SettingsError("the job has gone on without this process; start it anew")
            if not 1 <= register.threads <= MOST_THREADS or len(self._processes) >= MAX_PROCESSES:
                raise SettingsError("the job has no room for this process")
        except SettingsError as error:
            self.outbox.append((sender, Refusal(SettingsError.__name__, str(error))))
            return
        if self.failure is not None:
            self.outbox.append((sender, self.failure))
            return
        self._agreement.adopt(settings, "a process that came earlier")
        known = self._processes.get(sender)
        if known is not None and not known.is_waiting:
            self.current.on_message(sender, Done("it began again", 0.0))  # unless it has said why
        self._processes[sender] = _Process(
            register, settings, True, bool(known and known.was_seated)
        )
        self._had_state |= register.commit > 0

    def _remove(self, address: bytes) -> None:
        was_member = not self._processes.pop(address).is_waiting
        if was_member and self.current.participants[address].is_present:
            self.current.on_loss(address)

    def _turn_away(self, is_meant: Callable[[_Process], bool], refusal: Refusal) -> None:
        for address in [a for a, each in self._processes.items() if is_meant(each)]:
            self.outbox.append((address, refusal))
            self._remove(address)

    def _give_up(self, name: str, reason: str) -> None:
        self.given_up.add(name)
        refusal = Refusal(JobError.__name__, f"the job has gone on without this process: {reason}")
        self._turn_away(lambda each: each.register.process == name, refusal)

    def _workers(self) -> list[_Process]:
        return [each for each in self._processes.values() if not each.is_server]

    def _members(self) -> list[_Process]:
        return [each for each in self._processes.values() if not each.is_waiting]

    def _chosen(self) -> list[bytes]:
        """The next generation: the workers, with the newest commit first, then the servers."""
        staying = {
            a: p for a, p in self._processes.items() if p.register.process not in self._retired
        }
        workers = [address for address, each in staying.items() if not each.is_server]
        if self.current.generation == 0:
            workers.sort(
                key=lambda a: (staying[a].settings.worker_id, staying[a].settings.local_rank)
            )
        else:
            order = {address: place for place, address in enumerate(self.current.participants)}
            workers.sort(key=lambda a: (-staying[a].register.commit, order.get(a, len(order))))
        threads = Counter(each.register.process for each in staying.values())
        servers = [
            address
            for address, each in staying.items()
            if each.is_server and threads[each.register.process] == each.register.threads
        ]
        return workers[: self._settings.max_workers] + servers

    def _shortfall(self, chosen: list[bytes]) -> str:
        """What keeps these from forming a generation."""
        everyone = [self._processes[address] for address in chosen]
        workers = [each for each in everyone if not each.is_server]
        servers = len({each.register.process for each in everyone if each.is_server})
        own = self._settings
        if self.current.generation == 0:
            knows = "BYTEPS_LOCAL_SIZE" in own.given or not workers
            local_size = (own if knows else workers[0].settings).local_size
            least = own.stated_size or own.machines * local_size
            least_workers = min(max(least, own.min_workers or 1), own.max_workers or MAX_PROCESSES)
            least_servers = own.servers
        else:
            least_workers = 1 if self.is_finishing else own.min_workers or 1
            least_servers = int(read_settings(self._agreement.texts()).asynchronous)
        lacking = [
            f"{least - present} more of the {least} {role}s that it needs"
            for role, present, least in (
                ("worker", len(workers), least_workers),
                ("server", servers, least_servers),
            )
            if present < least
        ]
        return " and ".join(lacking)

    def _missing(self) -> str:
        if not self._is_changing():
            return "the next commit, or a free place"
        late = [label_of("a process", each.register) for each in self._members()]
        return self._shortfall(self._chosen()) or f"{some(late)} to leave the last membership"

    def _is_changing(self) -> bool:
        """Whether a worker of the last generation waits for the next, or there has been none."""
        is_back = any(each.is_waiting and each.was_seated for each in self._workers())
        return is_back or self.current.generation == 0

    def _advance(self) -> None:
        if self.failure is not None:
            return
        if self.is_finishing:
            self._turn_away(lambda each: not (each.was_seated or each.is_server), _UNNEEDED)
            self._turn_away(lambda _: not self._workers(), _UNNEEDED)
        self._dismiss_the_retired()
        if self.current.started:
            self.has_started = True
        if self._has_lost_all_state():
            self._fail(
                JobError,
                "no worker that has the training's state is left; run the job again, which resumes "
                "from its backup if it keeps one",
            )
            return
        chosen = self._chosen()
        if not self._members():
            if not self._shortfall(chosen):
                self._form(chosen)
        elif self._is_changing() or self._differs(chosen):
            news = News(self.current.generation)
            self.outbox.extend((a, news) for a, p in self._processes.items() if not p.is_waiting)

    def _differs(self, chosen: list[bytes]) -> bool:
        """Whether a running generation should make way. An asynchronous one may be too few."""
        seated = {address for address, each in self._processes.items() if not each.is_waiting}
        return not self.is_finishing and (set(chosen) != seated or bool(self._shortfall(chosen)))

    def _dismiss_the_retired(self) -> None:
        """But not the last that has the state: it hands that over first."""
        staying = [each for each in self._workers() if each.register.process not in self._retired]
        newest = max((each.register.commit for each in staying if each.is_waiting), default=0)
        refusal = Refusal(DISMISSED, "its host is no longer listed")

        def can_go(each: _Process) -> bool:
            is_retired = each.register.process in self._retired
            return each.is_waiting and is_retired and each.register.commit <= newest

        self._turn_away(can_go, refusal)

    def _has_lost_all_state(self) -> bool:
        if not self.has_started or self.is_finishing:
            return False
        return not any(
            not each.is_waiting
            or each.register.commit > 0
            or (each.was_seated and not self._had_state)
            for each in self._workers()
        )

    def _form(self, chosen: list[bytes]) -> None:
        # Whoever is still here although it was retired has state that nobody else has.
        heirlooms = [a for a, p in self._processes.items() if p.register.process in self._retired]
        heirlooms.sort(key=lambda address: -self._processes[address].register.commit)
        seats = []
        for rank, address in enumerate(heirlooms + chosen):
            process = self._processes[address]
            process.is_waiting, process.was_seated = False, True
            self.seated.add(process.register.process)
            role = "a server" if process.is_server else f"rank {rank}"
            label = label_of(role, process.register)
            seats.append((address, Participant(process.register, process.settings, label, rank)))
        for each in self._processes.values():
            each.was_seated = not each.is_waiting
        generation = self.current.generation + 1
        self.current = Assembly(self._settings, self.outbox, generation, self._agreement)
        self.current.seat(seats)
        servers = {each.register.process for _, each in seats if each.is_server}
        workers = sum(not each.is_server for _, each in seats)
        counts = _count(workers, "worker"), _count(len(servers), "server")
        self._say(f"membership {generation} has {' and '.join(counts)}")
        self._next_notice = 0.0

    def _watch_the_clock(self, now: float) -> None:
        if self.current.started and not self._is_changing():
            self._waiting_since = None
            return
        self._waiting_since = self._waiting_since or now
        waited, own = now - self._waiting_since, self._settings
        if self.has_started and self._is_changing() and waited >= 1 and now > self._next_notice:
            self._next_notice = now + _NOTICE_INTERVAL
            self._say(f"the job is waiting for {self._missing()}")
        limit, name = (
            (own.elastic_timeout, "ELASTIC") if self.has_started else (own.start_timeout, "START")
        )
        if waited <= limit:
            return
        if self._is_changing() and (late := self._members()):
            self._waiting_since = now
            for each in late:
                self._give_up(each.register.process, f"it kept the others waiting for {limit:g} s")
        else:
            missing = self._missing() if self._is_changing() else self.current.missing()
            self._fail(DeadlineError, f"waited {limit:g} s (BYTEPS_{name}_TIMEOUT) for {missing}")

    def _fail(self, error: type[Exception], reason: str) -> None:
        self.failure = Refusal(error.__name__, reason)
        self.dismiss()


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
