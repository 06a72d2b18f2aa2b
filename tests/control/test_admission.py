"""The scheduler's decisions for a job of a fixed size, without a socket or a clock."""

import pytest

from byteps_like import __version__
from byteps_like._config.environment import read_settings
from byteps_like._control.messages import Done, Refusal, Register, Report
from byteps_like.server import admission
from byteps_like.server.agreement import Agreement
from byteps_like.server.participant import Participant

COMMON = {
    "DMLC_NUM_WORKER": "2",
    "DMLC_NUM_SERVER": "1",
    "DMLC_PS_ROOT_URI": "127.0.0.1",
    "DMLC_PS_ROOT_PORT": "1",
    "BYTEPS_START_TIMEOUT": "10",
}
JOB = read_settings(COMMON | {"DMLC_ROLE": "scheduler", "BYTEPS_TIMEOUT": "60"})


def worker(machine, version=__version__, **variables):
    given = COMMON | {"DMLC_WORKER_ID": str(machine)} | variables
    return Register(version, "h", 100 + machine, "", given, f"w{machine}", 1, 1)


def server(name="s", threads=1):
    return Register(__version__, "h", 7, "", COMMON | {"DMLC_ROLE": "server"}, name, threads, 1)


def admitted(*registers):
    settings = [read_settings(each.settings) for each in registers]
    return [Participant(r, s, s.rank) for r, s in zip(registers, settings, strict=True)]


@pytest.mark.parametrize(
    ("earlier", "newcomer", "reason"),
    [
        ([], worker(0, version="0.0"), f"has byteps_like 0.0, but the job has {__version__}"),
        ([], worker(0, DMLC_NUM_WORKER="3"), "DMLC_NUM_WORKER is 3 here, but 2 for the scheduler"),
        ([], worker(0, DMLC_NUM_SERVER="0"), "DMLC_NUM_SERVER is 0 here, but 1 for the scheduler"),
        ([], worker(0, BYTEPS_TIMEOUT="2min"), "BYTEPS_TIMEOUT is 120.0 here, but 60.0"),
        ([], worker(0, BYTEPS_MIN_WORKERS="1"), "BYTEPS_MIN_WORKERS is 1 here, but unset"),
        ([], worker(0, BYTEPS_SIZE="2", BYTEPS_RANK="0"), "BYTEPS_SIZE is 2 here, but unset"),
        ([worker(0)], worker(1, BYTEPS_LOCAL_SIZE="2"), "is 2 here, but 1 for other ranks"),
        ([worker(0)], worker(0), "rank 0 (pid 100 on h) has that rank already"),
        ([server()], server("another"), "has all 1 servers"),
        ([server()], server(), "its threads disagree"),
        ([server(threads=2)], server(threads=3), "its threads disagree"),
        ([], server(threads=65), "its threads disagree"),
        ([worker(0), worker(1), server()], worker(0), "has all its processes already"),
    ],
)
def test_a_process_that_does_not_fit_is_refused_with_the_reason(earlier, newcomer, reason):
    refusal = admission.admit(admitted(*earlier), JOB, Agreement(JOB), newcomer)
    assert refusal.error == "SettingsError"
    assert reason in refusal.reason


def test_equal_values_may_be_written_differently():
    assert admission.admit([], JOB, Agreement(JOB), worker(1, BYTEPS_TIMEOUT="1min")).rank == 1


def test_a_generation_forms_with_every_rank_and_every_thread_of_every_server():
    everyone = admitted(worker(1), server(threads=2), worker(0), server(threads=2))
    assert [admission.has_everyone(everyone[:n], JOB) for n in range(5)] == [False] * 4 + [True]
    assert admission.missing(everyone[:1], JOB) == "rank 0 (DMLC_WORKER_ID=0) and 1 of 1 servers"


def test_the_first_worker_tells_how_many_workers_a_machine_has():
    first = admitted(server(), worker(0, BYTEPS_LOCAL_SIZE="2"), worker(1, BYTEPS_LOCAL_SIZE="2"))
    assert admission.missing(first, JOB) == "rank 1 (DMLC_WORKER_ID=0), rank 3 (DMLC_WORKER_ID=1)"


def test_the_job_gives_up_after_the_start_timeout_and_names_who_is_late():
    everyone = admitted(worker(0), server(), worker(1))
    assert admission.start_failure(everyone[:2], JOB, began=100, now=110) is None
    assert admission.start_failure(everyone[:2], JOB, began=100, now=111) == Refusal(
        "DeadlineError", "waited 10 s (BYTEPS_START_TIMEOUT) for rank 1 (DMLC_WORKER_ID=1)"
    )
    everyone[0].report = everyone[2].report = Report(0, b"", 0.0, "")
    late = admission.start_failure(everyone, JOB, began=100, now=111)
    assert late.reason.endswith("for a server (pid 7 on h)")


def test_an_early_exit_fails_the_start_only_once_a_worker_waits():
    assert admission.exit_failure(admitted(server()), "rank 1") is None
    assert admission.exit_failure(admitted(worker(0)), "") is None
    failure = admission.exit_failure(admitted(worker(0)), "rank 1")
    assert failure.reason == "rank 1 exited without calling init()"


def test_only_a_member_that_has_left_its_generation_may_ask_for_the_next():
    (member,) = admitted(worker(0))
    assert admission.check_generation(1, 1, None) is None
    assert "of an earlier job" in admission.check_generation(2, 1, None).reason
    assert "all its processes" in admission.check_generation(1, 2, None).reason
    assert "registered already" in admission.check_generation(2, 1, member).reason
    member.ready, member.done = True, Done("", 0.0)
    assert admission.check_generation(2, 1, member) is None
    assert "registered already" in admission.check_generation(3, 1, member).reason
