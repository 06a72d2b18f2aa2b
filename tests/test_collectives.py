"""The NumPy API, in every layout."""

import functools
import os
import threading

import ml_dtypes
import numpy as np
import pytest

import byteps_like as bps
from support.jobs import NAMESPACES, ONE_HOST, on_every_rank, running_job
from support.sums import check_random_sums


@pytest.fixture(scope="module", params=[*ONE_HOST, *NAMESPACES])
def job(request, tmp_path_factory):
    with running_job(request.param, tmp_path_factory.mktemp("job")) as job:
        yield job


def rank_sum():
    return sum(range(1, bps.size() + 1))


def test_ranks_and_sizes(job):
    places = job.run(lambda: (bps.rank(), bps.size(), bps.local_rank(), bps.local_size()))
    local_size = places[0][3]
    assert places == [(rank, job.size, rank % local_size, local_size) for rank in range(job.size)]


def test_random_sums_match_numpy(job):
    assert len(set(job.run(check_random_sums, 1, 1 << 20))) == 1


def test_bits_do_not_depend_on_who_arrives_first(job):
    def noisy_sum(late_rank):
        values = np.random.default_rng(bps.rank()).standard_normal(300_000, np.float32)
        threading.Event().wait(0.05 if bps.rank() == late_rank else 0)
        return bps.push_pull(values, "noise").tobytes()

    assert len({bits for late in range(job.size) for bits in job.run(noisy_sum, late)}) == 1


@on_every_rank
def test_average_is_the_default_and_that_of_integers_is_float64():
    assert bps.push_pull(float(bps.rank() + 1)) == rank_sum() / bps.size()
    mean = bps.push_pull(np.full(3, 127 - bps.rank(), np.int8))
    assert mean.dtype == np.float64
    assert (mean == np.mean([127 - rank for rank in range(bps.size())])).all()


@on_every_rank
def test_a_float16_mean_does_not_overflow_on_the_way():
    assert (bps.push_pull(np.full(70_000, 60_000, np.float16)) == 60_000).all()


@on_every_rank
def test_inputs_of_any_layout():
    base = np.arange(240_000, dtype=np.float32).reshape(400, 600)
    unaligned = np.frombuffer(b"x" + base.tobytes(), np.float32, offset=1)
    for array in (base.T, base[::2, ::-3], base.astype(">f4"), unaligned, [1.0, 2.0], base[:0]):
        assert np.array_equal(bps.push_pull(array, op=bps.Sum), np.multiply(array, bps.size()))


@on_every_rank
def test_out_may_be_own_memory_the_input_or_an_earlier_result():
    ramp = np.arange(200_000, dtype=np.float64)
    shifted = np.concatenate([ramp, [0.0]])
    in_place, earlier = ramp.copy(), bps.push_pull(ramp)
    for array, out in (
        (ramp, np.empty_like(ramp)),
        (in_place, in_place),
        (ramp, bps.push_pull(ramp)),
        (earlier, earlier),
        (shifted[:-1], shifted[1:]),
    ):
        assert bps.push_pull(array, op=bps.Sum, out=out) is out
        assert np.array_equal(out, np.arange(200_000) * bps.size())


@on_every_rank
def test_async_calls_return_before_the_other_ranks_make_them():
    submit = functools.partial(bps.push_pull_async, np.ones(100_000), "later", bps.Sum)
    if bps.rank() == 0:
        handle = submit()
        bps.push_pull_async(np.ones(500_000), "dropped")  # nothing keeps its handle or its input
        assert not handle.done()
    bps.barrier()
    if bps.rank() != 0:
        handle = submit()
        assert (bps.push_pull(np.ones(500_000), "dropped") == 1).all()
    assert (handle.wait() == bps.size()).all()
    assert handle.done()


