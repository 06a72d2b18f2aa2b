"""Names that agree between ranks, and whatever else is remembered for the graph being traced.

Node names, variable paths and process-wide counters all depend on what else a process has built
or traced. A count of the exchanges within one trace does not.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import tensorflow as tf

Tensor = Any

_F = TypeVar("_F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Name:
    text: str
    function: str = ""  # that it was made from, if any
    # A graph's ops start in another order on each rank. If they also left in that order, few sums
    # would be complete before the end, and the pull would not overlap the push.
    priority: int = 0
    label: str = ""  # only for messages


@dataclass
class Scope:
    exchanges: int = 0
    unnamed_exchanges: int = 0
    name_uses: Counter[str] = field(default_factory=Counter)
    # The variables whose gradients were reduced since their last update, and by what.
    reduced: dict[object, object] = field(default_factory=dict)
    # Of one graph alone: the exchanges since the last join or barrier, and that one.
    overlapping: list[Any] = field(default_factory=list)
    fences: list[Tensor] = field(default_factory=list)
    xla_token: Tensor = None


_eager_scope = Scope()


def plain_python(function: _F) -> _F:
    """Keeps AutoGraph from rewriting `function` and what it calls."""
    return cast(_F, tf.autograph.experimental.do_not_convert(function))


def on_device(device: str) -> Any:
    return tf.device(device) if device else contextlib.nullcontext()


def on_host() -> Any:
    """The kernels are for the CPU, and a v1 session does not place them there by itself."""
    return tf.device("/CPU:0")


def current_scope() -> Scope:
    """That of the function being traced, which its conditionals and loops share."""
    return _eager_scope if tf.executing_eagerly() else _scope_of(list(_open_graphs())[-1])


def own_scope() -> Scope:
    """That of the innermost graph alone."""
    return _scope_of(tf.compat.v1.get_default_graph())


def open_scopes() -> list[Scope]:
    """From the innermost graph's to the function's."""
    return list(map(_scope_of, _open_graphs()))


def exchange_name(scope: str, name: str | None, eager_name: str = "") -> Name:
    """Eager calls happen in order, so they can share `eager_name`. A graph's ops run at once."""
    if tf.executing_eagerly():
        return Name(scope + (name or eager_name))
    graphs = list(_open_graphs())
    shared = _scope_of(graphs[-1])
    shared.exchanges += 1
    if not name:
        # With the function's name, since a nested function's ops overlap with its caller's.
        shared.unnamed_exchanges += 1
        function = getattr(graphs[-1], "name", "")
        text = f"{scope}{function or 'graph'}:{shared.unnamed_exchanges}"
        return Name(text, function, shared.exchanges)
    # The two branches of a conditional may use one name, and are then paired.
    name = scope + name
    earlier = sum(_scope_of(graph).name_uses[name] for graph in graphs)
    _scope_of(graphs[0]).name_uses[name] += 1
    return Name(f"{name}:{earlier + 1}" if earlier else name, priority=shared.exchanges)


def _open_graphs() -> Iterator[Any]:
    """The current graph, and those around it up to the function's own."""
    graph = tf.compat.v1.get_default_graph()
    yield graph
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
        yield graph


def _scope_of(graph: Any) -> Scope:
    # On the graph itself, since a scope refers to its ops.
    if not hasattr(graph, "_byteps_like_scope"):
        graph._byteps_like_scope = Scope()
    return cast(Scope, graph._byteps_like_scope)
