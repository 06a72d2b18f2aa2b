"""Calls the native ops."""

import enum
import functools
from collections.abc import Iterable, Sequence

import tensorflow as tf

from byteps_like._core import job as _job, process_sets
from byteps_like._core.operations import AVERAGE, SUM
from byteps_like._native import Collective, OpSpec, Request
from byteps_like._observe.stacks import name_in_timeline
from byteps_like.tensorflow._ops import library, xla
from byteps_like.tensorflow._ops.graphs import Name, Tensor, exchange_name, on_host
from byteps_like.tensorflow._ops.ordering import place
from byteps_like.tensorflow._ops.spec import decode
from byteps_like.tensorflow._ops.tf_internals import run_independently


class Query(enum.IntEnum):
    RANK = 0
    LOCAL_RANK = 1
    LOCAL_SIZE = 2
    SIZE = 3
    INCLUDED = 4


def exchange(
    request: Request,
    name: Name,
    tensors: Sequence[Tensor],
    labels: Sequence[str] = (),
    first: int = 0,
    streams: Sequence[int] = (),
) -> list[Tensor]:
    """One op, for results of the tensors' own shapes. They are a list's members from `first` on.

    With a codec, `streams` tells apart the tensors that share a name, by position in the list.
    """
    attribute = _attribute(request, name, tensors, labels, first, streams)
    if xla.is_compiling():
        return xla.exchange(attribute, tensors, functools.partial(derivative, attribute))
    with on_host():
        return _placed(library.ops.byteps_like_exchange(tensors, spec=attribute))


def exchange_list(
    request: Request,
    name: Name,
    tensors: Sequence[Tensor],
    labels: Sequence[str],
    batches: Iterable[int] | None = None,
    streams: Sequence[int] = (),
) -> list[Tensor]:
    """Exchanges tensors that stand or fall together; the earlier ones travel first.

    In a graph each is an op, so that none waits for a later one, unless `batches` gives the lengths
    of runs that share one. An empty list is compared with the other ranks' too.
    """
    # Each eager op blocks, and XLA's calls run in turn.
    if not tensors or tf.executing_eagerly() or xla.is_compiling():
        sent = tensors or [tf.zeros([0])]
        return exchange(request, name, sent, labels, 0, streams)[: len(tensors)]
    results: list[Tensor] = []
    for length in batches or [1] * len(tensors):
        part = slice(len(results), len(results) + length)
        results += exchange(request, name, tensors[part], labels[part], part.start, streams)
    return results


def exchange_rows(
    request: Request,
    name: Name,
    tensors: Sequence[Tensor],
    splits: Sequence[Tensor] | None = None,
    labels: Sequence[str] = (),
) -> tuple[list[Tensor], list[Tensor]]:
    """One op, for results with other numbers of rows. Returns them, and the rows by member."""
    xla.refuse(request.collective.name.lower())
    attribute = _attribute(request, name, tensors, labels, 0)
    in_graph = not tf.executing_eagerly()
    if in_graph and any(tensor.shape.rank == 0 for tensor in tensors):
        raise ValueError("a scalar has no rows; give it as [x]")
    with on_host():
        given = splits or [tf.constant([], tf.int64)] * len(tensors)
        results, counts = library.ops.byteps_like_rows(tensors, given, spec=attribute)
    if in_graph:
        for tensor, result, count in zip(tensors, results, counts, strict=True):
            result.set_shape(tf.TensorShape([None]).concatenate(tensor.shape[1:]))
            count.set_shape([None])
    return _placed(results, overlaps=request.collective is not Collective.JOIN), counts


def fence(request: Request, name: Name) -> Tensor:
    """A join or a barrier. In a function it follows all that precedes it, and precedes the rest."""
    with on_host():
        nothing = tf.zeros([0])
        if request.collective is Collective.JOIN:
            return tf.cast(exchange_rows(request, name, [nothing])[1][0][0], tf.int32)
        xla.refuse("barrier")
        attribute = _attribute(request, name, [nothing], (), 0)
        results = library.ops.byteps_like_exchange([nothing], spec=attribute)
        return _placed(results, overlaps=False)[0]


def query(question: Query, process_set: int, for_horovod: bool, name: str | None = None) -> Tensor:
    """An int32 that is read when the graph runs. XLA can only have its value while tracing."""
    if xla.is_compiling():
        return tf.constant(_job.worker().answer(question, process_set), tf.int32, name=name)
    with on_host():
        answer = library.ops.byteps_like_query(
            query=int(question), process_set=process_set, for_horovod=int(for_horovod), name=name
        )
    if not tf.executing_eagerly():
        answer.set_shape([])
        run_independently(answer.op)
    return answer


def live_size(process_set: process_sets.ProcessSet, like: Tensor) -> Tensor:
    return tf.cast(query(Query.SIZE, process_sets.id_of(process_set), False), like.dtype)


def derivative(attribute: bytes, upstream: Sequence[Tensor]) -> list[Tensor]:
    """The gradient of `exchange`: the same reduction, or for a broadcast one kept by the root."""
    request, text = decode(attribute)
    name = exchange_name(f"{text}/gradient", request.process_set)
    if request.collective is not Collective.BROADCAST:
        return exchange(request, name, upstream)
    operation = AVERAGE if request.for_horovod else SUM
    reduction = request.replace(collective=Collective.ALLREDUCE, operation=operation)
    reduced = exchange(reduction, name, upstream)
    is_root = _job.current().engine_rank == request.root
    return reduced if is_root else list(map(zeros_after, reduced))


def zeros_after(tensor: Tensor) -> Tensor:
    """Zeros that depend on `tensor`, since a v1 session runs only what its fetches need."""
    with tf.control_dependencies([tensor]):
        return tf.identity(tf.zeros_like(tensor))


def _attribute(
    request: Request,
    name: Name,
    tensors: Sequence[Tensor],
    labels: Sequence[str],
    first: int,
    streams: Sequence[int] = (),
) -> bytes:
    in_graph = not tf.executing_eagerly()
    for tensor in tensors if in_graph else ():
        if not (tensor.dtype.is_numeric or (tensor.dtype.is_bool and not request.adds)):
            raise TypeError(f"cannot exchange {tensor.dtype.name} here; cast it to a number type")
    members = [
        (name.of_member(position), label, streams[position] if streams else 0)
        for position, label in enumerate(labels or [name.label] * len(tensors), first)
    ]
    job = _job.running
    if not in_graph and job is not None and job.member.engine.is_tracing():
        name_in_timeline(job.member.engine, [member[0] for member in members])
    return OpSpec(request, members, name.function, name.priority + first, in_graph).encode()


def _placed(results: Sequence[Tensor], overlaps: bool = True) -> list[Tensor]:
    if not tf.executing_eagerly():
        place(results[0].op)
        if overlaps:
            run_independently(results[0].op)
    return list(results)
