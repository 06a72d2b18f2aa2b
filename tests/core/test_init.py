"""What `init` can be given, `suspend` and `resume`, and the aliases."""

import sys

import pytest

from support.bare import BareJob
from support.processes import python
from support.tiers import TRANSPORTS

STATIC = """
import pytest, byteps_like as bps
with pytest.raises(ValueError, match="exists already"):
    bps.init(process_sets=[bps.ProcessSet([0, 1]), bps.ProcessSet([1, 0])])
with pytest.raises(ValueError, match="from 0 to 2"):
    bps.init(process_sets=[bps.ProcessSet([3])])
with pytest.raises(ValueError, match="list of ranks"):
    bps.init(comm="all")
Communicator = type("Intracomm", (), {"__module__": "mpi4py.MPI"})
for call in (lambda: bps.init(comm=Communicator()), lambda: bps.ProcessSet(Communicator())):
    with pytest.raises(NotImplementedError, match="needs MPI"):
        call()
even, odd = bps.ProcessSet([2, 0]), bps.ProcessSet([1])
bps.init(process_sets=[even, odd])
own = even if even.included() else odd
print(own.process_set_id, own.rank(), bps.allgather([bps.rank()], process_set=own), end=";\\n")
"""


@pytest.mark.slow
def test_static_process_sets_after_calls_that_were_refused(sandbox):
    output = sandbox.launch("-np", 3, *python(STATIC)).expect(0)
    assert all(line in output for line in ("1 0 [0 2];", "2 0 [1];", "1 1 [0 2];"))


@pytest.mark.slow
def test_process_sets_that_differ_between_ranks(sandbox):
    script = "import os, byteps_like as b\n"
    script += "b.init(process_sets=[b.ProcessSet([int(os.environ['BYTEPS_LOCAL_RANK'])])])"
    assert "different comm or process_sets" in sandbox.launch("-np", 2, *python(script)).expect(1)


COMM = """
import os, byteps_like as bps
launched = int(os.environ["DMLC_WORKER_ID"])
bps.init(comm=[1] if launched == 1 else [3, 0, 2])
first = bps.broadcast(launched, 0)
if bps.size() > 1:
    pair = bps.add_process_set([0, 2])
    assert not pair.included() or bps.broadcast(launched, 2, process_set=pair) == 2
    assert bps.cross_rank() == bps.rank() and bps.cross_size() == 3 and bps.is_homogeneous()
if bps.rank() == 0:
    assert bps.push_pull(4, op=bps.Sum) == 4
print(launched, bps.rank(), first, bps.join(), bps.allgather([launched]), end=";\\n")
"""


def test_comm_makes_jobs_of_the_listed_ranks_in_their_order(sandbox):
    output = sandbox.launch("-np", 4, "--transport", "ucx", *python(COMM)).expect(0)
    for line in ("3 0 3 0 [3 0 2];", "0 1 3 0 [3 0 2];", "2 2 3 0 [3 0 2];", "1 0 1 0 [1];"):
        assert line in output


@pytest.mark.slow
def test_a_root_is_the_rank_that_byteps_global_rank_names(sandbox):
    script = "import os, byteps_like as b\nown = int(os.environ['BYTEPS_LOCAL_RANK'])\n"
    script += "os.environ['BYTEPS_GLOBAL_RANK'] = str(1 - own); b.init()\n"
    script += "assert (b.rank(), b.local_rank(), b.broadcast(own, 0)) == (1 - own, own, 1)"
    sandbox.launch("-np", 2, *python(script)).expect(0)


RESUMING = """
import os, byteps as bps
bps.init()
rank = bps.rank()
print("first", bps.push_pull(1, op=bps.Sum))
bps.suspend()
if rank > 0:
    os.environ["DMLC_PS_ROOT_PORT"] = os.environ["NEXT_PORT"]
    bps.resume(2, 1, rank - 1)
    print("second", bps.rank(), bps.push_pull(1, op=bps.Sum))
"""


def test_suspend_and_resume_with_roles_that_import_byteps_server(sandbox):
    before, after = sandbox.cluster_settings(3, 0), sandbox.cluster_settings(2, 1)
    role = sandbox.folder / "role.py"
    role.write_text("import byteps.server")
    for settings, name in ((before, "scheduler"), (after, "scheduler"), (after, "server")):
        command = [sys.executable, "-m", "byteps_like", "--alias", "byteps", role]
        sandbox.start(command, settings | {"DMLC_ROLE": name})
    more = {"NEXT_PORT": after["DMLC_PS_ROOT_PORT"]}
    for index in range(3):
        command = ["--alias", "byteps", *python(RESUMING)]
        sandbox.role(before, "worker", *command, DMLC_WORKER_ID=index, **more)
    output = "".join(process.expect(0) for process in sandbox.processes)
    assert output.count("first 3") == 3
    assert "second 0 2" in output
    assert "second 1 2" in output


