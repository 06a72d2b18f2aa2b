"""The memory of results: beside a fork, when they are kept, and after a failure."""

import contextlib
import os
import resource
import subprocess
import traceback

import numpy as np
import psutil
import pytest

import byteps_like as bps
from support.bare import BareJob
from support.jobs import on_every_rank, running_job
from support.memory import MIB, mappings, shared_mib, status_mib
from support.processes import python


@pytest.fixture(scope="module", params=["host"])
def job(request, tmp_path_factory):
    with running_job(request.param, tmp_path_factory.mktemp("job")) as job:
        yield job


def result_of(value, size=MIB):
    return bps.push_pull(np.full(size // 4, value, np.float32))


def is_all(array, value):
    return array.min() == array.max() == value


@contextlib.contextmanager
def child_that_later(check):
    """Forks a child, which calls `check` once the block has ended. It closes its descriptors."""
    ready, go = os.pipe()
    if (child := os.fork()) == 0:
        code = 1
        try:
            os.dup2(ready, 0)
            os.closerange(3, 4096)
            os.read(0, 1)
            check()
            code = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)
    try:
        yield
    finally:
        os.write(go, b"x")
        status = os.waitpid(child, 0)[1]
        os.close(ready)
        os.close(go)
    assert status == 0


def check_that_parent_and_child_keep_their_own_values(size):
    kept, freed, written, output, given = (result_of(value, size) for value in range(5))
    freed = [freed]

    def check():
        for value, array in enumerate([kept, freed[0], written, output, given]):
            assert is_all(array, value), value
        kept[:] = -1

    with child_that_later(check):
        freed.clear()
        assert all(is_all(each, 9) for each in [result_of(9, size) for _ in range(3)])
        written[:] = 10 + bps.rank()
        assert is_all(bps.push_pull(written, op=bps.Max), 9 + bps.size())
        bps.push_pull(np.full_like(output, 7), out=output)
        bps.push_pull(given, op=bps.Sum, out=given)
    assert is_all(kept, 0)
    assert is_all(output, 7)
    assert is_all(given, 4 * bps.size())


@pytest.mark.parametrize("size", [4, 20_000, 3 * MIB + 12])
def test_a_child_keeps_the_values_as_of_the_fork(job, size):
    job.run(check_that_parent_and_child_keep_their_own_values, size)


@pytest.mark.slow
@on_every_rank
def test_a_child_keeps_its_values_without_spare_address_space():
    ballast = result_of(1, 40 * MIB)
    check_that_parent_and_child_keep_their_own_values(MIB)  # maps what the peers share
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (int(status_mib("VmSize") + 20) * MIB, limits[1]))
    try:
        check_that_parent_and_child_keep_their_own_values(MIB)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert is_all(ballast, 1)


@on_every_rank
def test_a_fork_amid_exchanges_disturbs_neither_them_nor_the_child():
    target, source = result_of(1, 4 * MIB), result_of(2, 4 * MIB)
    half = len(target) // 2 + 3

    def begin():
        return [
            bps.push_pull_async(target[:half], "in place", bps.Sum, target[:half]),
            bps.push_pull_async(source, "from a result", bps.Sum),
        ]

    def check():
        assert is_all(target, 1)
        assert is_all(source, 2)
        target[:] = source[:] = -1

    handles = begin() if bps.rank() == 0 else []
    with child_that_later(check):
        bps.barrier()
        _, total = (handle.wait() for handle in handles or begin())
        target[half:] = 5
    assert is_all(target[:half], bps.size())
    assert is_all(target[half:], 5)
    assert is_all(source, 2)
    assert is_all(total, 2 * bps.size())


@pytest.mark.slow
@on_every_rank
def test_a_grandchild_keeps_its_values_after_the_child_has_gone():
    held = [result_of(1)]
    (ready, go), (answer, tell) = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        if os.fork() == 0:
            os.read(ready, 1)
            os.write(tell, bytes([int(is_all(held[0], 1))]))
        os._exit(0)
    os.waitpid(child, 0)
    held.clear()
    held += [result_of(2) for _ in range(3)]
    os.write(go, b"x")
    assert os.read(answer, 1) == b"\1"
    for each in (ready, go, answer, tell):
        os.close(each)


@pytest.mark.slow
@on_every_rank
def test_many_forks_leave_nothing_behind():
    def epochs(count):
        for epoch in range(count):
            last = result_of(epoch)
            with child_that_later(lambda: None):
                last = result_of(-epoch)
            assert is_all(last, -epoch)
        bps.barrier()
        return np.array([psutil.Process().num_fds(), mappings(), shared_mib()])

    kept, before = result_of(1), epochs(5)
    # A child that has become another program holds nothing, however long it runs.
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, preexec_fn=lambda: None):
        after = epochs(60)
    assert (after - before < 5).all(), after - before
    assert is_all(kept, 1)


