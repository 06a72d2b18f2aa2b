"""A deadlock ends the job at once. A program that only looks like one is never failed."""

import re

import pytest

from byteps_like._observe.answers import Answer
from byteps_like._observe.deadlocks import certain_cycle, suspected_cycle
from observe import waiting_programs as programs
from support.bare import BareJob
from support.processes import Sandbox, python
from support.scenarios import assert_deadlock, frame_of, part_on, run_side_by_side
from support.tiers import slow

pytestmark = pytest.mark.xdist_group("deadlocks")

DEADLOCKED = {
    programs.different_calls: {0: "tensor 'loss' from rank 1 in push_pull()", 1: "0 in barrier()"},
    programs.handles_in_another_order: {0: "'first' from rank 1 in Handle.wait()", 1: "_object()"},
    programs.ring_of_process_sets: {
        0: "rank 1 in push_pull()",
        1: "rank 2 in allgather()",
        2: "rank 0 in broadcast()",
    },
    programs.beside_a_joined_rank: {0: "in join()", 1: "'one' from rank 2", 2: "from rank 1 in"},
    programs.join_against_a_process_set: {0: "rank 1 in join()", 1: "rank 0 in push_pull()"},
    programs.joins_behind_pending_calls: {0: "rank 1 in join()", 1: "rank 0 in join()"},
    programs.against_an_iterator: {0: "in barrier()", 1: "tensor 'even_out' from rank 0 in next()"},
    programs.after_a_callback: {0: "'loss' from rank 1 in push_pull()", 1: "in barrier()"},
    programs.thousands_pending: {0: "tensor '0 2999'", 1: "tensor '1 0'"},
    programs.among_idle_helpers: {0: "'loss' from rank 1 in push_pull()", 1: "in barrier()"},
    programs.beside_and_inside_quiet_libraries: {0: "'loss' from rank 1", 1: "in barrier()"},
}
# With the reason that the stall report gives for its doubt.
LIKELY = {
    programs.sleeping_thread: "its thread 'loader' may yet make a call",
    programs.timer: "its thread 'Thread-",
    programs.thread_that_joins_a_timer: "its thread 'Thread-",
    programs.alarm_that_ends_a_wait: "its handler of SIGALRM",
    programs.timed_wait: "its thread 'loader'",
    programs.wait_with_a_timeout: "its main thread may yet make a call",
    programs.callback_that_makes_the_missing_call: "its thread 'bps-callbacks' may yet make a call",
    programs.queue_with_a_busy_feeder: "its thread 'loader'",
    programs.event_of_another_process: "its thread 'loader'",
    programs.pool_with_a_task: "its thread 'Thread-",
    programs.upload_in_a_pool: "its thread 'ThreadPoolExecutor",
    programs.upload_in_a_thread: "its thread 'loader'",
    programs.event_loop: "its thread 'loader'",
    programs.native_thread: "a native thread",
    programs.alarm: "its handler of SIGALRM",
    programs.signal_from_outside: "its handler of SIGUSR2",
    programs.check_turned_off: "",
}
ONLY_SLOW = [
    programs.slow_handler_inside_the_wait,
    programs.only_slow,
    programs.pending_but_not_awaited,
    programs.chain_to_a_slow_rank,
    programs.thread_that_waits_for_a_slow_rank,
]
QUICK = [programs.different_calls, programs.sleeping_thread]


def each_of(scenarios):
    return [
        pytest.param(each, id=each.__name__) if each in QUICK else slow(each, id=each.__name__)
        for each in scenarios
    ]


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """Of the scenarios that the selected tests need."""
    given = [getattr(item, "callspec", None) for item in request.session.items]
    wanted = {each.params.get("program") for each in given if each}
    scenarios = [each for each in [*DEADLOCKED, *LIKELY, *ONLY_SLOW] if each in wanted]
    with Sandbox(tmp_path_factory.mktemp("scenarios")) as sandbox:
        return run_side_by_side(sandbox, scenarios)


@pytest.mark.parametrize("program", each_of(DEADLOCKED))
def test_every_rank_is_told_of_a_deadlock_with_each_call_and_line(outcomes, program):
    assert_deadlock(outcomes[program], program, DEADLOCKED[program])


@pytest.mark.parametrize("program", each_of(LIKELY))
def test_a_call_that_may_yet_come_makes_a_deadlock_only_likely(outcomes, program):
    outputs, errors = outcomes[program]
    assert errors == [""] * program.size
    assert "A deadlock is likely: rank 0, rank 1 wait for each other" in "".join(outputs)
    assert LIKELY[program] in "".join(outputs)


@pytest.mark.parametrize("program", each_of(ONLY_SLOW))
def test_a_slow_program_is_neither_failed_nor_suspected(outcomes, program):
    outputs, errors = outcomes[program]
    assert not any(errors)
    assert "has waited" in "".join(outputs)
    assert "A deadlock" not in "".join(outputs)