ALIASED = """
import subprocess, sys, pytest, horovod.common.exceptions as aliased, horovod
import byteps_like.horovod.common.exceptions as real
assert aliased is real and real.__spec__.name.startswith("byteps_like.")
with pytest.raises(ModuleNotFoundError, match="horovod.mxnet"):
    import horovod.mxnet
with pytest.raises(ModuleNotFoundError):
    import byteps
subprocess.run([sys.executable, "-c", "import horovod.common"], check=True)
print(horovod.__version__, __name__, sys.argv[1:])
"""


@pytest.mark.parametrize("by_launcher", [False, True])
def test_an_alias_gives_the_same_modules(sandbox, by_launcher):
    script = sandbox.folder / "a script.py"
    script.write_text(ALIASED)
    if by_launcher:
        process = sandbox.launch("--alias", "horovod", "-np", 1, sys.executable, script, "--alias")
    else:
        command = [sys.executable, "-m", "byteps_like", "--alias", "horovod", script, "--alias"]
        process = sandbox.start(command)
    assert "0.28.1 __main__ ['--alias']" in process.expect(0)


def test_an_alias_does_not_replace_a_package_that_is_in_use(sandbox):
    (sandbox.folder / "horovod.py").touch()
    script = "import horovod, byteps_like; byteps_like.alias('horovod')"
    assert "another horovod is imported already" in sandbox.start(python(script)).expect(1)


REPEATING = """
import gc, numpy as np, psutil, byteps_like as bps
def cycle(number):
    bps.init()
    total = bps.push_pull(np.full(1 << 20, number + bps.rank(), np.float32), op=bps.Sum)
    assert (total == 2 * number + 1).all()
    bps.shutdown()
def held():
    gc.collect()
    own = psutil.Process()
    maps = open("/proc/self/maps").read().count("memfd:")
    return np.array([own.num_threads(), own.num_fds(), maps, own.memory_info().rss >> 20])
for number in range(4): cycle(number)
before = held()
for number in range(20): cycle(number)
*counts, megabytes = held() - before
cycle(0)  # a rank that had exited would have ended the other's connection to the scheduler
# One tensor left over each time would make 80 MiB.
assert not any(counts) and megabytes < 20, (counts, megabytes)
"""


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_init_and_shutdown_repeat_without_a_leak(sandbox, transport):
    options = ["-np", 2, "--servers", 1, "--transport", transport]
    launcher = sandbox.launch(*options, *python(REPEATING), env={"BYTEPS_SERVER_ENGINE_THREAD": 2})
    assert launcher.expect(0) == ""
    sandbox.assert_nothing_left()


@pytest.mark.slow
def test_init_repeats_without_a_launcher(sandbox):
    for rank in range(2):
        sandbox.start(python(REPEATING), {"BYTEPS_LOCAL_SIZE": 2, "BYTEPS_LOCAL_RANK": rank})
    assert [process.expect(0) for process in sandbox.processes] == ["", ""]
    sandbox.assert_nothing_left()


@pytest.mark.slow
@pytest.mark.parametrize("late", [0, 1])
def test_a_second_init_fails_once_a_rank_has_exited(sandbox, late):
    body = f"bps.barrier(); rank = bps.rank(); bps.shutdown(); time.sleep(rank == {late})\n"
    job = BareJob(sandbox, "auto", body + "if rank == 0: bps.init()")
    assert "cannot start again, since rank 1 (pid" in job.workers[0].expect(1)
    job.scheduler.wait()
    sandbox.assert_nothing_left()


def test_bytes_in_flight_are_limited(sandbox):
    body = """
first = bps.push_pull_async(np.ones(1 << 19), "first") if bps.rank() == 0 else None
try:
    exchange()
except (bps.UsageError, bps.MismatchError) as error:
    print(error)
(first or bps.push_pull_async(np.ones(1 << 19), "first")).wait()
exchange()
filling = bps.push_pull_async(np.ones(3 << 18), "filling") if bps.rank() == 0 else None
try:
    bps.grouped_allreduce([1.0])
except (bps.UsageError, bps.MismatchError):
    (filling or bps.push_pull_async(np.ones(3 << 18), "filling")).wait()
assert bps.grouped_allreduce([2.0]) == [2.0]
"""
    job = BareJob(sandbox, "auto", body, servers=0, BYTEPS_MAX_BYTES_IN_FLIGHT="6MiB")
    for worker in job.workers:
        assert "more than 6291456 in flight; wait for earlier calls" in worker.expect(0)
