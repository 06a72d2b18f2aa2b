"""Where BytePS and Horovod differ, and how each refuses a call."""

import numpy as np
import pytest
import tensorflow as tf

import byteps_like.horovod.keras as hvd_keras
import byteps_like.horovod.tensorflow as hvd
import byteps_like.keras as bps_keras
import byteps_like.tensorflow as bps
from byteps_like.horovod.tensorflow import mpi_ops
from support.jobs import on_every_rank
from support.processes import python

errors = tf.errors


@pytest.fixture
def job(pair):
    return pair


def rows():
    return tf.IndexedSlices(tf.constant([2, 4]), tf.constant([1, 1]), tf.constant([3]))


def test_constants():
    names = ["Average", "Sum", "Adasum", "Min", "Max", "Product"]
    assert [getattr(bps, name) for name in names] == names
    assert [getattr(hvd, name) for name in names] == list(range(6))
    assert [each.value for each in bps.ops.ReduceOps] == ["Average", "Sum", "Adsum"]


@on_every_rank
def test_the_mean_of_integers():
    own = tf.constant([-3, -6][hvd.rank()])
    assert (bps.push_pull(own).numpy(), bps.push_pull(own).dtype) == (-4.5, tf.float64)
    assert (hvd.allreduce(own).numpy(), hvd.allreduce(own).dtype) == (-4, tf.int32)
    assert bps.push_pull(own * 1001, compression=bps.Compression.fp16) == -4504.5


@on_every_rank
def test_sparse_results():
    assert bps.push_pull(rows()).numpy().tolist() == [0, 6, 0]
    assert bps.push_pull(rows(), op=bps.Max).numpy().tolist() == [0, 6, 0]
    assert hvd.allreduce(rows()).values.numpy().tolist() == [1, 2, 1, 2]
    assert hvd.allreduce(rows()).values.dtype == tf.float64
    table = tf.Variable([1.0, 2.0])
    for module, kind in ((bps, tf.Tensor), (hvd, tf.IndexedSlices)):
        with tf.GradientTape() as tape:
            loss = tf.gather(table, [hvd.rank()])
        gradient = module.DistributedGradientTape(tape).gradient(loss, table)
        assert isinstance(gradient, kind)
        assert tf.convert_to_tensor(gradient).numpy().tolist() == [0.5, 0.5]


@on_every_rank
def test_broadcasts_gradient_and_zeroing():
    for module, on_root, left in ((bps, 2, 0), (hvd, 1, 5)):
        variable = tf.Variable(5.0)
        with tf.GradientTape() as tape:
            result = module.broadcast(variable, 0)
        assert tape.gradient(result, variable) == (0 if hvd.rank() else on_root)
        assert variable.numpy() == (left if hvd.rank() else 5)


@on_every_rank
def test_names():
    assert hvd.allreduce(1.0, name=f"eager names differ {hvd.rank()}") == 1
    scoped = tf.function(lambda: hvd.allreduce(1.0, name=f"{hvd.rank()}/x", ignore_name_scope=True))
    assert scoped() == 1
    with pytest.raises(errors.FailedPreconditionError, match=r"^[^\n]*Mismatched .*'told'"):
        hvd.allreduce(tf.ones(1 + hvd.rank()), name="told")


@on_every_rank
def test_groups_of_mixed_dtypes_and_wide_splits():
    mixed, splits = [tf.ones(2), tf.ones(2, tf.int32)], np.array([1, 1], np.int64)
    for name in ("grouped_allreduce", "grouped_allgather", "grouped_reducescatter"):
        assert [each.dtype for each in getattr(bps, name)(mixed)] == [tf.float32, tf.int32]
        with pytest.raises(errors.InvalidArgumentError, match="one dtype"):
            getattr(hvd, name)(mixed)
        with pytest.raises(TypeError, match="one dtype"):
            tf.function(getattr(hvd, name))(mixed)
        assert getattr(hvd, name)([]) == []
    assert len(bps.alltoall(mixed[0], splits)[0]) == 2
    with pytest.raises(errors.InvalidArgumentError, match="int32"):
        hvd.alltoall(mixed[0], splits)