@pytest.mark.parametrize("program", each_of([programs.sleeping_thread]))
def test_a_stall_report_has_the_users_frames_of_each_thread(outcomes, program):
    report = "".join(outcomes[program].outputs)
    assert "waits for tensor 'a' in push_pull(), and is at:" in part_on(0, report)
    assert f"Its thread 'loader' is at:\n  {frame_of(program, 'asleep')}load" in part_on(0, report)
    assert "waits for tensor 'b' in push_pull(), and is at:" in part_on(1, report)
    assert not re.search(r'File ".*(threading|byteps_like/)', report)


@pytest.mark.parametrize("program", each_of([programs.chain_to_a_slow_rank]))
def test_a_stall_report_follows_the_waits_to_the_slow_rank(outcomes, program):
    assert frame_of(program, "asleep") in part_on(2, "".join(outcomes[program].outputs))


def stuck(key, stuck_period=1, cannot_begin=()):
    return Answer({"0/0"}, {key}, {key}, "", stuck_period, 2.0, set(cannot_begin))


def test_only_two_equal_rounds_make_a_cycle_certain():
    a, b = "0/0/1/0", "0/0/2/0"
    first = {0: stuck(a), 1: stuck(b)}
    assert suspected_cycle(first) == {0: {1}, 1: {0}}
    assert certain_cycle(first, {0: stuck(a, 1, [b]), 1: stuck(b, 1, [a])}) == {0: {1}, 1: {0}}
    has_moved, has_finished_a = stuck(b, 2, [a]), stuck(b, 1, [])
    for second in ({1: has_moved}, {1: has_finished_a}, {}):
        assert certain_cycle(first, {0: stuck(a, 1, [b]), **second}) == {}


@pytest.mark.parametrize("key", ["0/0/x/y", "1/2", "0/0/-1/0", f"0/0/{2**64}/0", 7])
def test_an_answer_with_a_malformed_key_is_refused(key):
    fields = stuck("0/0/1/0").encode()
    assert Answer.decode(fields) == stuck("0/0/1/0")
    with pytest.raises(ValueError, match=r"key|literal|longer"):
        Answer.decode(fields | {"awaited": [key]})


CROSSED = "exchange(f'only {bps.rank()}')"


@pytest.mark.slow
def test_programs_that_catch_a_time_out_catch_it_and_every_process_ends(sandbox):
    body = f"try: {CROSSED}\nexcept bps.DeadlineError as error: print(repr(error))"
    job = BareJob(sandbox, "ucx", body, servers=2)
    for worker in job.workers:
        assert "DeadlockError" in worker.expect(0)
    for process in [*job.servers, job.scheduler]:
        assert "found a deadlock" in process.expect(1)


@pytest.mark.slow
def test_an_elastic_job_does_not_go_back_to_its_commit(sandbox):
    script = """
import byteps_like as bps
bps.init()
bps.elastic.run(lambda _: bps.push_pull(1.0, f"only {bps.rank()}"))(bps.elastic.ObjectState())
"""
    output = sandbox.launch("-np", 2, "--min-np", 1, *python(script)).expect(1)
    assert output.count("DeadlockError: ") == 2
    assert "going back" not in output
    sandbox.assert_nothing_left()


@pytest.mark.slow
def test_asynchronous_mode_has_deadlocks_but_a_staleness_wait_is_none(sandbox):
    body = f"""
from byteps_like._core.arrays import begin
from byteps_like._native import Collective, Request
def update(): begin(Request(Collective.UPDATE), "weights", np.ones(1)).wait()
begin(Request(Collective.SEED), "weights", np.ones(1)).wait()
if bps.rank() == 2: time.sleep({programs.SLOW})
for _ in range(4): update()
bps.barrier()
print("trained", flush=True)
{CROSSED}
"""
    job = BareJob(sandbox, "shm", body, workers=3, BYTEPS_ENABLE_ASYNC=1, BYTEPS_MAX_STALENESS=1)
    for worker in job.workers:
        assert re.search(r"trained\n.*DeadlockError: ", worker.expect(1), re.DOTALL)


@pytest.mark.slow
def test_malformed_notes_do_not_stop_the_check(sandbox):
    body = f"""
engine = bps._core.job.worker()
for note in (
    b'{{"question": 0, "stall": false, "places": true, "keys": ["0/0/-1/x", 7, "1/2"]}}',
    b'{{"question": 0, "stall": false, "places": true, "keys": ["0/0/99999999999999999999999/0"]}}',
    b'{{"number": 0, "answer": {{"places": [[1]]}}}}',
    b'[[', b'7', b'\\xff\\0', b'null', b'+[', b'.]', b'.',
):
    engine.send_note(1 - bps.rank(), note)
{CROSSED}
"""
    for worker in BareJob(sandbox, "shm", body, servers=0).workers:
        assert "DeadlockError" in worker.expect(1)
        assert "bps-monitor" not in worker.output
