"""One assembly after another: workers that have shut down may call `init` again.

So a job is over only when its last generation has ended and some process has gone for good.
"""

from byteps_like._config.settings import Settings
from byteps_like._control.messages import Done, Goodbye, Message, Refusal, Register
from byteps_like.errors import PeerLostError, SettingsError
from byteps_like.server.assembly import Assembly


class Generations:
    """Takes in messages and events, and leaves its answers in `outbox`."""

    def __init__(self, settings: Settings) -> None:
        self.outbox: list[tuple[bytes, Message]] = []
        self.latest = Assembly(settings, self.outbox, 1)
        self.connected: set[bytes] = set()
        self._settings = settings
        self._previous: Assembly | None = None
        self._ending: Refusal | None = None  # why there will be no further generation

    @property
    def current(self) -> Assembly:
        """Servers sign up for the next generation at once, whether or not it will be wanted."""
        return self.latest if self.latest.has_workers or not self._previous else self._previous

    @property
    def has_started(self) -> bool:
        return self._previous is not None or self.latest.started

    @property
    def is_over(self) -> bool:
        current = self.current
        return current.refusal is not None or (current.finished and self._ending is not None)

    def on_message(self, sender: bytes, message: Message) -> None:
        if isinstance(message, Register):
            self._register(sender, message)
        elif isinstance(message, Goodbye):
            self.on_disconnection(sender)
        elif sender in self.connected:
            self._assembly_of(sender).on_message(sender, message)

    def on_disconnection(self, sender: bytes) -> None:
        if sender not in self.connected:
            return
        self.connected.remove(sender)
        assembly = self._assembly_of(sender)
        participant = assembly.participants[sender]
        if participant.is_present:
            assembly.on_loss(sender)
        if self._ending is None:
            reason = f"the job cannot start again, since {participant.label} has left it for good"
            self._ending = Refusal(PeerLostError.__name__, reason)
        if assembly is not self.latest:
            self.latest.fail(PeerLostError, self._ending.reason)

    def remind(self) -> None:
        self.latest.remind()

    def dismiss(self) -> None:
        """Leaves word for those that may yet call `init` again."""
        refusal = self.current.refusal or self._ending
        if refusal is not None:
            self.outbox.extend((address, refusal) for address in self.connected)

    def farewell(self, rank: int | None, name: str) -> Done | None:
        """The last message of a rank, or of the server with this name."""
        for each in self.current.participants.values():
            if each.register.process == name if each.is_server else each.settings.rank == rank:
                return each.done
        return None

    def has_lost(self, rank: int) -> bool:
        """Whether it fell silent without a last message."""
        workers = (each for each in self.current.participants.values() if not each.is_server)
        return any(each.lost for each in workers if each.settings.rank == rank)

    def _assembly_of(self, sender: bytes) -> Assembly:
        if sender in self.latest.participants or self._previous is None:
            return self.latest
        return self._previous

    def _register(self, sender: bytes, register: Register) -> None:
        refusal = self._reason_to_refuse(sender, register)
        if refusal is not None:
            self.outbox.append((sender, refusal))
            return
        if register.generation > self.latest.generation:
            self._previous = self.latest
            self.latest = Assembly(self._settings, self.outbox, register.generation)
        self.latest.admit(sender, register)
        if sender in self.latest.participants:
            self.connected.add(sender)

    def _reason_to_refuse(self, sender: bytes, register: Register) -> Refusal | None:
        if sender in self.connected:
            assembly = self._assembly_of(sender)
            own = assembly.participants[sender]
            if own.ready and own.done and register.generation == assembly.generation + 1:
                return self._ending
            reason = "this process has registered already"
        elif register.generation != 1:
            reason = "this process is of an earlier job, whose scheduler has gone; start it anew"
        elif self._previous is not None:
            reason = "its job has all its processes already; use another port"
        else:
            return None
        return Refusal(SettingsError.__name__, reason)
