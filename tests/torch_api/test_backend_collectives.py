"""torch.distributed's collectives on the backend "byteps"."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp, _functional_collectives as functional

import byteps_like as bps
from torch_api.checks import either_path, on_cluster, on_trio, staging, world


def values(rank, *shape, dtype=torch.float32):
    random = torch.Generator().manual_seed(rank)
    return torch.randint(0, 2 if dtype is torch.bool else 5, shape, generator=random).to(dtype)


def everyones(*shape, ranks=None, **options):
    return [values(rank, *shape, **options) for rank in ranks or range(bps.size())]


def check_all(group=None, ranks=None):
    """Every dense collective. `ranks` are the group's, in its order."""
    rank, size = world()
    ranks = ranks or list(range(size))
    place, members, last = ranks.index(rank), len(ranks), ranks[-1]
    given = everyones(members * 4, 5, ranks=ranks)
    own, total = given[place], sum(given)

    dist.all_reduce(x := own.clone(), group=group)
    assert torch.equal(x, total)
    dist.reduce(x := own.clone(), last, group=group)
    assert torch.equal(x, total if rank == last else own)
    dist.broadcast(x := own.clone(), last, group=group)
    assert torch.equal(x, given[-1])
    dist.all_gather(xs := [torch.empty_like(own) for _ in ranks], own, group=group)
    assert torch.equal(torch.stack(xs), torch.stack(given))
    dist.all_gather_into_tensor(x := torch.empty(members * len(own), 5), own, group=group)
    assert torch.equal(x, torch.cat(given))
    dist.reduce_scatter(x := torch.empty(4, 5), list(own.split(4)), group=group)
    assert torch.equal(x, total.split(4)[place])
    dist.reduce_scatter_tensor(x := torch.empty(4, 5), own, ReduceOp.MAX, group=group)
    assert torch.equal(x, torch.stack(given).amax(0).split(4)[place])
    transposed = torch.cat([each.split(4)[place] for each in given])
    dist.all_to_all_single(x := torch.empty_like(own), own, group=group)
    assert torch.equal(x, transposed)
    dist.all_to_all(xs := [torch.empty(4, 5) for _ in ranks], list(own.split(4)), group=group)
    assert torch.equal(torch.cat(xs), transposed)
    xs = [torch.empty_like(own) for _ in ranks] if rank == last else None
    dist.gather(own, xs, last, group=group)
    assert rank != last or torch.equal(torch.stack(xs), torch.stack(given))
    dist.scatter(x := torch.empty_like(own), given if rank == last else None, last, group=group)
    assert torch.equal(x, own)
    dist.barrier(group)


@either_path
@on_trio
def test_every_dense_collective(staged):
    with staging(staged):
        check_all()


@either_path
@on_trio
def test_every_reduction_of_every_type(staged):
    rank, size = world()
    folds = {ReduceOp.SUM: torch.add, ReduceOp.MIN: torch.minimum, ReduceOp.MAX: torch.maximum}
    folds |= {ReduceOp.PRODUCT: torch.mul}
    bitwise = {ReduceOp.BAND: torch.bitwise_and, ReduceOp.BOR: torch.bitwise_or}
    bitwise |= {ReduceOp.BXOR: torch.bitwise_xor}
    dtypes = torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float16, torch.float64
    with staging(staged):
        for dtype in dtypes:
            for op, fold in (folds | ({} if dtype.is_floating_point else bitwise)).items():
                a, b, c = everyones(3, 7, dtype=dtype)
                dist.all_reduce(x := values(rank, 3, 7, dtype=dtype), op)
                assert torch.equal(x, fold(fold(a, b), c)), (dtype, op)
        dist.all_reduce(x := torch.tensor(rank + 1j), ReduceOp.AVG)
        assert x == 1 + 1j
        dist.all_reduce(x := torch.ones(2), dist._make_nccl_premul_sum(0.5))
        assert x.tolist() == [size / 2] * 2
        dist.all_reduce(torch.empty(0, 3))


