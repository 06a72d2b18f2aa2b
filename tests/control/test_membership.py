"""The scheduler's decisions for an elastic job, without a socket or a clock."""

import copy

import pytest

from byteps_like import __version__
from byteps_like._config.environment import read_settings
from byteps_like._control.messages import DISMISSED, Refusal, Register
from byteps_like.server import membership
from byteps_like.server.agreement import Agreement
from byteps_like.server.membership import FINISHED, Candidate, State, dismissals, next_step
from byteps_like.server.participant import Participant

COMMON = {
    "DMLC_NUM_WORKER": "3",
    "DMLC_NUM_SERVER": "0",
    "DMLC_PS_ROOT_URI": "127.0.0.1",
    "DMLC_PS_ROOT_PORT": "1",
    "BYTEPS_MIN_WORKERS": "2",
}


def options(**variables):
    limits = {"BYTEPS_START_TIMEOUT": "10", "BYTEPS_ELASTIC_TIMEOUT": "20"}
    return read_settings(COMMON | {"DMLC_ROLE": "scheduler"} | limits | variables)


JOB = options()
RUNNING = {"is_waiting": False, "was_member": True}
BACK = {"was_member": True}


def process(name, given, commit=0, threads=1, **place):
    register = Register(__version__, "h", 1, "", COMMON | given, name, threads, 1, commit)
    return Candidate(register, read_settings(register.settings), **place)


def worker(name, machine=0, **more):
    return process(name, {"DMLC_WORKER_ID": str(machine)}, **more)


def server(name, **more):
    return process(name, {"DMLC_ROLE": "server"}, **more)


def starting(*processes, job=JOB, **more):
    """The processes' addresses are b"0", b"1" and so on."""
    return State(Agreement(job), {b"%d" % n: each for n, each in enumerate(processes)}, **more)


def started(*processes, **more):
    """The members of generation 1 had their ranks in the order given."""
    state = starting(*processes, generation=1, has_started=True, **more)
    for rank, (address, each) in enumerate(state.processes.items()):
        if each.was_member:
            state.latest[address] = Participant(each.register, each.settings, rank)
    return state


def formed(state, job=JOB):
    decision = next_step(state, job)
    assert decision.action == "form", decision.reason
    return "".join(state.processes[address].name for address in decision.processes)


def test_the_first_generation_waits_for_the_whole_job_and_ranks_by_machine():
    workers = worker("c", 2), worker("a", 0), worker("b", 1)
    waiting = next_step(starting(*workers[:2]), JOB)
    assert waiting == ("wait", [], "1 more of the 3 workers that it needs")
    assert formed(starting(*workers)) == "abc"
    assert formed(starting(*workers), options(BYTEPS_MAX_WORKERS="2")) == "ab"


def test_later_ranks_go_by_newest_commit_then_by_earlier_rank_and_newcomers_go_last():
    survivors = [worker(name, commit=n, **BACK) for name, n in zip("abc", (4, 5, 5), strict=True)]
    state = started(server("s", **BACK), worker("n"), *survivors)
    assert formed(state) == "bcans"
    assert next_step(state, JOB).reason == "membership 2 has 4 workers and 1 server"


def test_a_server_takes_part_only_with_all_of_its_threads():
    workers, thread = [worker("a", **BACK), worker("b", **BACK)], server("s", threads=2)
    assert formed(started(*workers, thread)) == "ab"
    assert formed(started(*workers, thread, thread)) == "abss"


def test_too_few_workers_wait_unless_the_job_is_finishing():
    alone = worker("a", commit=1, **BACK)
    assert next_step(started(alone), JOB).reason == "1 more of the 2 workers that it needs"
    assert formed(started(alone, is_finishing=True)) == "a"


def test_an_asynchronous_job_waits_for_a_server():
    job = options(BYTEPS_ENABLE_ASYNC="1")
    state = started(worker("a", **BACK), worker("b", **BACK), job=job)
    assert next_step(state, job).reason == "1 more of the 1 servers that it needs"


