"""Pre-emption: a signal lets the workers save, and the rest of the job waits for them."""

import re
import shlex
import signal

import pytest

from support.bare import PRELUDE, BareJob
from support.processes import python
from support.tiers import slow

SAVING = """
steps = 0
while not bps.should_stop():
    exchange(); steps += 1
    if steps == 1: print("training", flush=True)
time.sleep(1); exchange()
print("saved step", steps)
"""


def steps_saved(*outputs):
    return re.findall(r"saved step (\d+)", "".join(outputs))


@pytest.mark.parametrize("number", [signal.SIGTERM, slow(signal.SIGUSR1)])
def test_the_launcher_passes_a_signal_on_and_waits_even_through_a_shell(sandbox, number):
    command = ["sh", "-c", f"{shlex.join(python(PRELUDE + SAVING))}; true"]
    launcher = sandbox.launch("-np", 3, "--servers", 1, "--grace-period", "1min", *command)
    launcher.wait_for_output("training", 3)
    launcher.popen.send_signal(number)
    first, *others = steps_saved(launcher.expect(128 + number, 40))
    assert others == [first, first]
    sandbox.assert_nothing_left()


@pytest.mark.slow
def test_workers_that_take_too_long_are_killed(sandbox):
    script = PRELUDE + "bps.should_stop(); print('training', flush=True); time.sleep(200)"
    launcher = sandbox.launch("-np", 2, "--grace-period", 0.5, *python(script))
    launcher.wait_for_output("training", 2)
    launcher.popen.terminate()
    assert "raise --grace-period" in launcher.expect(143)
    sandbox.assert_nothing_left()


def test_servers_and_scheduler_stay_while_the_workers_save(sandbox):
    job = BareJob(sandbox, "ucx", SAVING, BYTEPS_GRACE_PERIOD=60).wait_until_training()
    for process in (job.scheduler, *job.servers, job.workers[1]):
        process.popen.terminate()
    job.go_on_and_succeed()
    first, second = steps_saved(*(worker.output for worker in job.workers))
    assert first == second


@pytest.mark.slow
def test_a_server_ends_after_its_grace_period_if_the_job_goes_on(sandbox):
    job = BareJob(sandbox, "shm", SAVING, BYTEPS_GRACE_PERIOD=0.5).wait_until_training()
    job.servers[0].popen.terminate()
    job.servers[0].expect(143)
    assert "lost server 0" in job.workers[0].expect(1)
