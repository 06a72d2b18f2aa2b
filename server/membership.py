"""The decisions for an elastic job: who is admitted, ranked and dismissed, and when it gives up.

These functions are pure. `job` is the scheduler's settings, and processes go by their addresses
on the scheduler's socket. `Memberships` keeps the state, and carries the decisions out.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec.structs import replace

from byteps_like._config.environment import read_settings
from byteps_like._config.settings import MAX_PROCESSES, Settings
from byteps_like._control.messages import DISMISSED, Refusal, Register
from byteps_like.errors import DeadlineError, JobError, SettingsError
from byteps_like.server.admission import not_ready
from byteps_like.server.agreement import Agreement
from byteps_like.server.participant import (
    MOST_THREADS,
    Participant,
    Process,
    abbreviated,
    label_of,
)

FINISHED = Refusal(DISMISSED, "the job has finished")


@dataclass
class Candidate(Process):
    is_waiting: bool = True  # for the next generation; otherwise it runs in the current one
    was_member: bool = False  # of the latest generation
    holds_rows: bool = False  # of tables, and has had no chance to hand them over
    is_absent: bool = False  # it has no connection to the scheduler just now
    is_barred: bool = False  # its host's paths have not been tried, or have failed
    fault: str = ""  # what has failed

    @property
    def is_eligible(self) -> bool:
        return not self.is_barred and (self.was_member or not self.is_absent)


@dataclass
class State:
    agreement: Agreement
    processes: dict[bytes, Candidate] = field(default_factory=dict)  # the oldest first
    generation: int = 0  # the latest that has formed
    latest: dict[bytes, Participant] = field(default_factory=dict)  # its members, by rank
    retired: set[str] = field(default_factory=set)  # names of processes that are asked to leave
    evicted: set[str] = field(default_factory=set)  # names of those that the job went on without
    has_started: bool = False
    has_committed: bool = False
    is_finishing: bool = False  # a worker has done all its training, and left
    is_surveying: bool = False  # paths are being tried
    waiting_since: float | None = None  # None while a generation runs undisturbed

    def workers(self) -> list[Candidate]:
        return [each for each in self.processes.values() if not each.is_server]

    def members(self) -> dict[bytes, Candidate]:
        return {address: each for address, each in self.processes.items() if not each.is_waiting}

    def is_changing(self) -> bool:
        """Whether a worker of the latest generation waits for the next, or there has been none."""
        is_back = any(each.is_waiting and each.was_member for each in self.workers())
        return is_back or self.generation == 0


class Decision(NamedTuple):
    """`form` a generation of `processes`, in rank order; ask them to `end` theirs at the next
    commit; `evict` them from the job; or `wait`."""

    action: Literal["form", "end", "evict", "wait"]
    processes: list[bytes]
    reason: str


def admit(state: State, register: Register) -> Settings | Refusal:
    """Returns the newcomer's settings if it may join, and otherwise why it may not."""
    try:
        settings = state.agreement.read(register)
        state.agreement.check(settings, {})
        if register.process in state.evicted:
            return Refusal.of(JobError, "the job has gone on without this process; start it anew")
        if not 1 <= register.threads <= MOST_THREADS or len(state.processes) >= MAX_PROCESSES:
            raise SettingsError("the job has no room for this process")
    except SettingsError as error:
        return Refusal.of(SettingsError, str(error))
    return settings


def dismissals(state: State) -> dict[bytes, Refusal]:
    """The processes that the job no longer needs, each with the reason."""
    dismissed = {}
    if state.is_finishing:
        is_over = not any(each.was_member for each in state.workers())
        for address, each in state.processes.items():
            if is_over or not (each.was_member or each.is_server):
                dismissed[address] = FINISHED
    waiting = {a: p for a, p in state.processes.items() if p.is_waiting and a not in dismissed}
    staying = [p for p in waiting.values() if not p.is_server and p.name not in state.retired]
    newest = max((each.register.commit for each in staying), default=0)
    for address, each in waiting.items():
        # A retired process stays to hand over its rows, or a newer commit than all others have.
        if each.name in state.retired and each.register.commit <= newest and not each.holds_rows:
            dismissed[address] = Refusal(DISMISSED, "its host is no longer listed")
    return dismissed


def next_step(state: State, job: Settings) -> Decision | Refusal:
    """Whether a generation forms or ends now. A Refusal means that the job gives up."""
    if _has_lost_all_state(state):
        return Refusal.of(
            JobError,
            "no worker that has the training's state is left; run the job again, which resumes "
            "from its backup if it keeps one",
        )
    chosen, members = _choose(state, job), list(state.members())
    if not members:
        shortfall = _delay(state) or _shortfall(state, job, chosen)
        return Decision("wait", [], shortfall) if shortfall else _form(state, chosen)
    if state.is_changing():
        return Decision("end", members, "a member waits for the next generation")
    # An asynchronous generation outlives its workers, so it can run with too few.
    if not state.is_finishing and (set(chosen) != set(members) or _shortfall(state, job, chosen)):
        return Decision("end", members, "processes have come or gone")
    return Decision("wait", [], "the running generation needs no change")


def check_deadline(state: State, job: Settings, now: float) -> Decision | Refusal:
    """After too long a wait, evicts the members that hold up a change, or else gives up."""
    limit = job.elastic_timeout if state.has_started else job.start_timeout
    if state.waiting_since is None or now - state.waiting_since <= limit:
        return Decision("wait", [], "the deadline has not passed")
    if state.is_changing() and (late := list(state.members())):
        return Decision("evict", late, f"it kept the others waiting for {limit:g} s")
    variable = "BYTEPS_ELASTIC_TIMEOUT" if state.has_started else "BYTEPS_START_TIMEOUT"
    awaited = missing(state, job) if state.is_changing() else not_ready(state.latest.values())
    return Refusal.of(DeadlineError, f"waited {limit:g} s ({variable}) for {awaited}")


