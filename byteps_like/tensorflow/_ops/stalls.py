"""Tells the monitor what a thread that waits inside TensorFlow can still do."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from byteps_like import _native
from byteps_like._observe import stacks, threads
from byteps_like._observe.threads import FrameworkCall
from byteps_like.tensorflow._ops import ordering, tf_internals
from byteps_like.tensorflow._ops.graphs import FENCE, Key, scope_of
from byteps_like.tensorflow._ops.run_hooks import needed_for

# The stateful ops that wait for nothing but exchanges, Python and the processor. Any other may wait
# for input or output, as those of iterators, queues, files and summaries do.
_SELF_CONTAINED = re.compile(
    r"BytepsLike.*|.*Variable.*|Var(Handle|IsInitialized)Op|Resource(Apply|Sparse|Scatter|Gather).*"
    r"|ResourceStridedSliceAssign|.*Random.*|.*TruncatedNormal|Multinomial|Rng.*|Assert|PrintV2"
    r"|CheckNumerics.*|Timestamp|.*(Hash|Lookup)Table.*|TensorArray.*|Stack.*"
    r"|XlaCallModule|(Eager)?PyFunc|StatefulPartitionedCall|If|Case|While"
)
_stateful: dict[str, bool] = {}  # by an op's type


def explain_threads() -> None:
    threads.framework_readers.append(_call_in)
    stacks.source_finders.append(tf_internals.source_of_converted)


def _call_in(stack: stacks.Stack) -> FrameworkCall | None:
    if tf_internals.is_in_eager_exchange(stack.innermost):
        return FrameworkCall(is_closed=True)
    if (graph := tf_internals.function_run_in(stack.frames)) is not None:
        calls = scope_of(graph).calls
        if () not in calls:
            calls[()] = _call_of(graph.get_operations(), ordering.keys_in(graph))
        return calls[()]
    if (run := tf_internals.session_run_in(stack.frames)) is not None:
        session, fetches = run[0], tuple(run[1])
        calls = scope_of(session.graph).calls  # a large graph takes seconds to go through
        if fetches not in calls:
            ops = needed_for(fetches)
            calls[fetches] = _call_of(ops, {key for op in ops for key in ordering.keys_of(op)})
        return calls[fetches]._replace(is_closed=False) if session.sess_str else calls[fetches]
    return None


def _call_of(ops: Iterable[Any], keys: set[Key]) -> FrameworkCall:
    everything = list(_with_those_called(ops, set()))
    # While another device computes, no thread of this process need be at work.
    is_closed = _has_only_cpus() and all(map(_is_self_contained, everything))
    runs_python = any("PyFunc" in op.type for op in everything)
    names = frozenset(_native.Worker.hash_name(name) for _, name in keys)
    return FrameworkCall(is_closed, names, runs_python or FENCE in keys)


def _with_those_called(ops: Iterable[Any], seen: set[Any]) -> Iterator[Any]:
    for op in ops:
        yield op
        for graph in set(tf_internals.graphs_called_by(op)) - seen:
            seen.add(graph)
            yield from _with_those_called(graph.get_operations(), seen)


def _is_self_contained(op: Any) -> bool:
    if op.type not in _stateful:
        _stateful[op.type] = op.op_def.is_stateful
    is_remote = "/job:" in op.device and "/job:localhost" not in op.device
    if op.type == "PrintV2" and op.get_attr("output_stream").startswith(b"file://"):
        return False
    return not is_remote and (not _stateful[op.type] or bool(_SELF_CONTAINED.fullmatch(op.type)))


@functools.cache
def _has_only_cpus() -> bool:
    return all(device.device_type == "CPU" for device in tf.config.get_visible_devices())