@on_every_rank
def test_the_raw_forms_default_to_sum():
    ones = tf.ones(2)
    assert mpi_ops._allreduce(ones)[0] == mpi_ops._grouped_allreduce([ones])[0][0] == 2
    assert mpi_ops._reducescatter(ones)[0] == mpi_ops._grouped_reducescatter([ones])[0][0] == 2
    assert bps._push_pull(ones)[0] == bps.push_pull(ones, op=bps.ops.ReduceOps.Sum)[0] == 2


@on_every_rank
def test_adasum_and_compression():
    own = tf.constant([[1.0, 0.0], [1.0, 1.0]][hvd.rank()])
    for result in (
        bps.push_pull(own, op=bps.Adasum),
        hvd.allreduce(own, op=hvd.Adasum, compression=hvd.Compression.fp16),
        hvd.grouped_allreduce([own, own * 2], op=hvd.Adasum)[0],
    ):
        assert (result.numpy().tolist(), result.dtype) == ([1.25, 0.75], tf.float32)
    wide = hvd.allreduce(2.0**100 * 1.001, op=hvd.Sum, compression=hvd.Compression.bf16)
    assert (wide.numpy(), wide.dtype) == (2.0**101, tf.float32)


@on_every_rank
def test_the_keras_functions_take_plain_values():
    own = hvd.rank() + 1
    assert bps_keras.push_pull([own, 2]).numpy().tolist() == [1.5, 2]
    assert bps_keras.push_pull(own, average=False) == hvd_keras.allreduce(own, op=hvd.Sum) == 3
    assert bps_keras.broadcast(own, 1) == hvd_keras.broadcast(own, 1) == 2
    assert hvd_keras.reducescatter([own * 2.0, own * 2.0]) == 3
    with tf.Graph().as_default():
        assert hvd_keras.allgather([own]).tolist() == bps_keras.allgather([own]).tolist() == [1, 2]
        assert isinstance(bps_keras.push_pull([1.0]), np.ndarray)
    for module in (bps, hvd, bps_keras, hvd_keras):
        with pytest.raises(RuntimeError, match="broadcast_variables"):
            module.broadcast_global_variables(0)


@on_every_rank
def test_disagreements_fail_on_all_ranks():
    rank, x = hvd.rank(), tf.ones([2, 2])
    for call in (
        lambda: hvd.allreduce(tf.cast(x, [tf.float32, tf.float64][rank])),
        lambda: hvd.allreduce(x, op=[hvd.Sum, hvd.Max][rank]),
        lambda: hvd.allreduce(x, prescale_factor=1 + rank * 1e-12),
        lambda: [hvd.allreduce, hvd.allgather][rank](x),
        lambda: hvd.allgather(x[:, rank:]),
        lambda: hvd.alltoall(x[0] if rank else x),
        lambda: hvd.reducescatter(x[rank:]),
        lambda: hvd.broadcast(x, rank),
        lambda: hvd.grouped_allreduce([x] * (1 + rank)),
        lambda: hvd.allreduce(rows() if rank else tf.zeros([0])),
        lambda: hvd.broadcast_object(0, rank),
    ):
        with pytest.raises(errors.FailedPreconditionError, match="Mismatched"):
            call()
        assert hvd.allreduce(2.0 * rank) == 1


