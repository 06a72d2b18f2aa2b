"""Gives variables of any kind the root's values, eagerly and in any graph."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from byteps_like._core.process_sets import ProcessSet
from byteps_like._keras import constants
from byteps_like._keras.dialect import Dialect
from byteps_like._keras.layer_internals import is_table
from byteps_like._keras.train import weight_check
from byteps_like._keras.variables import assign, backing, is_variable, label_of, notes_of
from byteps_like._native import Collective, Request
from byteps_like.tensorflow._ops import xla
from byteps_like.tensorflow._ops.dialect import preparing
from byteps_like.tensorflow._ops.exchange import exchange, exchange_list
from byteps_like.tensorflow._ops.graphs import Name, Tensor, on_host


def broadcast_into(
    dialect: Dialect, variables: Sequence[Any], root_rank: int, name: Name, process_set: ProcessSet
) -> tuple[list[Tensor], list[Any]]:
    """As `overwrite`, for a program's own call, which is meant to make its ranks compute alike."""
    values, updates = overwrite(dialect, variables, root_rank, name, process_set, keeps_sums=True)
    if tf.compat.v1.executing_eagerly_outside_functions() and not xla.is_compiling():
        layers, tables = constants.layers_deriving_from(variables), [*filter(is_table, variables)]

        def derive() -> None:
            changed = [layer.name for layer in constants.derive(layers)]
            constants.warn_if_traced(changed, variables)

        if layers or tables:
            with tf.control_dependencies(updates):
                updates += _in_python(derive, [])
    weight_check.note_broadcast(variables, process_set, updates)
    return values, updates


def overwrite(
    dialect: Dialect,
    variables: Sequence[Any],
    root_rank: int,
    name: Name,
    process_set: ProcessSet,
    keeps_sums: bool = False,
) -> tuple[list[Tensor], list[Any]]:
    """Returns the new values, and their updates. With `keeps_sums`, accumulators stay as is."""
    with preparing(name, process_set):
        detail = f"one of {len(variables)} variables"
        spec = dialect.spec(
            Collective.BROADCAST, process_set, root=root_rank, detail=detail, is_long_lived=True
        )
        parts = list(map(_parts_of, variables))
        # Text, and whatever may have another length on each rank, follows its length.
        texts = {
            index: list(map(_as_bytes, parts[index]))
            for index, variable in enumerate(variables)
            if not _has_fixed_size(variable)
        }
        lengths = {i: tf.stack([tf.size(text, tf.int64) for text in texts[i]]) for i in texts}
        sent = [lengths[index] if index in texts else own[0] for index, own in enumerate(parts)]
    values = exchange_list(spec, name, sent, list(map(label_of, variables)))
    updates = []
    for index, variable in enumerate(variables):
        received = [] if index in texts else [values[index]]
        for number, text in enumerate(texts.get(index, ())):
            own_name = replace(name, text=f"{name.text}/{index}/text {number}")
            length, dtype = values[index][number], parts[index][number].dtype
            received.append(_broadcast_bytes(spec, own_name, text, length, dtype))
        if is_table(variable):
            updates += _in_python(lambda *new, table=variable: _fill(table, new), received)
        elif keeps_sums and is_variable(variable) and notes_of(variable).is_accumulator:
            updates.append(received[0])
            received = parts[index]
        else:
            updates.append(assign(variable, received[0]))
        values[index] = received[0] if received else values[index]
    return values, updates


def _parts_of(variable: Any) -> list[Tensor]:
    if not is_table(variable):
        return [tf.convert_to_tensor(backing(variable))]
    with tf.init_scope():
        return list(variable.get_tensors())


def _has_fixed_size(variable: Any) -> bool:
    if is_table(variable):
        return False
    inner = backing(variable)
    return bool(inner.dtype.base_dtype != tf.string and inner.shape.is_fully_defined())


def _as_bytes(value: Tensor) -> Tensor:
    with on_host():
        return tf.io.decode_raw(tf.io.serialize_tensor(value), tf.uint8)


def _broadcast_bytes(spec: Request, name: Name, own: Tensor, length: Tensor, dtype: Any) -> Tensor:
    """Broadcasts a serialised tensor and parses it. `length` is its size on the root."""
    with on_host():
        fitted = tf.concat([own, tf.zeros([length], tf.uint8)], 0)[:length]
        (received,) = exchange(spec, name, [fitted])
        characters = tf.constant([bytes([code]) for code in range(256)])
        text = tf.strings.reduce_join(tf.gather(characters, tf.cast(received, tf.int32)))
        return tf.io.parse_tensor(text, dtype)


def _fill(table: Any, parts: Sequence[Tensor]) -> None:
    new = [each.numpy() for each in parts]
    if not all(map(np.array_equal, new, table.get_tensors())):
        table.set_weights(new)


def _in_python(function: Callable[..., None], inputs: list[Tensor]) -> list[Any]:
    """Calls `function` now, or when the graph runs. Returns the ops that do so."""
    if tf.executing_eagerly():
        function(*inputs)
        return []

    def with_a_result(*given: Tensor) -> bool:
        function(*given)
        return True

    return [tf.py_function(with_a_result, inputs, tf.bool)]
