"""What a request offers the NumPy API: DLPack, priority, compression, the caller's output."""

import ctypes
import time

import ml_dtypes
import numpy as np
import pytest

import byteps_like as bps
from byteps_like._core.arrays import begin
from byteps_like._native import Collective, OpSpec, Request
from support import compression as model
from support.jobs import MAIN_LAYOUTS, on_every_rank, running_job
from support.reference import values
from support.tiers import quick_only


@pytest.fixture(scope="module", params=quick_only(["host", "cluster"], MAIN_LAYOUTS))
def job(request, tmp_path_factory):
    with running_job(request.param, tmp_path_factory.mktemp("job")) as job:
        yield job


class Tensor:
    """A library's tensor that offers nothing but DLPack. It can claim another type or device."""

    def __init__(self, array, type_code=None, device=1):
        self.array, self.type_code, self.device = array, type_code, device

    def __dlpack_device__(self):
        return self.device, 0

    def __dlpack__(self, **_):
        capsule = self.array.__dlpack__()
        if self.type_code is not None:
            signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
            ctypes.c_uint8.from_address(address + 20).value = self.type_code  # DLTensor.dtype.code
        return capsule


@on_every_rank
def test_any_tensor_in_host_memory_comes_in_through_dlpack():
    for dtype in (np.float16, np.float64, np.int8, np.uint32, np.complex64, np.bool_):
        own = values(bps.rank(), dtype=dtype)
        for array in (own, own.T, own[::-2], own[:0]):
            result = bps.broadcast(Tensor(array), 0)
            np.testing.assert_array_equal(result, bps.broadcast(array, 0), strict=True)
    own = values(bps.rank(), dtype=ml_dtypes.bfloat16)
    total = bps.push_pull(Tensor(own.view(np.uint16), type_code=4), op=bps.Sum)
    assert total.dtype == own.dtype
    assert (total == sum(values(rank) for rank in range(bps.size()))).all()
    assert bps.push_pull(own, op=bps.Sum, out=own) is own
    assert (own == total).all()
    own.flags.writeable = False
    assert len(bps.allgather(own)) == len(own) * bps.size()


@on_every_rank
def test_a_wrong_argument_on_one_rank_fails_on_all():
    ones, topk = np.ones(12, np.float32), bps.Compression.topk
    wrong = {
        "copy it to the CPU": lambda: bps.push_pull(Tensor(ones, device=2), "w"),
        "DLPack's type 3 of 32 bits": lambda: bps.push_pull(Tensor(ones, type_code=3), "w"),
        "priority must be": lambda: bps.allgather(ones, "w", priority=2**31),
        "priority .* not 0.5": lambda: bps.push_pull(ones, "w", priority=0.5),
        "compression must be": lambda: bps.push_pull(ones, "w", compression="fp16"),
        "only a sum or an average": lambda: bps.push_pull(ones, "w", "Max", compression=topk(1)),
        "takes only Compression.fp16": lambda: bps.reducescatter(ones, "w", compression=topk(1)),
    }
    for text, call in wrong.items():
        errors = (TypeError, bps.UsageError) if bps.rank() == 1 else bps.MismatchError
        with pytest.raises(errors, match=text):
            call() if bps.rank() == 1 else bps.push_pull(ones, "w")
    assert (bps.push_pull(ones, "w") == 1).all()


@on_every_rank
def test_ranks_need_not_agree_on_priorities():
    own, priority = values(bps.rank(), (bps.size(), 40_000)), 5 - 10 * bps.rank()
    for call in (bps.push_pull, bps.allgather, bps.alltoall, bps.reducescatter):
        np.testing.assert_array_equal(call(own, priority=priority), call(own))
    for call in (bps.grouped_allreduce, bps.grouped_allgather, bps.grouped_reducescatter):
        np.testing.assert_array_equal(call([own], priority=priority), call([own]))
    assert (bps.broadcast_([own], 0, priority=priority)[0] == values(0, own.shape)).all()


@on_every_rank
def test_onebit_and_topk_follow_their_formulas():
    onebit, topk = bps.Compression.onebit, bps.Compression.topk
    for name, compression, expected in [
        ("onebit", onebit(), model.model_of_job(model.signs)),
        ("forgetful", onebit(error_feedback=False), model.model_of_job(model.signs, False)),
        ("topk", topk(0.01, momentum=0.5), model.model_of_job(model.largest(0.01), momentum=0.5)),
    ]:
        for step in range(3):
            given = model.tensors(step)
            result = bps.push_pull(given[bps.rank()], name, compression=compression)
            model.assert_nearly_all_close(result, expected(given))


@on_every_rank
def test_random_compressors_give_every_rank_the_same_bits_in_the_inputs_type():
    own = model.tensors(0)[bps.rank()].astype(np.float64)
    for compression in (bps.Compression.randomk(0.1, 7), bps.Compression.dithering(3, "natural")):
        (result,) = bps.grouped_allreduce([own], "random", compression=compression)
        assert result.dtype == own.dtype
        assert len(np.unique(result)) < len(own) / 5
        assert (bps.broadcast(result, 0) == result).all()


