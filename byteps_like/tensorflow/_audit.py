"""Warns if the ranks' weights differ."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from byteps_like._native import Collective
from byteps_like._process_sets import ProcessSet, id_of
from byteps_like.tensorflow._exchange import exchange
from byteps_like.tensorflow._graphs import Tensor, exchange_name
from byteps_like.tensorflow._notes import known_local
from byteps_like.tensorflow._spec import Spec
from byteps_like.tensorflow._variables import backing, identity_of

_SAME_WIDTH = {2: tf.int16, 4: tf.int32, 8: tf.int64}


def compare(variables: Sequence[Any], warning: str, process_set: ProcessSet) -> Tensor:
    """Sends a checksum to the first member, which prints `warning` if any differ. Nobody waits."""
    checksum = tf.constant(0, tf.int64)
    for variable in variables:
        if identity_of(variable) in known_local:
            continue
        # Integers, since a sum of floats would depend on each rank's number of threads.
        value = tf.convert_to_tensor(backing(variable))
        bits = tf.bitcast(value, _SAME_WIDTH.get(value.dtype.size, tf.int8))
        checksum += tf.cast(tf.reduce_sum(bits), tf.int64)
    detail = f"byteps_like: warning: {warning}."
    spec = Spec(Collective.AUDIT, process_set=id_of(process_set), detail=detail)
    return exchange(spec, exchange_name("weights' checksum", process_set), [checksum])[0]
