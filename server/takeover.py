"""What a scheduler that was started anew learns of a running elastic job from its processes.

It takes over only once each member of the latest generation has come or is known to have exited.
A member that it lacks might still follow the old scheduler, and the job would then split in two.
"""

import dataclasses
from dataclasses import dataclass, field

from msgspec.structs import replace

from byteps_like._config.settings import Settings
from byteps_like._control import messages
from byteps_like._control.messages import DIGEST_BYTES, Done, Register, Resume, Seat, digest_of
from byteps_like.server.membership import State
from byteps_like.server.participant import Participant, abbreviated


@dataclass
class Takeover:
    latest: Seat | None = None  # any seat of the latest generation that some process knows
    seats: dict[bytes, Seat] = field(default_factory=dict)  # by address
    running: set[bytes] = field(default_factory=set)  # those that have not registered since
    _members: list[bytes] = field(default_factory=list)  # of the latest generation: their digests
    _come: dict[bytes, bytes] = field(default_factory=dict)  # addresses, by digest
    _awaited: set[bytes] = field(default_factory=set)  # digests, like the next two
    _hung_up: set[bytes] = field(default_factory=set)
    _gone: set[bytes] = field(default_factory=set)

    def on_resume(self, sender: bytes, resume: Resume) -> None:
        self._come[digest_of(sender)] = sender
        self._awaited.discard(digest_of(sender))
        if (seat := resume.seat) is None:
            return
        self.seats[sender] = seat
        self.running |= {sender} if resume.phase == "running" else set()
        if self.latest is None or seat.generation > self.latest.generation:
            starts = range(0, len(seat.members), DIGEST_BYTES)
            self._members = [seat.members[at : at + DIGEST_BYTES] for at in starts]
            self.latest, self._hung_up = seat, set()
            self._awaited = set(self._members) - self._come.keys() - self._gone
        self._note_losses(seat, seat.done.lost if seat.done else [])

    def on_message(self, sender: bytes, message: messages.Message) -> None:
        if isinstance(message, messages.Progress | Done) and sender in self.running:
            self._note_losses(self.seats[sender], message.lost)
            if isinstance(message, Done):
                self.seats[sender] = replace(self.seats[sender], done=message)

    def on_exit(self, sender: bytes) -> None:
        self._come.pop(digest_of(sender), None)
        self._gone.add(digest_of(sender))

    def _note_losses(self, seat: Seat, lost: list[tuple[int, bool]]) -> None:
        if self.latest is not None and seat.generation == self.latest.generation:
            indices = [i for i, has_hung_up in lost if has_hung_up and i < len(self._members)]
            self._hung_up |= {self._members[index] for index in indices}

    def is_due(self, seconds: float) -> bool:
        """A member whose links were only reset is alive, so it gets time to come."""
        time_to_come = messages.RECONNECT_TIME + messages.report_interval(len(self._members))
        has_waited = not self._awaited or seconds > time_to_come
        return self.latest is not None and has_waited and self._awaited <= self._hung_up

    def restore(self, state: State, latest: Seat, job: Settings) -> None:
        """Sets up the latest generation as the old scheduler had it."""
        state.generation, state.has_started = latest.generation, True
        for index, digest in enumerate(self._members):
            if (address := self._come.get(digest)) is None:
                state.latest[b"\0%d" % index] = _stand_in(index, latest, job)
                continue
            process = state.processes[address]
            member = Participant(process.register, process.settings, index, ready=True)
            if seat := self.seats.get(address):
                member.report, member.is_leaving = seat.report, seat.is_leaving
            member.done = self._last_word(address, latest)
            process.was_member, process.holds_rows = True, member.must_hand_over
            process.is_waiting = address not in self.running
            state.latest[address] = member

    def missing(self) -> str:
        if self.latest is None:
            return "a member of the running job"
        awaited = self._awaited - self._hung_up or self._awaited
        return abbreviated(
            [
                f"rank {index}" if index < self.latest.workers else "a server"
                for index, digest in enumerate(self._members)
                if digest in awaited
            ]
        )

    def _last_word(self, address: bytes, latest: Seat) -> Done | None:
        """What a member has said of the latest generation. None if it is still running in it."""
        seat = self.seats.get(address)
        if seat is None or seat.generation != latest.generation:
            return Done("it never took its seat", 0.0)
        return seat.done or (None if address in self.running else Done("it began again", 0.0))


def _stand_in(index: int, seat: Seat, job: Settings) -> Participant:
    """For a member that had exited before this scheduler began."""
    role = "worker" if index < seat.workers else "server"
    register = Register("", "an unknown host", 0, "", {}, f"unknown {index}", 1, 0)
    return Participant(register, dataclasses.replace(job, role=role), index, ready=True, lost=True)
