"""Keeps two exchanges of one name from running at once, since ranks pair those by their order.

A nested function is traced by itself, so it may use any name that its caller or another of the
caller's functions uses, and it may be called twice. TensorFlow runs such calls side by side.
"""

import threading
import warnings
from typing import Any

from byteps_like._core import job as _job
from byteps_like.tensorflow._ops import spec, tf_internals
from byteps_like.tensorflow._ops.graphs import FENCE, Key, scope_of

_EXCHANGES = ("BytepsLikeExchange", "BytepsLikeRows")
_MAIN_THREAD = threading.main_thread().ident


def place(op: Any, keys: set[Key] | None = None) -> None:
    """Gives a new exchange or call its place among the earlier ones of its graph."""
    if not (keys := keys_of(op) if keys is None else keys):
        return
    scope = scope_of(op.graph)
    if not tf_internals.keeps_program_order(op.graph):
        keys = _rename_duplicates(op, keys)
    else:
        # A join or a barrier follows all that precedes it, and precedes the rest.
        awaited = scope.last_ops.keys() if FENCE in keys else [FENCE, *keys]
        earlier = dict.fromkeys(scope.last_ops[key] for key in awaited if key in scope.last_ops)
        tf_internals.run_after(op, earlier)
    scope.last_ops.update(dict.fromkeys(sorted(keys), op))


def has_other_threads() -> bool:
    """Whether a thread other than the main one has called a function, or is calling this one."""
    job = _job.running
    return job is not None and (bool(job.callers) or threading.get_ident() != _MAIN_THREAD)


def warn_of_other_threads(graph: Any) -> None:
    """Warns if two threads call functions that share an exchange's name, and so may race."""
    scope, job = scope_of(graph), _job.running
    if not scope.last_ops or job is None or not has_other_threads():
        return
    key, thread = next(iter(scope.last_ops)), threading.current_thread()
    other, traced = job.callers.get(key, (thread, scope.token))
    job.callers[key] = thread, scope.token
    # A program may well hand its training over to a thread, or each call to another of a pool.
    may_overlap = other not in (thread, threading.main_thread()) and other.is_alive()
    if may_overlap and traced is not scope.token and _job.has_peers():
        warnings.warn(
            f"two threads call functions whose exchanges are both named {key[1]!r}. If they run "
            "at once, the ranks may pair them wrongly. Give the functions or the exchanges "
            "different names.",
            stacklevel=1,
        )


def keys_of(op: Any) -> set[Key]:
    if op.type in _EXCHANGES:
        return spec.keys_in(op.get_attr("spec"))
    return {key for graph in tf_internals.graphs_called_by(op) for key in keys_in(graph)}


def keys_in(graph: Any) -> set[Key]:
    scope = scope_of(graph)
    if not scope.last_ops and not scope.is_searched:  # it may have been loaded from a file
        scope.is_searched = True
        scope.last_ops = {key: op for op in graph.get_operations() for key in sorted(keys_of(op))}
    return set(scope.last_ops)


def _rename_duplicates(op: Any, keys: set[Key]) -> set[Key]:
    """Renames the op's keys that are taken. In a session, waiting would run the other op too."""
    taken, names = scope_of(op.graph).last_ops, {}
    for process_set, name in (keys & taken.keys()) - {FENCE}:
        number = 2
        while (key := (process_set, f"{name}@{number}")) in taken or key in keys:
            number += 1
        names[process_set, name] = key
    if names:
        tf_internals.rewrite_specs(op, lambda attribute: spec.renamed(attribute, names))
    return {names.get(key, key) for key in keys}
