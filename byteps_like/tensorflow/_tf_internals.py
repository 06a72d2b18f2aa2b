"""The private parts of TensorFlow by which graphs are followed. Checked on TensorFlow 2.22."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.client.session import BaseSession
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.framework import ops

# The stateful ops that run functions, and the attributes that name those.
CALLS = {
    "StatefulPartitionedCall": ("f",),
    "If": ("then_branch", "else_branch"),
    "Case": ("branches",),
    "While": ("cond", "body"),
    "ReduceDataset": ("f",),  # AutoGraph's loop over a data set
}


def after_making_a_call(listener: Callable[[Any], None]) -> None:
    """Tells it of each new op of `CALLS`, in any graph. Nothing else shows a cached trace's use."""
    create = tf.Graph._create_op_internal

    @functools.wraps(create)
    def create_and_tell(graph: Any, op_type: str, *args: Any, **kwargs: Any) -> Any:
        op = create(graph, op_type, *args, **kwargs)
        if op_type in CALLS:
            listener(op)
        return op

    tf.Graph._create_op_internal = create_and_tell


def before_calling_a_function(listener: Callable[[Any], None]) -> None:
    """Gives it the function's graph, whether the call runs now or is being traced."""
    call = ConcreteFunction._call_flat

    @functools.wraps(call)
    def tell_and_call(function: Any, *args: Any, **kwargs: Any) -> Any:
        listener(function._func_graph)
        return call(function, *args, **kwargs)

    ConcreteFunction._call_flat = tell_and_call


def before_running_a_session(listener: Callable[[Any, Callable[[], list[Any]]], None]) -> None:
    """Gives it the session, and a function that lists the ops which are asked for."""
    run = BaseSession._do_run

    @functools.wraps(run)
    def tell_and_run(session: Any, handle: Any, targets: Any, fetches: Any, *more: Any) -> Any:
        listener(session, lambda: [*targets, *(each.op for each in fetches)])
        return run(session, handle, targets, fetches, *more)

    BaseSession._do_run = tell_and_run


def graphs_called_by(op: Any) -> Iterator[Any]:
    for name in CALLS.get(op.type, ()):
        for reference in tf.nest.flatten(op.get_attr(name)):
            if (function := op.graph._get_function(reference.name)) is not None:
                yield function.graph


def keeps_program_order(graph: Any) -> bool:
    """Whether all of its stateful ops run whenever it does, so that one may wait for another."""
    return graph.experimental_acd_manager is not None or _is_derivative(graph)


def run_independently(op: Any) -> None:
    """Or tf.function would chain the stateful ops, starting with the one that is ready last."""
    if (manager := op.graph.experimental_acd_manager) is not None:
        manager.run_independently(op)


def run_after(op: Any, earlier: Iterable[Any]) -> None:
    op._add_control_inputs(list(earlier))
    # Otherwise a call of the derivative would count as done before its exchanges are.
    if op.graph.experimental_acd_manager is None:
        op.graph.control_outputs.append(op)


def rewrite_specs(op: Any, rewrite: Callable[[bytes], bytes]) -> None:
    """Changes the attribute of an exchange, or has a call run changed copies of its functions."""
    graph = op.graph

    def change(op_type: str, attributes: Any) -> Iterator[str]:
        if op_type.startswith("BytepsLike") and "spec" in attributes:
            attributes["spec"].s = rewrite(attributes["spec"].s)
            yield "spec"
        for name in CALLS.get(op_type, ()):
            value = attributes[name]
            for reference in value.list.func or [value.func]:
                reference.name = copy_of(reference.name)
            yield name

    def copy_of(name: str) -> str:
        function = graph._get_function(name)
        definition = type(function.cached_definition)()
        definition.CopyFrom(function.cached_definition)
        definition.signature.name = f"{name}_{ops.uid()}"
        for node in definition.node_def:
            list(change(node.op, node.attr))
        graph._add_function(atomic_function.from_function_def(definition, function.function_type))
        return str(definition.signature.name)

    attributes: dict[str, attr_value_pb2.AttrValue] = op.node_def.attr
    for name in change(op.type, attributes):
        op._set_attr(name, attributes[name])


def with_python_function(function: Any, python_function: Any) -> Any:
    """A tf.function with the same options."""
    return function._clone(python_function)


def _is_derivative(graph: Any) -> bool:
    """Under a persistent tape TensorFlow builds it by hand, with no ordering of its own."""
    return str(getattr(graph, "name", "")).startswith("__backward_")
