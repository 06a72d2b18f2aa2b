"""Registers the ops' gradients."""

from typing import Any

import tensorflow as tf

from byteps_like._core.operations import AVERAGE, SUM
from byteps_like._native import Collective, Request
from byteps_like.tensorflow._ops.exchange import Query, derivative, exchange_rows, query
from byteps_like.tensorflow._ops.graphs import Tensor, exchange_name
from byteps_like.tensorflow._ops.spec import decode


def _of_exchange(op: Any, *upstream: Tensor) -> list[Tensor]:
    incoming = _incoming(op.outputs, upstream)
    gradients = derivative(op.get_attr("spec"), list(incoming.values())) if incoming else []
    return _placed(incoming, gradients, len(op.inputs))


def _of_rows(op: Any, *upstream: Tensor) -> list[Tensor]:
    count = op.get_attr("N")
    incoming = _incoming(op.outputs[:count], upstream[:count])
    if not incoming:
        return [None] * (2 * count)
    request, text = decode(op.get_attr("spec"))
    counts = [op.outputs[count + index] for index in incoming]

    def send_back(backward: Request, splits: list[Tensor] | None) -> list[Tensor]:
        name = exchange_name(f"{text}/gradient", request.process_set)
        return exchange_rows(backward, name, list(incoming.values()), splits)[0]

    bare = Request(
        request.collective, process_set=request.process_set, for_horovod=request.for_horovod
    )
    if request.collective is Collective.ALLGATHER:
        scatter = bare.replace(collective=Collective.REDUCESCATTER, operation=AVERAGE)
        gradients = send_back(scatter, counts)
    elif request.collective is Collective.ALLTOALL:
        returned = zip(incoming, send_back(bare, counts), strict=True)
        gradients = [_padded(rows, op.inputs[index]) for index, rows in returned]
    else:
        gathered = send_back(bare.replace(collective=Collective.ALLGATHER), None)
        is_sum = request.operation == SUM
        size = query(Query.SIZE, request.process_set, request.for_horovod) if is_sum else 1
        factor = request.prescale * request.postscale
        gradients = [each * factor * tf.cast(size, each.dtype) for each in gathered]
    return _placed(incoming, gradients, 2 * count)


def _incoming(outputs: Any, upstream: Any) -> dict[int, Tensor]:
    """The upstream gradients by position, cast because TensorFlow's zeros may be float32."""
    return {
        index: tf.zeros_like(output)
        if gradient is None
        else tf.cast(tf.convert_to_tensor(gradient), output.dtype)
        for index, (output, gradient) in enumerate(zip(outputs, upstream, strict=True))
        if output.dtype.is_floating or output.dtype.is_complex
    }


def _placed(incoming: dict[int, Tensor], gradients: list[Tensor], inputs: int) -> list[Tensor]:
    by_input = dict(zip(incoming, gradients, strict=True))
    return [by_input.get(index) for index in range(inputs)]


def _padded(rows: Tensor, given: Tensor) -> Tensor:
    """Adds zeros for the rows beyond an alltoall's splits, which were not sent."""
    return tf.concat([rows, tf.zeros_like(given[tf.shape(rows)[0] :])], 0)


tf.RegisterGradient("BytepsLikeExchange")(_of_exchange)
tf.RegisterGradient("BytepsLikeRows")(_of_rows)
tf.no_gradient("BytepsLikeQuery")
