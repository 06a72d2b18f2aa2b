"""One generation at the scheduler, from the first registration to the last member's end."""

import time

from byteps_like._config.settings import Settings
from byteps_like._control import messages
from byteps_like._control.messages import Message, Refusal, Register, Waiting
from byteps_like.errors import PeerLostError
from byteps_like.server import admission, planning
from byteps_like.server.agreement import Agreement
from byteps_like.server.participant import Participant, index_order


class Assembly:
    """Takes in messages and events, and leaves its answers in `outbox`."""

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
        self.is_complete = False  # all members are known, and have been sent their rosters
        self._settings = settings
        self._agreement = agreement or Agreement(settings)
        self._is_planned = False
        self._exited = ""  # the first process that exited before the generation was complete

    @property
    def started(self) -> bool:
        return self.is_complete and all(each.ready for each in self.participants.values())

    @property
    def finished(self) -> bool:
        return self.is_complete and not any(each.is_present for each in self.participants.values())

    def everyone(self) -> list[Participant]:
        """By index: the ranks, then the servers' threads."""
        return sorted(self.participants.values(), key=index_order)

    def on_message(self, sender: bytes, message: Message) -> None:
        """The sender must be a participant."""
        participant = self.participants[sender]
        participant.heard_at = time.monotonic()
        if isinstance(message, messages.Report) and self.is_complete and participant.report is None:
            participant.report = message
            self._send_plan_if_complete()
        elif isinstance(message, messages.Ready) and self._is_planned:
            participant.ready = True
        elif isinstance(message, messages.Progress):
            participant.reports.append(message)
        elif isinstance(message, messages.Done) and participant.done is None:
            participant.done = message
            if not participant.ready:
                reason = f"{participant.label} gave up: {message.failure}"
                self.fail(Refusal.of(PeerLostError, reason))
            elif message.failure:
                self.fail(Refusal.of(PeerLostError, message.failure))

    def on_loss(self, sender: bytes) -> None:
        participant = self.participants[sender]
        participant.lost = True
        self.fail(Refusal.of(PeerLostError, f"lost {participant.label} during start-up"))

    def on_exit(self, label: str) -> None:
        """The launcher saw a process end. That fails the start only once a worker registers."""
        if not self.is_complete:
            self._exited = self._exited or label
            self.fail(admission.exit_failure(self.participants.values(), self._exited))

    def fail(self, refusal: Refusal | None) -> None:
        """Ends the start-up, if there is a refusal. A running job's engines find its faults."""
        if refusal is not None and self.refusal is None and not self.started:
            self.refusal = refusal
            self._tell_those_waiting(refusal)

    def remind(self) -> None:
        if self.refusal is None:
            self._tell_those_waiting(Waiting(self.missing()))

    def missing(self) -> str:
        if self.is_complete:
            return admission.not_ready(self.participants.values())
        return admission.missing(self.participants.values(), self._settings)

    def _tell_those_waiting(self, message: Message) -> None:
        for address, participant in self.participants.items():
            if participant.is_present and not participant.ready:
                self.outbox.append((address, message))

    def admit(self, sender: bytes, register: Register) -> None:
        admitted = self.participants.values()
        outcome = self.refusal or admission.admit(
            admitted, self._settings, self._agreement, register
        )
        if isinstance(outcome, Refusal):
            self.outbox.append((sender, outcome))
            return
        self.participants[sender] = Participant(register, outcome, outcome.rank)
        self._agreement.adopt(outcome, self.participants[sender].label)
        if admission.has_everyone(admitted, self._settings):
            self.form(self.participants)
        else:
            self.outbox.append((sender, Waiting(self.missing())))
            self.fail(admission.exit_failure(admitted, self._exited))

    def form(self, members: dict[bytes, Participant]) -> None:
        """Fixes the membership, and sends each member its roster."""
        self.participants, self.is_complete = members, True
        addresses = sorted(members, key=lambda address: index_order(members[address]))
        rosters = planning.rosters(self.everyone(), self.generation, self._agreement.texts())
        self.outbox.extend(zip(addresses, rosters, strict=True))

    def _send_plan_if_complete(self) -> None:
        if all(each.report is not None for each in self.participants.values()):
            self._is_planned = True
            self._tell_those_waiting(planning.plan(self.everyone(), self._agreement.texts()))
