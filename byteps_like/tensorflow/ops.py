"""The collectives on tensors. They run eagerly, in `tf.function` and in v1 graphs."""

import warnings
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from byteps_like import _job
from byteps_like._collectives import Average, Sum, checked_root
from byteps_like._native import Collective
from byteps_like.errors import UsageError
from byteps_like.tensorflow._exchange import (
    Tensor,
    declining_list,
    exchange,
    exchange_list,
    label_of,
    zeros_after,
)
from byteps_like.tensorflow._graphs import declining_eagerly, exchange_name, plain_python
from byteps_like.tensorflow._reduction import Reduction
from byteps_like.tensorflow.compression import Compression

__all__ = ["broadcast", "broadcast_variables", "push_pull"]


@plain_python
def push_pull(
    tensor: Tensor,
    scope: str = "",
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: str | None = None,
    enable_async: bool = False,
    *,
    name: str | None = None,
) -> Tensor:
    """Returns the average (the default) or the sum of `tensor` over all ranks.

    Ranks are paired by `scope + name`, or without a name by the order of the calls in a function.
    The average of integers is float64, and `tf.IndexedSlices` come back dense. The gradient is the
    same reduction of the incoming gradient.
    """
    key = exchange_name(scope, name)
    with declining_eagerly(key):
        if enable_async:
            raise NotImplementedError("asynchronous training is not available; drop enable_async")
        if average is not None:
            if op is not None:
                raise UsageError("give op or average, not both")
            warnings.warn("average= is deprecated; use op=", DeprecationWarning, stacklevel=3)
            op = Average if average else Sum
        reduction = Reduction(Average if op is None else op, compression, device_dense)
    return reduction.of_tensor(tensor, key)


@plain_python
def broadcast(
    tensor: Tensor,
    root_rank: int,
    scope: str = "",
    name: str | None = None,
    is_variable: bool = True,
) -> Tensor:
    """Returns the exact bits of the root's `tensor`, without assigning them.

    As in BytePS, a variable is left zeroed on the other ranks unless `is_variable` is false. The
    gradient is the sum of the incoming gradients on the root, and zero elsewhere.
    """
    key = exchange_name(scope, name)
    with declining_eagerly(key):
        root, value = checked_root(root_rank), tf.convert_to_tensor(tensor)
    result = exchange(value, key, Collective.BROADCAST, root)
    if not (is_variable and hasattr(tensor, "assign")) or _job.rank() == root:
        return result
    with tf.control_dependencies([_assign(tensor, zeros_after(result))]):
        return tf.identity(result)


@plain_python
def broadcast_variables(variables: Iterable[Any], root_rank: int, scope: str = "") -> Any:
    """Assigns the root's value to each variable. In a graph it returns the op that does so."""
    key = exchange_name(scope, None, eager_name="variables")
    with declining_list(key):
        root, variables = checked_root(root_rank), list(variables)
        if _job.size() == 1:
            return tf.no_op()
        own = [tf.convert_to_tensor(variable) for variable in variables]
    labels, detail = list(map(label_of, variables)), f"one of {len(variables)} variables"
    values = exchange_list(own, key, labels, detail, Collective.BROADCAST, root)
    return tf.group([_assign(*pair) for pair in zip(variables, values, strict=True)])


def _assign(variable: Any, value: Tensor) -> Any:
    # A Keras variable's own assign() returns the value, not the op, and may cast.
    inner = variable if isinstance(variable, tf.Variable) else variable.value
    return inner.assign(tf.cast(value, inner.dtype.base_dtype))
