"""Runs the generations of a job of a fixed size, by the decisions of `admission`.

Workers that have shut down may call `init` again, which starts another generation. So a job is
over only when its last generation has ended and some process has gone for good.
"""

from byteps_like._config.settings import Settings
from byteps_like._control.messages import Goodbye, Message, Refusal, Register, Resume
from byteps_like.errors import PeerLostError
from byteps_like.server import admission
from byteps_like.server.assembly import Assembly
from byteps_like.server.participant import Participant
from byteps_like.server.status import Status, status_of


class Generations:
    """Takes in messages and events, and leaves its answers in `outbox`."""

    def __init__(self, settings: Settings) -> None:
        self.outbox: list[tuple[bytes, Message]] = []
        self.latest = Assembly(settings, self.outbox, 1)
        self.connected: set[bytes] = set()
        self.left_behind: list[Register] = []  # for their launchers
        self._settings = settings
        self._previous: Assembly | None = None
        self._ending: Refusal | None = None  # why there will be no further generation

    @property
    def current(self) -> Assembly:
        """The latest generation that has a worker. Servers register for the next in any case."""
        has_workers = any(not each.is_server for each in self.latest.participants.values())
        return self.latest if has_workers or not self._previous else self._previous

    @property
    def has_started(self) -> bool:
        return self._previous is not None or self.latest.started

    @property
    def is_ending(self) -> bool:
        return self._ending is not None

    @property
    def is_over(self) -> bool:
        current = self.current
        return current.refusal is not None or (current.finished and self._ending is not None)

    def on_message(self, sender: bytes, message: Message) -> None:
        if isinstance(message, Register):
            self._register(sender, message)
        elif isinstance(message, Resume) and message.seat is None:
            self._register(sender, message.register)
        elif isinstance(message, Resume):
            self.outbox.append((sender, admission.EARLIER_JOB))
        elif isinstance(message, Goodbye):
            self.on_disconnection(sender)
        elif sender in self.connected:
            self._assembly_of(sender).on_message(sender, message)

    def on_absences(self, _: set[bytes]) -> None:
        """A job of a fixed size has no choice to make."""

    def on_disconnection(self, sender: bytes) -> None:
        if sender not in self.connected:
            return
        self.connected.remove(sender)
        assembly = self._assembly_of(sender)
        participant = assembly.participants[sender]
        if participant.is_present:
            assembly.on_loss(sender)
            self.left_behind += [participant.register] * (sender in assembly.losses())
        if self._ending is None:
            reason = f"the job cannot start again, since {participant.label} has left it for good"
            self._ending = Refusal.of(PeerLostError, reason)
        if assembly is not self.latest:
            self.latest.fail(self._ending)

    def remind(self) -> None:
        self.latest.remind()

    def status(self, now: float) -> Status:
        return status_of(self.current, now)

    def dismiss(self) -> None:
        """Tells the processes that may call `init` again why no generation will follow."""
        refusal = self.current.refusal or self._ending
        if refusal is not None:
            self.outbox.extend((address, refusal) for address in self.connected)

    def find(self, rank: int | None, name: str) -> Participant | None:
        """The current generation's worker with this rank, or its server with this name."""
        for each in self.current.participants.values():
            if each.name == name if each.is_server else each.rank == rank:
                return each
        return None

    def _assembly_of(self, sender: bytes) -> Assembly:
        if sender in self.latest.participants or self._previous is None:
            return self.latest
        return self._previous

    def _register(self, sender: bytes, register: Register) -> None:
        is_known = sender in self.connected
        member = self._assembly_of(sender).participants[sender] if is_known else None
        refusal = admission.check_generation(register.generation, self.latest.generation, member)
        if refusal := refusal or (self._ending if member else None):
            self.outbox.append((sender, refusal))
            return
        if register.generation > self.latest.generation:
            self._previous, dead = self.latest, self.latest.dead_networks
            self.latest = Assembly(self._settings, self.outbox, register.generation, None, dead)
        self.latest.admit(sender, register)
        if sender in self.latest.participants:
            self.connected.add(sender)
