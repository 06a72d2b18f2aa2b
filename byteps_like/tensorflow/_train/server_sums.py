"""Asynchronous sums of tensors, which the servers keep."""

import tensorflow as tf

from byteps_like._core import job as _job
from byteps_like._core.process_sets import ProcessSet
from byteps_like._keras.dialect import BYTEPS
from byteps_like._native import Collective
from byteps_like.errors import UsageError
from byteps_like.tensorflow._ops.effects import after
from byteps_like.tensorflow._ops.exchange import exchange
from byteps_like.tensorflow._ops.graphs import Name, Tensor


def add_to_servers(
    change: Tensor, initial_value: Tensor, name: Name, process_set: ProcessSet
) -> Tensor:
    if not _job.is_asynchronous():
        raise UsageError("enable_async needs a job that was started with BYTEPS_ENABLE_ASYNC=1")
    if not name.text:
        raise UsageError("the servers keep an asynchronous tensor by its name; give it one")
    if initial_value is None and _job.is_elastic():
        raise UsageError(
            "in an elastic job the servers may lose a tensor; keep its last total in your state, "
            "and give that as initial_value"
        )
    change, seeded = tf.convert_to_tensor(change), []
    if initial_value is not None:
        seed = tf.convert_to_tensor(initial_value, change.dtype)
        seeded = exchange(BYTEPS.spec(Collective.SEED, process_set), name, [seed])
    with after(seeded):
        (total,) = exchange(BYTEPS.spec(Collective.UPDATE, process_set), name, [change])
    return tf.stop_gradient(total)