@pytest.mark.slow
@on_every_rank
def test_many_kept_results_take_little_shared_memory_and_few_mappings():
    before = shared_mib()
    small = [result_of(1, size) for size in (4, 2000) for _ in range(5000)]
    del small[::2]
    assert shared_mib() - before < 8
    with child_that_later(lambda: None):
        assert mappings() < 2000
    assert all(is_all(each, 1) for each in small)


BESIDE_512_MIB = """
import os, numpy as np, byteps_like as bps
from support.memory import MIB, private_mib, shared_mib
from support.processes import wait_until
bps.init()
ones = np.ones(4 * MIB, np.float32)
results = [bps.push_pull(ones) for _ in range(32)]
scalar, tail = bps.push_pull(2.0), bps.push_pull(ones[:MIB // 4])
if (child := os.fork()) == 0:
    is_right = all(each.min() == each.max() == 1 for each in results)
    print("private MiB:", private_mib(), flush=True)
    os._exit(0 if is_right and private_mib() < 50 else 1)
assert os.waitpid(child, 0)[1] == 0
del results
wait_until(lambda: shared_mib() < 8)
assert scalar == 2 and (tail == 1).all()
"""


@pytest.mark.slow
def test_a_fork_copies_no_results_and_freed_ones_go_back_around_those_kept(sandbox):
    sandbox.launch("-np", 2, *python(BESIDE_512_MIB)).expect(0)


FAILING = """
import numpy as np, pytest, byteps_like as bps
from byteps_like._core import job
from support.memory import MIB, shared_mib
kept = []
for generation in range(5):
    bps.init()
    ones = np.ones(8 * MIB, np.float32)
    large = bps.push_pull(ones)
    kept += [bps.push_pull(1.0), bps.push_pull(ones[:MIB // 4])]
    del large
    with pytest.raises(bps.JobError):
        unanswered = bps.push_pull_async(ones, f"only on rank {bps.rank()}")
        bps.barrier()
        if bps.rank() == 1:
            job.worker().abort("was told to fail")
        unanswered.wait()
    unanswered = None
    bps.shutdown()
assert shared_mib() < 10, shared_mib()
assert all((each == 1).all() for each in kept)
"""


@pytest.mark.slow
def test_results_of_failed_generations_hold_only_their_own_memory(sandbox):
    sandbox.launch("-np", 2, "--min-np", 2, *python(FAILING)).expect(0)


STALLING = """
import signal, pytest
from support.memory import shared_mib
kept, freed = exchange(), [exchange() for _ in range(8)]
if bps.rank() == 1:
    os.kill(os.getpid(), signal.SIGSTOP)
del freed
with pytest.raises(bps.PeerLostError, match="frozen"):
    exchange()
bps.shutdown()
# The kept result has 4 MiB, and half of the failed exchange was pushed to the frozen rank.
assert 6 <= shared_mib() < 10, shared_mib()
print("checked", flush=True)
"""


@pytest.mark.slow
def test_memory_that_a_frozen_peer_may_yet_add_up_stays(sandbox):
    job = BareJob(sandbox, "shm", STALLING, servers=0, BYTEPS_HEARTBEAT_TIMEOUT=3)
    job.workers[0].wait_for_output("checked")


COMPRESSING = """
import numpy as np, byteps_like as bps
from support.memory import status_mib
bps.init()
values = np.linspace(-1, 2, 1 << 16, dtype=np.float32)
def send(name, length=len(values)):
    return bps.push_pull(values[:length], name, compression=bps.Compression.onebit())
for number in range(400):
    if number == 100:
        before = status_mib("RssAnon")
    send("steady")
    send(f"name {number}")
    send("sizes", len(values) - number)
growth = status_mib("RssAnon") - before
assert growth < 20, growth
# Only a tensor that stays in use still has its feedback.
assert (send("steady") != send("fresh")).any()
assert (send("name 0") == send("fresh too")).all()
"""


@pytest.mark.slow
def test_compressors_remember_a_bounded_number_of_tensors_and_say_so(sandbox):
    env = {"BYTEPS_MAX_COMPRESSED_TENSORS": 40}
    output = sandbox.launch("-np", 2, *python(COMPRESSING), env=env).expect(0)
    assert output.count("has compressed 30 different tensors") == 1
    assert output.count("forgets the feedback and momentum") == 2
