"""One generation at the scheduler, from the first registration to the last member's end."""

import time
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from byteps_like._config.settings import Settings
from byteps_like._control import messages
from byteps_like._control.messages import Message, Refusal, Register, Waiting
from byteps_like.errors import PeerLostError, SettingsError
from byteps_like.server import admission, planning, subnets
from byteps_like.server.agreement import Agreement
from byteps_like.server.participant import Participant, index_order
from byteps_like.server.survey import Survey, tcp_networks

_NEIGHBOURS_TRIED = 8


class Assembly:
    """Takes in messages and events, and leaves its answers in `outbox`."""

    def __init__(
        self,
        settings: Settings,
        outbox: list[tuple[bytes, Message]],
        generation: int,
        agreement: Agreement | None = None,
        dead_networks: Collection[str] = (),
    ) -> None:
        self.outbox, self.generation = outbox, generation
        self.participants: dict[bytes, Participant] = {}
        self.refusal: Refusal | None = None  # why the job will never start
        self.is_complete = False  # all members are known, and have been sent their rosters
        self.seats: list[bytes] = []  # then their addresses, by index
        self.dead_networks = set(dead_networks)
        self._settings = settings
        self._survey: Survey | None = None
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
        if self.is_complete:
            return [self.participants[address] for address in self.seats]
        return sorted(self.participants.values(), key=index_order)

    def losses(self) -> dict[bytes, bool]:
        """The members that some peer has lost, and whether one saw their link break."""
        found: dict[bytes, bool] = {}
        for each in self.participants.values():
            for index, has_hung_up in each.lost_peers:
                if index < len(self.seats):
                    found[self.seats[index]] = has_hung_up or found.get(self.seats[index], False)
        return found

    @property
    def has_failed(self) -> bool:
        return any(each.has_failed for each in self.participants.values())

    def on_message(self, sender: bytes, message: Message) -> None:
        """The sender must be a participant."""
        participant = self.participants[sender]
        participant.heard_at = time.monotonic()
        if self._survey is not None:
            self._survey.on_message(sender, message)
            self._form_if_surveyed()
        may_report = self.is_complete and participant.report is None and not participant.ready
        if isinstance(message, messages.Report) and may_report:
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
        self._form_if_surveyed()
        if self.refusal is None:
            self._tell_those_waiting(Waiting(self.missing()))

    def missing(self) -> str:
        if self.is_complete:
            return admission.not_ready(self.participants.values())
        if self._survey is not None:
            return "a trial of the paths between the hosts"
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
            self._begin_survey()
        else:
            self.outbox.append((sender, Waiting(self.missing())))
            self.fail(admission.exit_failure(admitted, self._exited))

    def _begin_survey(self) -> None:
        """The engines would find a dead path, but not one that drops only full packets."""
        everyone, agreed = self.participants.values(), self._agreement.texts()
        networks = tcp_networks(everyone, agreed) if self.generation == 1 else {}
        hosts = list({subnets.host_of(each.register) for each in everyone})
        places = {host: place for place, host in enumerate(hosts)}

        def neighbours(host: subnets.Host) -> list[subnets.Host]:
            steps = range(1, min(len(hosts), _NEIGHBOURS_TRIED + 1))
            return [hosts[(places[host] + step) % len(hosts)] for step in steps]

        now = time.monotonic()
        self._survey = Survey(self.participants, networks, neighbours, self.outbox, now)
        self._form_if_surveyed()

    def _form_if_surveyed(self) -> None:
        if self._survey is None or not self._survey.is_over(time.monotonic()):
            return
        survey, self._survey = self._survey, None
        first, warnings = next(iter(survey.networks), None), []
        for fault in sorted(survey.faults):
            if fault.network == first:
                self.fail(Refusal.of(SettingsError, str(fault)) if fault.passing_mtu else None)
            elif fault.network not in self.dead_networks:
                self.dead_networks.add(fault.network)
                warnings.append(fault.as_loss_of_network())
        if self.refusal is None:
            self.form(self.participants, warnings=warnings)

    def form(
        self, members: dict[bytes, Participant], job: str = "", warnings: Sequence[str] = ()
    ) -> None:
        """Fixes the membership, and sends each member its roster."""
        self.participants, self.is_complete = members, True
        self.seats = sorted(members, key=lambda address: index_order(members[address]))
        agreed, digests = self._agreement.texts(), b"".join(map(messages.digest_of, self.seats))
        rosters = planning.rosters(self.everyone(), self.generation, agreed, self.dead_networks)
        rosters[0] = replace(rosters[0], warnings=list(warnings))
        for address, roster in zip(self.seats, rosters, strict=True):
            self.outbox.append((address, replace(roster, job=job, members=digests)))

    def _send_plan_if_complete(self) -> None:
        if all(each.report is not None for each in self.participants.values()):
            self._is_planned = True
            plan = planning.plan(self.everyone(), self._agreement.texts(), self.dead_networks)
            self._tell_those_waiting(plan)