@on_every_rank
def test_an_unnamed_call_has_no_memory():
    own = model.tensors(0)[bps.rank()]
    with pytest.warns(UserWarning, match="no error feedback"):
        first, second = (bps.push_pull(own, compression=bps.Compression.onebit()) for _ in range(2))
    assert (first == second).all()
    with pytest.raises(bps.UsageError, match="momentum"):
        bps.push_pull(own, compression=bps.Compression.onebit(momentum=0.9))


@on_every_rank
def test_casts_round_floats_and_leave_integers():
    own = values(bps.rank(), 12) + 2**-14  # either cast rounds that part away
    expected = sum(values(rank, 12) for rank in range(bps.size()))
    for cast in (bps.Compression.fp16, bps.Compression.bf16):
        result = bps.push_pull(own, op=bps.Sum, compression=cast)
        np.testing.assert_array_equal(result, expected, strict=True)
        rows = bps.reducescatter(own, op=bps.Sum, compression=cast)
        np.testing.assert_array_equal(bps.allgather(rows), expected, strict=True)
        out = own.copy()
        assert bps.push_pull_async(out, None, bps.Sum, out, compression=cast).wait() is out
        np.testing.assert_array_equal(out, expected)
        assert bps.push_pull(2**40 + 1, op=bps.Max, compression=cast) == 2**40 + 1


@on_every_rank
def test_rows_go_into_the_callers_output_if_they_fit():
    own = values(bps.rank(), (bps.size(), 3))
    for collective, expected in [
        (Collective.ALLGATHER, bps.allgather(own)),
        (Collective.ALLTOALL, bps.alltoall(own)),
        (Collective.REDUCESCATTER, bps.reducescatter(own, op=bps.Sum)),
    ]:
        out = np.zeros_like(expected)
        assert begin(Request(collective), "rows", own, out).wait() is out
        np.testing.assert_array_equal(out, expected)
        small = np.zeros(2, own.dtype)
        with pytest.raises(bps.UsageError, match=r"out is \[2\]"):
            begin(Request(collective), "rows", own, small).wait()
        assert not small.any()


def test_a_stored_request_keeps_the_layout_of_saved_graphs():
    codec = bps.Compression.topk(0.25).for_engine("named")
    request = Request(Collective.ALLREDUCE, 0, prescale=0.5, process_set=2, detail="é", codec=codec)
    stored = OpSpec(request, [("a", "\udc80", 7)], "f", 3, True).encode()
    fields = "1|0|0.5|1|0|2|0|0|é|3|1|0|0.25|0|f|3|1|1|a|\\udc80|7".encode().split(b"|")
    assert stored == b"".join(b"%d:%b" % (len(field), field) for field in fields)
    spec = OpSpec.decode(stored)
    assert (spec.names, spec.request.priority, spec.encode()) == (["a"], 3, stored)
    for damaged in (stored[:-1], b"", b"2:99" + stored[3:]):
        with pytest.raises(bps.UsageError, match="another version"):
            OpSpec.decode(damaged)


@on_every_rank
def test_overlapping_compressed_calls_of_one_name_equal_those_made_in_turn():
    given = np.random.default_rng(bps.rank()).standard_normal((6, 150_000), np.float32)
    choices = bps.Compression.topk(0.01, momentum=0.9), bps.Compression.onebit()
    for number, compression in enumerate(choices):
        in_turn = [bps.push_pull(g, f"in turn {number}", compression=compression) for g in given]
        if bps.rank() == number:
            time.sleep(0.2)  # so that the others' calls are certain to overlap
        name = f"overlapping {number}"
        handles = [bps.push_pull_async(g, name, compression=compression) for g in given]
        np.testing.assert_array_equal([each.wait() for each in handles], in_turn)


@on_every_rank
def test_a_tensor_that_refuses_to_convert_itself_is_not_exported_instead():
    stored = np.ones(2)

    class Conjugate:
        __dlpack__, __dlpack_device__ = stored.__dlpack__, stored.__dlpack_device__

        def __array__(self, *_, **__):
            raise RuntimeError("resolve the conjugate first")

    with pytest.raises(RuntimeError, match="resolve the conjugate"):
        bps.push_pull(Conjugate())


@on_every_rank
def test_the_factors_apply_outside_a_cast_and_the_types_must_agree():
    fp16, large = bps.Compression.fp16, np.full(3, 2.0**20, np.float32)
    factors = {"prescale_factor": 2.0**-10, "postscale_factor": 2.0**12}
    result = bps.push_pull(large, op=bps.Sum, compression=fp16, **factors)
    np.testing.assert_array_equal(result, 4 * bps.size() * large, strict=True)
    with pytest.raises(bps.MismatchError, match="compressed from float64"):
        bps.push_pull(np.ones(3, np.float64 if bps.rank() else np.float32), compression=fp16)