def missing(state: State, job: Settings) -> str:
    """Says what the waiting processes wait for."""
    if not state.is_changing():
        return "the next commit, or a free place"
    late = abbreviated([label_of("a process", each.register) for each in state.members().values()])
    chosen = _choose(state, job)
    awaited = _delay(state) or _shortfall(state, job, chosen)
    faults = sorted({each.fault for each in state.processes.values() if each.fault})
    if late and not awaited:
        return f"{late} to leave the last membership"
    return f"{awaited} ({abbreviated(faults)})" if faults else awaited


def outdate_outsiders(state: State) -> None:
    """Once a generation runs without a process, going back to its commit would lose work."""
    for each in state.processes.values():
        if each.register.commit and not each.was_member:
            each.register = replace(each.register, commit=0)


def awaits_only_forming(state: State, job: Settings) -> bool:
    """Whether everyone is there and waiting."""
    return not state.members() and not _away(state) and _is_complete(state, job)


def is_short(state: State, job: Settings) -> bool:
    """Whether no generation runs, and the processes that may be seated are too few for one."""
    return not state.members() and bool(_shortfall(state, job, _choose(state, job)))


def _is_complete(state: State, job: Settings) -> bool:
    """Whether all processes have come that the job is to begin with, on good hosts or bad."""
    return state.generation > 0 or not _lack(_count(state, _whole(state)), _at_start(state, job))


def _delay(state: State) -> str:
    if state.is_surveying:
        return "a trial of the paths between the hosts"
    away = _away(state)
    return f"{label_of('a process', away[0].register)} to connect again" if away else ""


def _away(state: State) -> list[Candidate]:
    return [each for each in state.processes.values() if each.is_absent and each.was_member]


def _whole(state: State) -> list[bytes]:
    """The processes that stay, and are there with all their threads."""
    staying = {a: p for a, p in state.processes.items() if p.name not in state.retired}
    staying = {a: p for a, p in staying.items() if p.was_member or not p.is_absent}
    threads = Counter(each.name for each in staying.values())
    return [
        a for a, p in staying.items() if not p.is_server or threads[p.name] == p.register.threads
    ]


def _choose(state: State, job: Settings) -> list[bytes]:
    """Picks the next generation: the workers, with the newest commit first, then the servers."""
    staying = {a: state.processes[a] for a in _whole(state) if not state.processes[a].is_barred}
    workers = [address for address, each in staying.items() if not each.is_server]
    if state.generation == 0:
        workers.sort(key=lambda a: (staying[a].settings.worker_id, staying[a].settings.local_rank))
    else:
        ranks = {address: rank for rank, address in enumerate(state.latest)}
        workers.sort(key=lambda a: (-staying[a].register.commit, ranks.get(a, len(ranks))))
    return workers[: job.max_workers] + [a for a, each in staying.items() if each.is_server]


def _form(state: State, chosen: list[bytes]) -> Decision:
    # A retired process that was not dismissed has something that nobody else has.
    retired = [a for a, p in state.processes.items() if p.name in state.retired and p.is_eligible]
    ranked = chosen + retired
    ranked.sort(key=lambda a: (state.processes[a].is_server, -state.processes[a].register.commit))
    counts = [f"{n} {role}{'' if n == 1 else 's'}" for role, n in _count(state, ranked).items()]
    return Decision("form", ranked, f"membership {state.generation + 1} has {' and '.join(counts)}")


def _count(state: State, addresses: list[bytes]) -> dict[str, int]:
    """Counts workers and servers. The threads of one server count once."""
    processes = [state.processes[address] for address in addresses]
    servers = {each.name for each in processes if each.is_server}
    return {"worker": sum(not each.is_server for each in processes), "server": len(servers)}


def _shortfall(state: State, job: Settings, chosen: list[bytes]) -> str:
    """Says how many more processes a generation needs than these. Empty if they are enough."""
    if not _is_complete(state, job):
        return _lack(_count(state, _whole(state)), _at_start(state, job))
    workers = 1 if state.is_finishing else job.min_workers or 1
    is_asynchronous = read_settings(state.agreement.texts()).asynchronous
    if lack := _lack(_count(state, chosen), {"worker": workers, "server": int(is_asynchronous)}):
        return lack
    has_state = not state.has_started or any(_has_state(state, state.processes[a]) for a in chosen)
    retired = [p for p in state.workers() if p.name in state.retired and p.is_eligible]
    if has_state or state.is_finishing or any(_has_state(state, each) for each in retired):
        return ""
    return "a worker that has the training's state"


def _at_start(state: State, job: Settings) -> dict[str, int]:
    first = next((each.settings for each in state.workers()), job)
    local_size = (job if "BYTEPS_LOCAL_SIZE" in job.given else first).local_size
    workers = max(job.stated_size or job.machines * local_size, job.min_workers or 1)
    return {"worker": min(workers, job.max_workers or MAX_PROCESSES), "server": job.servers}


def _lack(present: dict[str, int], least: dict[str, int]) -> str:
    return " and ".join(
        f"{needed - present[role]} more of the {needed} {role}s that it needs"
        for role, needed in least.items()
        if present[role] < needed
    )


def _has_lost_all_state(state: State) -> bool:
    if not state.has_started or state.is_finishing:
        return False
    return not any(_has_state(state, each) for each in state.workers())


def _has_state(state: State, process: Candidate) -> bool:
    is_untouched = process.was_member and not state.has_committed
    has_state = not process.is_waiting or process.register.commit > 0 or is_untouched
    return has_state and not process.is_server