@either_path
@on_trio
def test_odd_layouts_and_aliases(staged):
    rank, size = world()
    given = everyones(2, 3, 4, 5)
    with staging(staged):
        x = given[rank].clone(
            memory_format=torch.channels_last if rank else torch.contiguous_format
        )
        dist.all_reduce(x)
        assert torch.equal(x, sum(given))
        dist.broadcast((x := given[rank].clone())[:, 1], 2)
        assert torch.equal(x[:, 1], given[2][:, 1])
        assert torch.equal(x[:, 0], given[rank][:, 0])
        whole = torch.full((size, 20), float(rank))
        dist.all_gather_into_tensor(whole, whole[rank : rank + 1])
        assert whole[:, 0].tolist() == [0, 1, 2]
        dist.reduce_scatter_tensor(whole[rank : rank + 1], whole)
        assert whole[rank].tolist() == [rank * size] * 20
        tiny = torch.full((3,), float(rank)).to(torch.float8_e4m3fn)
        dist.all_gather_into_tensor(x := torch.empty(9, dtype=tiny.dtype), tiny)
        assert x.float().tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
        dist.all_reduce(leaf := torch.ones(3, requires_grad=True))
        assert leaf.tolist() == [3] * 3
        leaf.untyped_storage().resize_(0)  # as FSDP does


@on_trio
def test_uneven_sizes():
    rank, size = world()
    dist.all_gather(xs := [torch.empty(r) for r in range(size)], torch.full((rank,), float(rank)))
    assert torch.cat(xs).tolist() == [1, 2, 2]
    own = torch.full((3, 2), float(rank))
    dist.all_to_all_single(x := torch.empty(rank * size, 2), own, [rank] * size, [0, 1, 2])
    assert x[:, 0].tolist() == [r for r in range(size) for _ in range(rank)]
    dist.reduce_scatter(x := torch.empty(rank), [torch.ones(r) for r in range(size)])
    assert x.tolist() == [size] * rank


@either_path
@on_trio
def test_sparse_tensors(staged):
    rank, _ = world()
    given = [torch.zeros(6, 2), *everyones(6, 2)[1:]]
    with staging(staged):
        dist.all_reduce(x := given[rank].to_sparse(1))
    assert x.is_sparse
    assert torch.equal(x.to_dense(), sum(given))


@on_trio
def test_objects_functional_and_coalesced_forms():
    rank, size = world()
    dist.all_gather_object(listed := [None] * size, {"rank": rank})
    assert listed == [{"rank": r} for r in range(size)]
    dist.broadcast_object_list(listed := ["x" * rank], 2)
    assert listed == ["xx"]
    dist.scatter_object_list(listed := [None], list("abc") if rank == 0 else None)
    assert listed == ["abc"[rank]]
    group, own = dist.group.WORLD, torch.full((size,), float(rank))
    assert functional.all_reduce(own, "avg", group).tolist() == [1] * size
    assert functional.all_gather_tensor(own[:1], 0, group).tolist() == [0, 1, 2]
    assert functional.reduce_scatter_tensor(own, "sum", 0, group).tolist() == [3]
    assert functional.all_to_all_single(own, None, None, group).tolist() == [0, 1, 2]
    sums = functional.all_reduce_coalesced([own, own + 1], "sum", group)
    assert [each.tolist() for each in sums] == [[3] * size, [6] * size]
    for device in (None, torch.device("cpu")):
        with dist._coalescing_manager(device=device):
            dist.all_reduce(a := own.clone())
            dist.all_reduce(b := own + 1)
        assert (a.tolist(), b.tolist()) == ([3] * size, [6] * size)


@on_trio
def test_groups():
    rank, _ = world()
    for ranks in ([0, 2], [1, 2], [0, 2], [1]):
        group = dist.new_group(ranks)
        if rank in ranks:
            check_all(group, ranks)
            dist.destroy_process_group(group)
    dist.all_reduce(x := torch.ones(1), group=dist.new_group(backend="gloo"))
    assert x == 3


@on_cluster
def test_groups_across_nodes_with_servers():
    rank, _ = world()
    check_all()
    for ranks in ([0, 1], [2, 3], [0, 3], [1, 2, 3]):
        group = dist.new_group(ranks)
        if rank in ranks:
            check_all(group, ranks)
    if torch.__version__ >= "2.13":  # 2.6 always sorts them
        check_all(dist.new_group([3, 1, 2, 0], sort_ranks=False), [3, 1, 2, 0])