@on_every_rank
def test_calls_that_are_wrong_in_themselves():
    x, unregistered, first = tf.ones([3]), hvd.ProcessSet([0]), hvd.add_process_set([0])
    invalid = errors.InvalidArgumentError
    for kind, text, call in (
        (errors.FailedPreconditionError, "scalar", lambda: hvd.allgather(1.0)),
        (invalid, "scalar", lambda: hvd.reducescatter(1.0)),
        (ValueError, "scalar", tf.function(lambda: hvd.reducescatter(1.0))),
        (invalid, "do not divide", lambda: hvd.alltoall(x)),
        (invalid, "one dimension", lambda: hvd.alltoall(x, [[1, 1]])),
        (invalid, "3 entries", lambda: hvd.alltoall(x, [1, 1, 1])),
        (invalid, "more than its 3", lambda: hvd.alltoall(x, [2, 2])),
        (invalid, "negative", lambda: hvd.alltoall(x, [-1, 2])),
        (invalid, "only numbers", lambda: hvd.allgather(["text"])),
        (TypeError, "bool", tf.function(lambda: hvd.allreduce([True]))),
        (invalid, "root_rank", lambda: hvd.broadcast(x, 2)),
        (ValueError, "root_rank", lambda: bps.broadcast(x, 2)),
        (invalid, "root_rank", lambda: hvd.broadcast(x, 1, process_set=first)),
        (invalid, "not registered", lambda: hvd.allgather(x, process_set=unregistered)),
        (errors.AbortedError, "only Sum", lambda: hvd.reducescatter(x, op=hvd.Min)),
        (invalid, "only Sum", lambda: bps.reducescatter(x, op=bps.Min)),
        (NotImplementedError, "IndexedSlices", lambda: hvd.allreduce(rows(), op=hvd.Min)),
        (NotImplementedError, "IndexedSlices", lambda: hvd.allreduce(rows(), prescale_factor=2)),
        (NotImplementedError, "global", lambda: hvd.allreduce(x, op=2, process_set=first)),
        (ValueError, "not both", lambda: hvd.allreduce(x, True, op=hvd.Sum)),
    ):
        with pytest.raises(kind, match=text):
            call()
        assert hvd.allreduce(2.0 * hvd.rank()) == 1
    if hvd.rank() == 1:
        with pytest.raises(invalid, match="not a member"):
            hvd.allreduce(x, process_set=first)
    hvd.remove_process_set(first)
    with tf.Graph().as_default(), pytest.raises(ValueError, match="not both"):
        hvd.broadcast_([tf.compat.v1.Variable(1, use_resource=kind) for kind in (False, True)], 0)


LIFE = """
import pytest, tensorflow as tf, horovod.tensorflow as hvd, byteps.tensorflow as bps
assert not (hvd.is_initialized() or hvd.mpi_built() or hvd.gloo_enabled() or hvd.nccl_built())
for call in (hvd.cross_rank, hvd.mpi_threads_supported, lambda: hvd.allreduce(1.0)):
    with pytest.raises(ValueError):
        call()
for call in (hvd.size_op, lambda: hvd.broadcast(1.0, 0), lambda: hvd.allgather_object(1)):
    with pytest.raises(tf.errors.FailedPreconditionError, match="use hvd.init"):
        call()
hvd.init()
with pytest.raises(ValueError, match="dynamic"):
    hvd.add_process_set([0])
assert bps.add_process_set([0]).process_set_id == 1
import tf_keras  # only now
layer = tf_keras.layers.BatchNormalization(synchronized=True, momentum=0.0)
layer(tf.fill([1, 1], 2.0 * hvd.rank()), training=True)
assert layer.moving_mean.numpy() == 1
if hvd.rank() == 0:
    for call in (lambda: hvd.allreduce(1.0), lambda: hvd.broadcast_object(1)):
        with pytest.raises(tf.errors.UnknownError, match="Horovod has been shut down.*rank 1"):
            call()
    with pytest.raises(tf.errors.InternalError, match="rank 1"):
        bps.push_pull(1.0)
    print("rank", hvd.rank(), "still answers")
"""


@pytest.mark.slow
def test_before_init_and_after_a_peer_has_gone(sandbox):
    job = sandbox.launch("--alias", "horovod", "--alias", "byteps", "-np", 2, *python(LIFE))
    assert "rank 0 still answers" in job.expect(0)