@on_every_rank
def test_threads_exchange_under_their_own_names():
    wrong = []

    def exchange(name):
        for turn in range(50):
            if (bps.push_pull(np.full(3000, turn + name), str(name)) != turn + name).any():
                wrong.append((name, turn))
        wrong.append(None)

    threads = [threading.Thread(target=exchange, args=[name]) for name in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [None] * 4


@on_every_rank
def test_broadcast_returns_the_roots_exact_bits():
    for root in range(bps.size()):
        for dtype in (np.float32, np.float16, ml_dtypes.bfloat16, np.complex128, np.int64):
            # Random bits hold every kind of NaN; -0.0 is planted.
            random = np.random.default_rng(bps.rank() == root)
            own = np.frombuffer(random.bytes(160_000), dtype).copy()
            expected = np.frombuffer(np.random.default_rng(True).bytes(160_000), dtype).copy()
            own[0], expected[0] = (-0.0 if bps.rank() == root else 1), -0.0
            assert bps.broadcast(own, root).tobytes() == expected.tobytes()
        assert bps.broadcast([bps.rank() == root, False], root).tolist() == [True, False]


@on_every_rank
def test_allgather_joins_ragged_rows_in_rank_order():
    def rows(rank):
        return np.full((rank * 9000, 3), rank, np.int16)

    expected = np.concatenate([rows(rank) for rank in range(bps.size())])
    assert np.array_equal(bps.allgather(rows(bps.rank())), expected)
    assert bps.allgather(np.empty((0, 2))).shape == (0, 2)


def test_barrier_waits_for_the_last_rank(job, tmp_path):
    def arrive():
        threading.Event().wait(0.1 * bps.rank())
        (tmp_path / str(bps.rank())).touch()
        bps.barrier()
        return len(list(tmp_path.iterdir()))

    assert job.run(arrive) == [job.size] * job.size


MISMATCHES = {
    "shape": (lambda odd: bps.push_pull(np.ones(49 if odd else 64), "w"), ["'w'", "[49]", "[64]"]),
    "same bytes": (lambda odd: bps.push_pull(np.ones((2, 3) if odd else (3, 2))), ["[2, 3]"]),
    "pieces": (lambda odd: bps.push_pull(np.ones(10**6 + odd), "w"), ["[1000001]", "[1000000]"]),
    "empty": (lambda odd: bps.push_pull(np.ones(0 if odd else 10**5), "w"), ["[0]", "[100000]"]),
    "dtype": (lambda odd: bps.push_pull(np.ones(4, "i4" if odd else "f4"), op=bps.Sum), ["int32"]),
    "op": (lambda odd: bps.push_pull(1.0, op=bps.Sum if odd else bps.Average), ["sum", "average"]),
    "root": (lambda odd: bps.broadcast(np.ones(10**5), int(odd)), ["from rank 0", "from rank 1"]),
    "kind": (lambda odd: bps.broadcast(1.0, 0) if odd else bps.push_pull(1.0), ["broadcast"]),
    "rows": (lambda odd: bps.allgather(np.ones((2, 5 + odd))), ["shape [5]", "shape [6]"]),
    "text": (lambda odd: bps.push_pull(np.ones(1 + odd), "%s\n{é}"), ["'%s\\x0a{é}'"]),
}


@pytest.mark.parametrize("case", MISMATCHES)
def test_a_mismatch_is_an_error_on_every_rank_and_the_job_goes_on(job, case):
    def disagree():
        call, _ = MISMATCHES[case]
        bystander = bps.push_pull_async(np.ones(10**5), "bystander")
        with pytest.raises(bps.MismatchError) as error:
            call(bps.rank() == 1)
        call(False)
        assert (bps.push_pull(np.full(10**6, bps.rank() + 1), "w", bps.Sum) == rank_sum()).all()
        assert (bystander.wait() == 1).all()
        return str(error.value)

    (message,) = set(job.run(disagree))
    for part in [*MISMATCHES[case][1], "rank 1 asked for"]:
        assert part in message


@on_every_rank
def test_a_mismatch_in_place_leaves_the_input_as_it_was():
    # Within a node of the cluster the ranks agree, so the node's sum is made.
    values = np.ones(100_000 + (bps.rank() >= bps.size() / 2))
    with pytest.raises(bps.MismatchError):
        bps.push_pull(values, op=bps.Sum, out=values)
    assert (values == 1).all()


ONES = np.ones(4)
WRONG_CALLS = {
    "cannot exchange <U1": lambda: bps.push_pull(["a"]),
    "op must be Average or Sum": lambda: bps.push_pull(ONES, op="Max"),
    "bools cannot be added": lambda: bps.push_pull_async([True], op=bps.Sum),
    r"out is float64 \[3\]": lambda: bps.push_pull(ONES, out=ONES[:3]),
    "C-contiguous": lambda: bps.push_pull(ONES, out=np.ones(8)[::2]),
    "root_rank must be from 0": lambda: bps.broadcast(ONES, bps.size()),
}


@on_every_rank
def test_a_call_that_is_wrong_on_one_rank_fails_on_all_and_shifts_no_round():
    for text, call in WRONG_CALLS.items():
        errors = (TypeError, bps.UsageError) if bps.rank() == 1 else bps.MismatchError
        with pytest.raises(errors, match=text):
            call() if bps.rank() == 1 else bps.push_pull(ONES * 100)
        assert (bps.push_pull(ONES) == 1).all()


@on_every_rank
def test_a_call_that_is_wrong_on_all_ranks():
    for text, call in {
        "name must be a string": lambda: bps.push_pull(ONES, 3),
        "at most 1024 bytes": lambda: bps.push_pull(ONES, "x" * 2000),
        "first axis": lambda: bps.allgather(1.0),
        **WRONG_CALLS,
    }.items():
        with pytest.raises((TypeError, bps.UsageError), match=text):
            call()
    assert (bps.push_pull(ONES) == 1).all()


@on_every_rank
def test_a_forked_child_has_its_own_copy_of_a_result():
    kept, reused = bps.push_pull(np.ones(50_000)), bps.push_pull(np.ones(50_000))
    ready, go = os.pipe()
    if (child := os.fork()) == 0:
        code = 1
        try:
            os.read(ready, 1)
            kept[:] = 7
            with pytest.raises(bps.JobError, match="forked child"):
                bps.push_pull(1.0)
            bps.shutdown()
            code = int((reused != 1).any())
        finally:
            os._exit(code)
    reused[:] = 5
    os.write(go, b"x")
    assert os.waitpid(child, 0)[1] == 0
    assert (kept == 1).all()
    bps.barrier()


@pytest.mark.parametrize("layout", NAMESPACES)
def test_bytes_cross_a_nodes_link_once_and_zeros_never(layout, tmp_path):
    size = 16 << 20

    def sent_during(call):
        before = [job.cluster.bytes_sent(host) for host in (0, 1)]
        job.run(lambda: call(np.ones(size // 4, np.float32)).shape)
        return [(job.cluster.bytes_sent(host) - before[host]) / size for host in (0, 1)]

    with running_job(layout, tmp_path) as job:
        summing = sent_during(bps.push_pull)
        root_node, other_node = sent_during(lambda values: bps.broadcast(values, 1))
    assert all(1 <= share <= 1.03 for share in summing)
    assert 1 <= root_node <= 1.03
    assert other_node <= 0.02