def test_a_running_generation_ends_only_if_the_next_would_differ():
    a, b = worker("a", **RUNNING), worker("b", **RUNNING)
    assert next_step(started(a, b), JOB).action == "wait"
    assert next_step(started(a, b, worker("n")), JOB)[:2] == ("end", [b"0", b"1"])
    assert next_step(started(a, b, worker("n")), options(BYTEPS_MAX_WORKERS="2")).action == "wait"
    assert next_step(started(a, b, retired={"b"}), JOB).action == "end"
    assert next_step(started(a, worker("b", **BACK)), JOB)[:2] == ("end", [b"0"])


def test_a_retired_worker_is_dismissed_once_another_has_its_commit():
    retiring, newcomers = worker("r", commit=5, **BACK), [worker("m"), worker("n")]
    state = started(*newcomers, retiring, retired={"r"})
    assert dismissals(state) == {}
    assert formed(state) == "rmn"
    state = started(worker("a", commit=5, **BACK), retiring, retired={"r"})
    assert dismissals(state) == {b"1": Refusal(DISMISSED, "its host is no longer listed")}
    assert dismissals(started(worker("r", **RUNNING), retired={"r"})) == {}


def test_a_finishing_job_dismisses_newcomers_at_once_and_servers_after_the_last_member():
    others = worker("n"), server("s", **RUNNING)
    state = started(*others, worker("a", **RUNNING), is_finishing=True)
    assert dismissals(state) == {b"0": FINISHED}
    assert dismissals(started(*others, is_finishing=True)) == {b"0": FINISHED, b"1": FINISHED}


def test_the_job_gives_up_when_no_worker_has_the_state():
    stateless = worker("a", **BACK), worker("n")
    assert formed(started(*stateless)) == "an"
    failure = next_step(started(*stateless, has_committed=True), JOB)
    assert failure.error == "JobError"
    assert failure.reason.startswith("no worker that has the training's state is left")


def test_after_the_timeout_late_members_are_evicted_and_without_any_the_job_gives_up():
    back = worker("a", commit=1, **BACK)
    state = started(back, worker("b", **RUNNING), waiting_since=100)
    assert membership.check_deadline(state, JOB, now=120).action == "wait"
    eviction = membership.check_deadline(state, JOB, now=121)
    assert eviction == ("evict", [b"1"], "it kept the others waiting for 20 s")
    assert membership.check_deadline(started(back, waiting_since=100), JOB, now=121) == Refusal(
        "DeadlineError",
        "waited 20 s (BYTEPS_ELASTIC_TIMEOUT) for 1 more of the 2 workers that it needs",
    )


def test_the_start_has_its_own_timeout_and_a_running_job_has_none():
    failure = membership.check_deadline(starting(waiting_since=100), JOB, now=111)
    assert failure.reason.startswith("waited 10 s (BYTEPS_START_TIMEOUT) for 3 more of the 3")
    assert membership.check_deadline(started(worker("a", **RUNNING)), JOB, now=1e9).action == "wait"


@pytest.mark.parametrize(
    ("newcomer", "reason"),
    [
        (worker("gone"), "has gone on without this process"),
        (server("s", threads=0), "no room"),
        (server("s", threads=65), "no room"),
        (process("a", {"DMLC_WORKER_ID": "0", "BYTEPS_MIN_WORKERS": "3"}), "is 3 here, but 2"),
    ],
)
def test_a_process_that_does_not_fit_is_refused_with_the_reason(newcomer, reason):
    assert reason in membership.admit(starting(evicted={"gone"}), newcomer.register).reason


def test_deciding_changes_no_state():
    state = started(worker("a", **BACK), worker("b", **BACK), worker("r"), retired={"r"})
    before = copy.deepcopy(vars(state) | {"agreement": state.agreement.texts()})
    assert membership.admit(state, worker("n", 9).register).worker_id == 9
    assert dismissals(state)
    assert formed(state)
    membership.check_deadline(state, JOB, now=1e9)
    assert vars(state) | {"agreement": state.agreement.texts()} == before