@either_path
@on_trio
def test_messages(staged):
    rank, size = world()
    following, previous = (rank + 1) % size, (rank - 1) % size
    with staging(staged):
        sends = [
            dist.isend(torch.full((40,), 10.0 * rank + tag), following, tag=tag) for tag in (1, 2)
        ]
        for tag in (2, 1):
            assert dist.recv(x := torch.empty(40), previous, tag=tag) == previous
            assert x.tolist() == [10 * previous + tag] * 40
        for each in sends:
            each.wait()
        column = torch.zeros(3, 2)[:, 1]
        ops = [dist.P2POp(dist.isend, torch.full((3,), 1.0 + rank), following)]
        for each in dist.batch_isend_irecv([*ops, dist.P2POp(dist.irecv, column, previous)]):
            each.wait()
        assert column.tolist() == [1 + previous] * 3


@on_trio
def test_a_message_from_any_source():
    rank, _ = world()
    for turn in range(3):
        if rank:
            time.sleep(0.02 * (turn == rank))
            dist.send(torch.tensor([rank, turn]), 0, tag=5)
    if rank == 0:
        got = [
            (dist.recv(x := torch.empty(2, dtype=torch.int64), tag=5), *x.tolist())
            for _ in range(6)
        ]
        assert sorted(got, key=lambda each: each[0]) == [
            (r, r, t) for r in (1, 2) for t in range(3)
        ]


@either_path
@on_trio
def test_a_mismatch_reaches_every_rank_and_the_group_goes_on(staged):
    rank, size = world()
    with staging(staged):
        with pytest.raises(bps.MismatchError, match=r"rank 2 .*\[400\]"):
            dist.all_reduce(torch.ones(400 if rank == 2 else 40))
        with pytest.raises(bps.MismatchError):
            dist.barrier() if rank else dist.broadcast(torch.ones(40), 0)
        with pytest.raises(bps.MismatchError if rank else bps.UsageError, match="output has 4"):
            dist.all_gather_into_tensor(torch.empty(size + (rank == 0)), torch.ones(1))
        with pytest.raises(RuntimeError, match="Mismatched calls"):
            dist.all_reduce(torch.ones(1 + rank), async_op=True).get_future().wait()
        with pytest.raises(bps.UsageError, match="no memory of its own"):
            dist.all_reduce(torch.ones(3, device="meta"))
        dist.all_reduce(x := torch.ones(40))
    assert x.tolist() == [size] * 40


@either_path
@on_trio
def test_dropped_work_still_ends(staged):
    _, size = world()
    with staging(staged):
        dist.all_reduce(x := torch.ones(30, 2).t(), async_op=True)
        dist.all_gather(xs := [torch.zeros(1) for _ in range(size)], torch.ones(1), async_op=True)
        dist.barrier()
    assert x.sum() == 60 * size
    assert sum(xs) == size


@on_trio
def test_a_wait_can_time_out_and_be_repeated():
    rank, size = world()
    if rank == 0:
        work = dist.all_reduce(x := torch.ones(1), async_op=True)
        with pytest.raises(RuntimeError, match="has not ended"):
            work.wait(timedelta(milliseconds=20))
        assert not work.is_completed()
    bps.barrier()
    if rank:
        work = dist.all_reduce(x := torch.ones(1), async_op=True)
    assert work.wait()
    assert x == size


@on_trio
def test_collectives_in_callbacks_are_paired_whatever_the_timing():
    rank, size = world()

    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

    futures = []
    for number in range(12):
        future = dist.all_reduce(torch.full((4,), float(number)), async_op=True).get_future()
        if number % size == rank:
            future.wait()  # so that its callbacks run at once, on this thread
        futures.append(future.then(again).then(again))
    assert [each.wait()[0][0] for each in futures] == [n * size**3 for n in range(12)]
    future = dist.all_reduce(torch.ones(4), async_op=True).get_future()
    collected = torch.futures.collect_all([future]).then(lambda _: again(future))
    assert collected.wait()[0][0] == size**2
