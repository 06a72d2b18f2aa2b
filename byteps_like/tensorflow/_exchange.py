"""Calls the native op, and gives it a gradient."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from byteps_like import _job
from byteps_like._collectives import summary
from byteps_like._native import Collective
from byteps_like.errors import UsageError
from byteps_like.tensorflow._graphs import Name, exchange_name
from byteps_like.tensorflow._library import OP_TYPE, exchange_op

Tensor = Any


def exchange(tensor: Tensor, name: Name, collective: Collective, root: int = 0) -> Tensor:
    return _call([tensor], [name.text], name, collective, root)[0]


def exchange_list(
    tensors: Sequence[Tensor],
    name: Name,
    labels: Sequence[str],
    detail: str,
    collective: Collective,
    root: int = 0,
) -> list[Tensor]:
    """Exchanges tensors that stand or fall together; the earlier ones travel first.

    `detail` describes the list. Ranks whose lists differ still share the first name, and find out.
    """
    members = list(tensors) or [tf.zeros([0])]
    names = [f"{name.text}/{position}" for position in range(len(members))]
    # Each eager op blocks, so they go as one. In a graph, one op would wait for the last gradient
    # before it sent the first.
    count = len(members) if tf.executing_eagerly() else 1
    results = []
    for first in range(0, len(members), count):
        part = slice(first, first + count)
        results += _call(
            members[part], names[part], name, collective, root, labels[part], detail, first
        )
    return results[: len(tensors)]


@contextlib.contextmanager
def declining_list(name: Name) -> Iterator[None]:
    """An eager list that cannot be prepared still uses up its round, and fails on all ranks."""
    try:
        yield
    except Exception as error:
        if tf.executing_eagerly():
            with contextlib.suppress(tf.errors.OpError):
                exchange_list(
                    [],
                    name,
                    [],
                    f"a stand-in for a call that failed with {summary([error])}",
                    Collective.SUM,
                )
        raise


def label_of(variable: Any) -> str:
    """What messages call a variable. Eager tensors have no name."""
    return str(getattr(variable, "path", None) or getattr(variable, "name", None) or "")


def _call(
    tensors: Sequence[Tensor],
    names: Sequence[str],
    origin: Name,
    collective: Collective,
    root: int,
    labels: Sequence[str] = (),
    detail: str = "",
    position: int = 0,
) -> list[Tensor]:
    in_graph = not tf.executing_eagerly()
    if in_graph and tf.__internal__.get_enclosing_xla_context() is not None:
        raise UsageError(
            "XLA cannot compile an exchange between ranks; pass jit_compile=False to "
            "model.compile() or tf.function()"
        )
    # The kernel is for the CPU, and a v1 session does not place it there by itself.
    with tf.device("/CPU:0"):
        results = exchange_op(
            tensors,
            names=names,
            labels=labels,
            detail=detail,
            collective=collective.value,
            root=root,
            priority=origin.priority + position,
            in_graph=in_graph,
            in_list=bool(detail),
            function=origin.function,
        )
    if in_graph:
        # Or tf.function would chain the stateful ops, starting with the one that is ready last.
        op = results[0].op
        if op.graph.experimental_acd_manager is not None:
            op.graph.experimental_acd_manager.run_independently(op)
    return list(results)


def _gradient(op: Any, *upstream: Tensor) -> list[Tensor]:
    collective, root = Collective(op.get_attr("collective")), op.get_attr("root")
    is_broadcast = collective is Collective.BROADCAST
    gradients: list[Tensor] = []
    for name, output, gradient in zip(op.get_attr("names"), op.outputs, upstream, strict=True):
        if not (output.dtype.is_floating or output.dtype.is_complex):
            gradients.append(None)
            continue
        reduced = exchange(
            tf.zeros_like(output) if gradient is None else tf.convert_to_tensor(gradient),
            exchange_name("", f"{tf.compat.as_text(name)}/gradient"),
            Collective.SUM if is_broadcast else collective,
        )
        gradients.append(zeros_after(reduced) if is_broadcast and _job.rank() != root else reduced)
    return gradients


def zeros_after(tensor: Tensor) -> Tensor:
    """Zeros that depend on `tensor`, since a v1 session runs only what its fetches need."""
    with tf.control_dependencies([tensor]):
        return tf.identity(tf.zeros_like(tensor))


tf.RegisterGradient(OP_TYPE)(_gradient)
