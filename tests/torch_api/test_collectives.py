"""BytePS's and Horovod's collectives on PyTorch's tensors."""

import pytest
import torch

import byteps_like
import byteps_like.horovod.torch as hvd
import byteps_like.torch as bps
from byteps_like.torch.ops import push_pull_async, push_pull_inplace
from torch_api.checks import either_path, on_pair, on_trio, staging


def own(*shape, dtype=torch.float32):
    return torch.full(shape, bps.rank() + 1, dtype=dtype)


@either_path
@on_trio
def test_push_pull_in_every_form(staged):
    with staging(staged):
        for dtype in (torch.uint8, torch.int32, torch.float16, torch.bfloat16, torch.float64):
            x = own(5, 9, dtype=dtype)
            assert torch.equal(bps.push_pull(x, name="x"), torch.full_like(x, 2))
            assert torch.equal(bps.synchronize(push_pull_async(x, False)), torch.full_like(x, 6))
            assert torch.equal(x, own(5, 9, dtype=dtype))
            assert push_pull_inplace(x, False, "x") is x
            handle = bps.byteps_push_pull(x, False, priority=3)
            assert bps.synchronize(handle) is x
            assert torch.equal(x, torch.full_like(x, 18))
        assert bps.synchronize(handle) is None
        with pytest.raises(ValueError, match="unknown"):
            bps.poll(handle)
        third = bps.push_pull(own(40) / 3, compression=bps.Compression.fp16)
        assert third.dtype is torch.float32
        assert 1e-6 < (third - 2 / 3).abs().max() < 1e-3
    assert bps.declare("x") == 0


@either_path
@on_trio
def test_named_calls_pair_in_any_order(staged):
    names = ["a", "b", "c"]
    with staging(staged):
        order = names[bps.rank() :] + names[: bps.rank()]
        handles = {n: hvd.allreduce_async(own(40) * ord(n), name=n, op=hvd.Sum) for n in order}
        unnamed = [hvd.allreduce_async_(own(40 + n) * n, op=hvd.Max) for n in range(9)]
        assert [hvd.synchronize(handles[n])[-1] for n in names] == [6 * ord(n) for n in names]
        while not hvd.poll(unnamed[-1]):
            pass
        assert [hvd.synchronize(each)[-1] for each in unnamed] == [3 * n for n in range(9)]


@either_path
@on_trio
def test_horovods_results(staged):
    rank = hvd.rank()
    with staging(staged):
        assert hvd.allreduce(torch.tensor([-rank * rank, rank * rank])).tolist() == [-1, 1]
        assert hvd.allreduce(own(2), prescale_factor=2, postscale_factor=0.25).tolist() == [1, 1]
        assert hvd.allreduce(own(), op=hvd.Product) == 6
        assert hvd.allgather(own(rank, 2))[:, 0].tolist() == [2, 3, 3]
        assert hvd.allgather(own(dtype=torch.int16)).tolist() == [1, 2, 3]
        assert hvd.broadcast(own(30, 2).t(), 1).tolist() == [[2] * 30] * 2
        assert hvd.broadcast_(x := own(30, 2).t(), 2) is x
        assert x.sum() == 180
        assert hvd.alltoall(own(3)).tolist() == [1, 2, 3]
        rows, splits = hvd.alltoall(own(3), torch.tensor([0, 1, 2], dtype=torch.int32))
        assert rows.tolist() == [n for n in (1, 2, 3) for _ in range(rank)]
        assert (splits.tolist(), splits.dtype) == ([rank] * 3, torch.int32)
        assert hvd.synchronize(hvd.alltoall_async(own(3)))[1].tolist() == [1] * 3
        assert hvd.reducescatter(own(4, 2), op=hvd.Sum).tolist() == [[6, 6]] * (1 + (rank == 0))
        sparse = hvd.sparse_allreduce_async(
            (torch.eye(3)[rank] * 6).to_sparse(), "s", hvd.Average
        )()
        assert not sparse.is_coalesced()
        assert sparse.to_dense().tolist() == [2, 2, 2]
    assert hvd.broadcast_object(given := [rank], 1) == [1]
    assert (hvd.broadcast_object(given, 1) is given) == (rank == 1)
    assert hvd.allgather_object(rank) == [0, 1, 2]
    hvd.barrier()


@either_path
@on_trio
def test_groups(staged):
    def listed():
        return [own(3), own(6, 7)]

    def firsts(tensors, kind):
        assert type(tensors) is kind
        return [each.flatten()[0].item() for each in tensors]

    with staging(staged):
        assert firsts(hvd.grouped_allreduce(listed()), list) == [2, 2]
        assert firsts(hvd.grouped_allreduce_(given := listed(), op=hvd.Sum), tuple) == [6, 6]
        assert firsts(given, list) == [6, 6]
        assert firsts(hvd.synchronize(hvd.grouped_allreduce_async(listed())), tuple) == [2, 2]
        assert firsts(hvd.synchronize(hvd.grouped_allreduce_async_(listed())), tuple) == [2, 2]
        assert [len(each) for each in hvd.grouped_allgather(listed())] == [9, 18]
        assert firsts(hvd.synchronize(hvd.grouped_allgather_async(listed())), tuple) == [1, 1]
        assert [len(each) for each in hvd.grouped_reducescatter(listed())] == [1, 2]
        assert firsts(hvd.synchronize(hvd.grouped_reducescatter_async(listed())), tuple) == [2, 2]
        with pytest.raises(hvd.HorovodInternalError, match="a list of 1 tensors"):
            hvd.grouped_allreduce(listed()[: 1 + (hvd.rank() > 0)])
        assert firsts(hvd.grouped_allreduce(listed()), list) == [2, 2]


