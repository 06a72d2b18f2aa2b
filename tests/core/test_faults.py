"""Deaths, early exits and time-outs, with no launcher to clean up after them."""

import os
import re
import signal

import psutil
import pytest

from support.bare import FOREVER, PRELUDE, BareJob
from support.processes import BPSLAUNCH, python, wait_until
from support.tiers import TRANSPORTS, slow


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.mark.parametrize("transport", ["shm", "ucx"])
@pytest.mark.parametrize("servers", [0, slow(3)])
def test_a_killed_worker_is_named_by_every_survivor(sandbox, transport, servers):
    job = BareJob(sandbox, transport, FOREVER, workers=3, servers=servers).wait_until_training()
    victim = job.workers.pop(1).popen
    victim.kill()
    for survivor in job.workers:
        # Sooner than the heartbeat time-out could tell.
        assert "PeerLostError: tensor 'gradient' failed" in survivor.expect(1, seconds=20)
    for survivor in [*job.workers, *job.servers, job.scheduler]:
        assert f"lost rank 1 (pid {victim.pid} on " in survivor.expect(1)


def test_a_killed_server_is_named_by_every_worker(sandbox, transport):
    job = BareJob(sandbox, transport, FOREVER).wait_until_training()
    job.servers[0].popen.kill()
    for survivor in [*job.workers, job.scheduler]:
        assert "lost server 0 (pid" in survivor.expect(1, seconds=20)


@pytest.mark.slow
def test_a_death_is_noticed_by_a_rank_that_only_waits(sandbox, transport):
    body = "print('training', flush=True)\nexchange() if bps.rank() == 0 else time.sleep(100)"
    job = BareJob(sandbox, transport, body, servers=0).wait_until_training()
    job.workers[1].popen.kill()
    assert "lost rank 1" in job.workers[0].expect(1, seconds=20)


def test_a_frozen_worker_is_named(sandbox, transport):
    job = BareJob(sandbox, transport, FOREVER, BYTEPS_HEARTBEAT_TIMEOUT=3).wait_until_training()
    job.workers[1].popen.send_signal(signal.SIGSTOP)
    output = job.workers[0].expect(1)
    assert "lost rank 1" in output
    assert "frozen or cut off" in output


@pytest.mark.slow
def test_a_rank_that_holds_the_gil_is_not_taken_for_dead(sandbox, transport):
    body = "import ctypes\nif bps.rank(): ctypes.PyDLL(None).sleep(7)\nexchange()"
    job = BareJob(sandbox, transport, body, BYTEPS_HEARTBEAT_TIMEOUT=3, BYTEPS_STALL_TIME=1)
    job.workers[0].wait_for_output("does not answer; some call of its holds the GIL")
    for process in [*job.workers, *job.servers, job.scheduler]:
        process.expect(0)


@pytest.mark.parametrize("servers", [0, slow(2)])
def test_a_rank_that_exits_early_is_named(sandbox, transport, servers):
    body = "for _ in range(2 if bps.rank() else 3): exchange()"
    job = BareJob(sandbox, transport, body, servers=servers)
    output = job.workers[0].expect(1)
    assert "PeerLostError: tensor 'gradient' cannot complete: rank 1 (pid" in output
    for process in [job.workers[1], *job.servers, job.scheduler]:
        process.expect(0)


@pytest.mark.slow
def test_a_rank_that_leaves_still_serves_what_it_began(sandbox, transport):
    body = """
if bps.rank() == 1:
    bps.push_pull_async(np.ones(1 << 20, np.float32), "gradient", bps.Sum)
else:
    time.sleep(1)
    total = exchange()
    bps.shutdown()
    print("after shutdown", total.min(), total.max())
"""
    job = BareJob(sandbox, transport, body, servers=0)
    assert "after shutdown 2.0 2.0" in job.workers[0].expect(0)
    job.workers[1].expect(0)


@pytest.mark.slow
def test_ranks_that_wait_on_different_names_time_out(sandbox, transport):
    job = BareJob(sandbox, transport, "exchange(f'only{bps.rank()}')", BYTEPS_TIMEOUT="1s")
    for worker in job.workers:
        output = worker.expect(1)
        assert "DeadlineError" in output
        assert (
            "'only0' waited 1 s for rank 1" in output or "'only1' waited 1 s for rank 0" in output
        )


