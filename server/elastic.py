"""Runs an elastic job's generations, by the decisions of `membership`.

A generation ends when its engines do. Each process that is left then registers again. The next
generation forms as soon as every member of the last has either registered or gone.
"""

import functools
import secrets
import time
from collections.abc import Callable

from byteps_like._config.settings import Settings
from byteps_like._control import messages
from byteps_like._control.messages import RECONNECT_TIME, Message, Refusal, Register, Resume
from byteps_like.errors import DeadlineError, JobError, PeerLostError
from byteps_like.server import admission, membership
from byteps_like.server.agreement import Agreement
from byteps_like.server.assembly import Assembly
from byteps_like.server.participant import Participant
from byteps_like.server.reach import Reach
from byteps_like.server.status import Status, status_of
from byteps_like.server.takeover import Takeover

_NOTICE_INTERVAL = 60.0


class Memberships:
    """Takes in messages and events, and leaves its answers in `outbox`."""

    def __init__(
        self, settings: Settings, say: Callable[[str], None], may_succeed_another: bool = False
    ) -> None:
        self.outbox: list[tuple[bytes, Message]] = []
        self.failure: Refusal | None = None
        self.left_behind: list[Register] = []  # for their launchers
        # For the launcher, by the names that processes give themselves.
        self.pids: dict[str, int] = {}  # of all that have registered
        self.ever_members = set[str]()  # of any generation
        self._settings, self._say = settings, say
        self._begin(may_succeed_another)

    def _begin(self, may_succeed_another: bool) -> None:
        now = time.monotonic()
        self.state = membership.State(Agreement(self._settings), waiting_since=now)
        self.current = Assembly(self._settings, self.outbox, 0)
        self._reach = Reach(self.outbox, self._say)
        self._takeover: Takeover | None = None
        self._name = ""  # of the job, from its first generation on
        # The members of a running job need a moment to come. Newcomers must not begin another.
        self._not_before = now + RECONNECT_TIME * may_succeed_another
        self._next_notice, self._has_weighed_failure = 0.0, False

    def forget(self) -> None:
        """Begins as a new scheduler would, but keeps what the launcher has decided."""
        earlier = self.state
        self.outbox.clear()
        self._begin(may_succeed_another=True)
        self.state.retired, self.state.evicted = earlier.retired, earlier.evicted
        self.state.is_finishing = earlier.is_finishing

    @property
    def connected(self) -> set[bytes]:
        return set(self.state.processes)

    @property
    def is_ending(self) -> bool:
        return self.state.is_finishing

    @property
    def is_over(self) -> bool:
        return self.failure is not None or (self.state.is_finishing and not self.state.workers())

    def retire(self, name: str) -> None:
        """Asks that process to leave at the next commit."""
        self.state.retired.add(name)
        self._advance()

    def on_exit(self, name: str) -> None:
        """The launcher has seen that process end."""
        for address in [a for a, each in self.state.processes.items() if each.name == name]:
            self.on_disconnection(address)

    def on_message(self, sender: bytes, message: Message) -> None:
        known = self.state.processes.get(sender)
        if isinstance(message, Register):
            self._register(sender, message)
        elif isinstance(message, Resume):
            self._resume(sender, message)
        elif isinstance(message, messages.Goodbye) and known:
            self.state.is_finishing |= message.has_finished
            self._remove(sender)
        elif isinstance(message, messages.Listening | messages.PathsTried):
            if self._reach.survey is not None:
                self._reach.survey.on_message(sender, message)
        elif self._takeover is not None:
            self._takeover.on_message(sender, message)
        elif known and not known.is_waiting:
            self.current.on_message(sender, message)
            return
        self._advance()

    def on_absences(self, absent: set[bytes]) -> None:
        changed = [p for a, p in self.state.processes.items() if p.is_absent != (a in absent)]
        for each in changed:
            each.is_absent = not each.is_absent
        if changed:
            self._advance()

    def on_disconnection(self, sender: bytes) -> None:
        if sender in self.state.processes:
            self._evict([sender], "it stopped answering")
            self._advance()

    def remind(self) -> None:
        """Checks the deadline, and tells waiting processes why they wait. Call it each second."""
        self.current.remind()
        self._check_clock(time.monotonic())
        self._advance()
        self._tell_those_waiting()

    def _tell_those_waiting(self) -> None:
        missing = self._missing()
        for address, each in self.state.processes.items():
            if each.is_waiting:
                own = f"a working network, since {each.fault}" if each.fault else missing
                self.outbox.append(
                    (address, messages.Waiting(own, self._name, self.state.generation))
                )

    def _missing(self) -> str:
        if self._takeover is None:
            return membership.missing(self.state, self._settings)
        return f"{self._takeover.missing()} to join the new scheduler"

    def status(self, now: float) -> Status:
        """Between two generations the job is starting, although the last one has ended."""
        status = status_of(self.current, now)
        status["left_out"] = sorted({p.fault for p in self.state.processes.values() if p.fault})
        if self._takeover is not None or self.state.is_changing():
            status |= {"state": "starting", "missing": self._missing()}
        return status

    def dismiss(self) -> None:
        refusal = self.failure or membership.FINISHED
        self.outbox.extend((address, refusal) for address in self.state.processes)

    def _register(self, sender: bytes, register: Register) -> None:
        self.outbox.append((sender, messages.Accepted(register.generation)))
        self.pids[register.process] = register.pid
        settings = membership.admit(self.state, register)
        if isinstance(settings, Refusal):
            self.outbox.append((sender, settings))
        elif self.failure is not None:
            self.outbox.append((sender, self.failure))
        else:
            if self._takeover is not None:
                self._takeover.running.discard(sender)
            self.state.agreement.adopt(settings, "a process that came earlier")
            known = self.state.processes.get(sender)
            if known and not known.is_waiting:  # a Done that it has sent itself stands
                self.current.on_message(sender, messages.Done("it began again", 0.0))
            was_member = known is not None and known.was_member
            last = self.state.latest.get(sender)
            self.state.processes[sender] = membership.Candidate(
                register, settings, True, was_member, last is not None and last.must_hand_over
            )
            self.state.has_committed |= register.commit > 0

    def _resume(self, sender: bytes, resume: Resume) -> None:
        """For a process that this scheduler does not know, or no longer."""
        if resume.job and not self._name:
            self._name, self._takeover = resume.job, Takeover()
            self.state.waiting_since = time.monotonic()
        if resume.job not in ("", self._name):
            self.outbox.append((sender, admission.EARLIER_JOB))
            return
        if resume.phase == "running" and self._takeover is None:
            self.state.evicted.add(resume.register.process)
        self._register(sender, resume.register)
        if resume.phase == "starting" and resume.seat is not None:
            # It may have finished starting by the time that it reads this.
            self.outbox.append((sender, messages.EndGeneration(resume.seat.generation)))
            self.outbox.append((sender, Refusal.of(PeerLostError, "it has been started anew")))
        if self._takeover is not None and sender in self.state.processes:
            self._takeover.on_resume(sender, resume)

    def _take_over(self, takeover: Takeover, latest: messages.Seat) -> None:
        state, self._takeover = self.state, None
        takeover.restore(state, latest, self._settings)
        self.current = Assembly(self._settings, self.outbox, state.generation, state.agreement)
        self.current.is_complete, self.current.participants = True, state.latest
        self.current.seats = list(state.latest)
        members = [each for each in state.processes.values() if each.was_member]
        self.ever_members.update(each.name for each in members)
        self._reach.trust(members)
        self._say(f"the scheduler has taken over the job, in its membership {state.generation}")
        seated = {a for a in takeover.running if takeover.seats[a].generation == state.generation}
        if outdated := list(takeover.running & self.connected - seated):
            self._evict(outdated, "it is of an earlier membership")

    def _remove(self, address: bytes) -> None:
        if self._takeover is not None:
            self._takeover.on_exit(address)
        was_running = not self.state.processes.pop(address).is_waiting
        if was_running and self.current.participants[address].is_present:
            self.current.on_loss(address)

    def _send_away(self, refusals: dict[bytes, Refusal]) -> None:
        for address, refusal in refusals.items():
            self.outbox.append((address, refusal))
            self._remove(address)

    def _evict(self, addresses: list[bytes], reason: str) -> None:
        """Evicts whole processes, so all of a server's threads go with one."""
        names = {self.state.processes[address].name for address in addresses}
        self.state.evicted |= names
        self.left_behind += [self.state.processes[address].register for address in addresses]
        refusal = Refusal.of(JobError, f"the job has gone on without this process: {reason}")
        self._send_away({a: refusal for a, p in self.state.processes.items() if p.name in names})

    def _advance(self) -> None:
        state, now, takeover = self.state, time.monotonic(), self._takeover
        if takeover and takeover.latest and takeover.is_due(now - (state.waiting_since or now)):
            self._take_over(takeover, takeover.latest)
        if self.failure or self._takeover or (state.generation == 0 and now < self._not_before):
            return
        self._send_away(membership.dismissals(state))
        if self.current.started:
            state.has_started = True
            membership.outdate_outsiders(state)
        if self.current.has_failed and state.is_changing() and not self._has_weighed_failure:
            self._has_weighed_failure = True
            self._reach.doubt()
        is_steady = self.current.started and not state.is_changing()
        is_between = membership.awaits_only_forming(state, self._settings)
        is_short = functools.partial(membership.is_short, state, self._settings)
        self._reach.review(state, is_steady or is_between, is_short, now)
        self._carry_out(membership.next_step(state, self._settings))

    def _check_clock(self, now: float) -> None:
        state = self.state
        if self._takeover is not None:
            self._check_takeover(now - (state.waiting_since or now), now)
            return
        if self.current.started and not state.is_changing():
            state.waiting_since = None
            return
        state.waiting_since = state.waiting_since or now
        is_notice_due = now - state.waiting_since >= 1 and now > self._next_notice
        if state.has_started and state.is_changing() and is_notice_due:
            self._next_notice = now + _NOTICE_INTERVAL
            self._say(f"the job is waiting for {membership.missing(state, self._settings)}")
        self._carry_out(membership.check_deadline(state, self._settings, now))

    def _check_takeover(self, seconds: float, now: float) -> None:
        if seconds > (limit := self._settings.elastic_timeout):
            reason = f"waited {limit:g} s (BYTEPS_ELASTIC_TIMEOUT) for {self._missing()}"
            self._carry_out(Refusal.of(DeadlineError, reason))
        elif seconds > RECONNECT_TIME and now > self._next_notice:
            self._next_notice = now + _NOTICE_INTERVAL
            self._say(f"the job is waiting for {self._missing()}")

    def _carry_out(self, decision: membership.Decision | Refusal) -> None:
        if isinstance(decision, Refusal):
            self.failure = decision
            self.dismiss()
        elif decision.action == "form":
            self._form(decision.processes)
            self._say(decision.reason)
        elif decision.action == "end":
            request = messages.EndGeneration(self.state.generation)
            self.outbox.extend((address, request) for address in decision.processes)
        elif decision.action == "evict":
            self.state.waiting_since = time.monotonic()
            self._evict(decision.processes, decision.reason)

    def _form(self, ranked: list[bytes]) -> None:
        state = self.state
        state.generation, state.latest = state.generation + 1, {}
        for rank, address in enumerate(ranked):
            process = state.processes[address]
            process.is_waiting = False
            self.ever_members.add(process.name)
            state.latest[address] = Participant(
                process.register, process.settings, rank, is_leaving=process.name in state.retired
            )
        for each in state.processes.values():
            each.was_member = not each.is_waiting
        self.current = Assembly(
            self._settings, self.outbox, state.generation, state.agreement, self._reach.dead
        )
        self._name = self._name or secrets.token_hex(8)
        self.current.form(state.latest, self._name)
        self._next_notice, self._has_weighed_failure = 0.0, False
        self._tell_those_waiting()