def gradient_of(function, *shape):
    x = own(*shape).requires_grad_()
    result = function(x)
    result.backward(own(*result.shape))
    assert x.grad.shape == x.shape
    return x.grad.unique().tolist()


@on_trio
def test_gradients_are_horovods_there_and_true_otherwise():
    rank = bps.rank()
    assert gradient_of(bps.push_pull, 2) == [2]  # BytePS's own raises
    assert gradient_of(lambda x: hvd.allreduce(x, op=hvd.Sum), 2) == [6]
    assert gradient_of(lambda x: hvd.grouped_allreduce([x, x])[0], 2) == [2]
    assert gradient_of(hvd.alltoall, 3) == [1, 2, 3]
    assert gradient_of(lambda x: hvd.alltoall(x, [0, 2, 0])[0], 3) == [0, 2]
    for module, factor in ((hvd, 1), (bps, 3)):
        assert gradient_of(module.allgather, rank + 1, 2) == [2 * factor]
        assert gradient_of(lambda x, m=module: m.broadcast(x, 1), 2) == [2 * factor * (rank == 1)]
        scatter = module.reducescatter
        assert gradient_of(lambda x, f=scatter: f(x, op=hvd.Sum), 3) == [
            n * 3 / factor for n in (1, 2, 3)
        ]


@on_pair
def test_reducescatter_leaves_the_incoming_gradient_alone():
    upstream = torch.ones(1)
    hvd.reducescatter(own(2).requires_grad_(), op=hvd.Sum, prescale_factor=3).backward(upstream)
    assert upstream == 1


@on_pair
def test_unnamed_calls_and_objects_may_change_their_size():
    for length in (1, 50, 3):
        assert bps.push_pull(own(length), False).tolist() == [3] * length
        assert bps.broadcast_object("x" * length if bps.rank() == 0 else None) == "x" * length


@on_trio
def test_unnamed_calls_still_pair_after_a_subset_or_a_join():
    subset = bps.add_process_set([0, 2])
    if subset.included():
        assert hvd.allreduce(own(1), process_set=subset) == 2
        assert hvd.broadcast(own(1), 2, process_set=subset) == 3
    else:
        with pytest.raises(ValueError, match="not a member"):
            hvd.allreduce(own(1), process_set=subset)
    bps.remove_process_set(subset)
    with staging():
        if bps.rank():
            assert hvd.allreduce(own(60))[-1] == torch.tensor(5 / 3)
            with pytest.raises(hvd.HorovodInternalError, match="join"):
                hvd.allgather(own(1))
        assert hvd.join() in (1, 2)
        assert hvd.allreduce(own(1)) == 2


@on_pair
def test_errors_have_horovods_classes():
    rank = hvd.rank()
    for wrong in (
        lambda: hvd.allreduce(own(2).to_sparse()),
        lambda: hvd.allreduce(own(2, dtype=torch.bool)),
        lambda: hvd.allreduce(own(2), average=True, op=hvd.Sum),
        lambda: hvd.broadcast(own(2), 2),
        lambda: hvd.alltoall(own(2), [2, 2]),
        lambda: hvd.alltoall(own(2), torch.ones(2)),
        lambda: hvd.reducescatter(own()),
        lambda: hvd.grouped_reducescatter_async([own()]),
        lambda: hvd.allreduce(own(2), process_set=hvd.ProcessSet([0])),
    ):
        with pytest.raises(ValueError):  # noqa: PT011
            wrong()
    for failing in (
        lambda: hvd.reducescatter(own(2), op=hvd.Max),
        lambda: hvd.allreduce(own(1 + rank)),
        lambda: hvd.synchronize(hvd.broadcast_async(own(1), rank)),
    ):
        with pytest.raises(hvd.HorovodInternalError):
            failing()
    with pytest.raises(byteps_like.MismatchError, match=r"float32 \[2\]"):
        bps.push_pull(own(1 + rank))
    first = hvd.allreduce_async(own(1), name="twice")
    with pytest.raises(ValueError, match="still in flight"):
        hvd.allreduce_async(own(1), name="twice")
    assert hvd.allgather(own(1), name="twice").tolist() == [1, 2]
    assert hvd.synchronize(first) == hvd.allreduce(own(1), name="twice") == 1.5


@either_path
@on_pair
def test_adasum_and_the_engines_compressors(staged):
    with staging(staged):
        for dtype in (torch.float32, torch.float16):
            orthogonal = torch.eye(40, dtype=dtype)[bps.rank()]
            assert hvd.allreduce(orthogonal, op=hvd.Adasum).tolist() == [1, 1] + [0] * 38
        x = torch.randn(70_000, generator=torch.Generator().manual_seed(bps.rank()))
        compression = bps.Compression.topk(0.01)
        for _ in range(2):
            ours = bps.push_pull(x, name=f"top {staged}", compression=compression)
            numpys = byteps_like.push_pull(x.numpy(), f"top {staged}", compression=compression)
            assert ours.tolist() == numpys.tolist()
        assert 0 < ours.count_nonzero() < 800
