"""Which of a function's exchanges may run at once."""

import functools
from typing import Any

from tensorflow.python.framework import ops

from byteps_like.tensorflow._graphs import own_scope, scope_of

_CALLS = {"StatefulPartitionedCall", "If", "Case", "While"}


def run_independently(op: Any) -> bool:
    """Or tf.function would chain the stateful ops, starting with the one that is ready last."""
    manager = op.graph.experimental_acd_manager
    if manager is not None:
        manager.run_independently(op)
    return manager is not None


def let_overlap(op: Any, name: str) -> None:
    scope = own_scope()
    scope.ops_by_name.setdefault(name, []).append(op)
    if not run_independently(op):
        return
    scope.overlapping.append(op)
    if not scope.awaits_its_end:
        scope.awaits_its_end = True
        ops.add_exit_callback_to_default_func_graph(functools.partial(_order_namesakes, op.graph))


def _order_namesakes(graph: Any) -> None:
    """Ranks pair the ops of one name by their order, so such ops must have one.

    A nested function is traced by itself, and may use any of its caller's names. Calls and
    conditionals already run in the program's order; this puts the namesakes into that order.
    """
    scope = scope_of(graph)
    scope.awaits_its_end = False
    inner = [scope_of(each.graph) for each in graph._functions.values()]
    nested = {name for each in inner for name in each.ops_by_name}
    namesakes = [op for name in nested & scope.ops_by_name.keys() for op in scope.ops_by_name[name]]
    calls = [op for op in graph.get_operations() if op.type in _CALLS] if namesakes else []
    for op in namesakes:
        for call in calls:
            earlier, later = sorted([op, call], key=lambda each: each._id)
            later._add_control_input(earlier)