def test_one_stall_report_says_who_waits_for_what_and_where(sandbox, transport):
    body = """
def dawdle():
    time.sleep(100)
exchange(f"only{bps.rank()}\\n") if bps.rank() < 2 else dawdle()
"""
    stalls = {"HOROVOD_STALL_CHECK_TIME_SECONDS": 2, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": 7}
    job = BareJob(sandbox, transport, body, workers=3, BYTEPS_CHECK_DEADLOCKS=0, **stalls)
    output = "".join(worker.expect(1) for worker in job.workers[:2])
    (own,) = map(int, re.findall(r"byteps_like: rank (\d) has waited", output))
    assert f"tensor 'only{own}\\x0a' waits for rank {1 - own}, rank 2\n" in output
    assert re.search(rf"rank {1 - own} \(pid .* waits for tensor 'only{1 - own}.*is at:", output)
    assert re.search(r"rank 2 \(pid .*\) is at:\n(  .*\n)*.* in dawdle", output)
    assert "A deadlock is likely: rank 0, rank 1 wait for each other" in output
    assert "waited 7 s" in output


def test_ctrl_c_ends_a_blocked_call_and_the_job(sandbox, transport):
    body = """
handle = bps.push_pull_async(1.0, f"only{bps.rank()}")
print("training", flush=True)
handle.wait()
"""
    job = BareJob(sandbox, transport, body).wait_until_training()
    interrupted = psutil.Process(job.workers[0].popen.pid)
    wait_until(lambda: interrupted.status() == psutil.STATUS_SLEEPING)
    interrupted.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in job.workers[0].expect(-signal.SIGINT)
    assert "was interrupted" in job.workers[1].expect(1)


@pytest.mark.slow
def test_a_running_job_does_not_need_its_scheduler(sandbox, transport):
    body = "print('training', flush=True); wait_for_file(); exchange()"
    job = BareJob(sandbox, transport, body).wait_until_training()
    job.scheduler.popen.kill()
    job.scheduler.wait()
    (sandbox.folder / "go").touch()
    for process in [*job.workers, *job.servers]:
        process.expect(0)


@pytest.mark.slow
def test_a_job_without_its_scheduler_still_sees_a_freeze(sandbox, transport):
    job = BareJob(sandbox, transport, FOREVER, BYTEPS_HEARTBEAT_TIMEOUT=3).wait_until_training()
    job.scheduler.popen.kill()
    job.scheduler.wait()
    job.servers[0].popen.send_signal(signal.SIGSTOP)
    for worker in job.workers:
        assert "lost server 0" in worker.expect(1)


FORKING = """
if bps.rank() == 1:
    if os.fork() == 0:
        bps.init()
        try:
            exchange()
        except bps.JobError as error:
            print(error, flush=True)
        sys.exit()
    assert os.wait()[1] == 0
    if os.fork() == 0:
        time.sleep(1000)
    os.system("sleep 1000 &")
"""


@pytest.mark.slow
def test_children_neither_disturb_a_job_nor_hide_their_parents_death(sandbox, transport):
    job = BareJob(sandbox, transport, FORKING + FOREVER, BYTEPS_HEARTBEAT_TIMEOUT="1h")
    job.wait_until_training()
    assert "a forked child cannot take part" in job.workers[1].output
    job.workers[1].popen.kill()
    for survivor in [job.workers[0], *job.servers, job.scheduler]:
        assert "lost rank 1" in survivor.expect(1)


def test_a_one_host_job_has_no_files_and_listens_only_on_loopback(sandbox, transport):
    shared_files = set(os.listdir("/dev/shm"))  # noqa: PTH208
    command = [BPSLAUNCH, "-np", 2, "--servers", 1, "--transport", transport]
    launcher = sandbox.start([*command, *python(PRELUDE + FOREVER)])
    launcher.wait_for_output("training", 2)
    sockets = [each for process in sandbox.alive() for each in process.sockets()]
    listening = {each.laddr[0] for each in sockets if each.status == psutil.CONN_LISTEN}
    assert listening == {"127.0.0.1"}
    assert all(each.laddr[:1] in ("", "@") for each in sockets if isinstance(each.laddr, str))

    launcher.popen.kill()
    sandbox.assert_nothing_left()
    assert set(os.listdir("/dev/shm")) <= shared_files  # noqa: PTH208


@pytest.mark.slow
def test_unequal_epochs_that_have_ended_well_do_not_fail_a_later_wait(sandbox, transport):
    body = """
monitor = bps._core.job.current().monitor
monitor.count_steps(10 + bps.rank())
time.sleep(3 * bps.rank())
with monitor.ending_epoch():
    exchange()
time.sleep(3 - 3 * bps.rank())
exchange()
"""
    BareJob(sandbox, transport, body, servers=0).go_on_and_succeed()
