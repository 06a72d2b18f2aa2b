"""Lets XLA compile what it can of a step, between the exchanges. This refines `jit_scope`.

TensorFlow gathers the marked ops into clusters. It may divide two ranks' graphs differently, and
it runs a cluster uncompiled when the shapes are new. Neither may change an update's last bits, or
the ranks' weights would part. So an update is one compiled function, or is not compiled at all.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from byteps_like._keras import internals, keras3, optimizer_internals, optimizer_state
from byteps_like._keras.train import weight_check
from byteps_like._keras.versions import is_stock, with_keras_3
from byteps_like.tensorflow._ops import tf_internals, xla
from byteps_like.tensorflow._ops.graphs import Tensor, passing_on

# The ops of loss scaling and compression, whose results do not depend on how they are fused.
_SAFE_IN_AN_UPDATE = frozenset({"All", "Cast", "IsFinite", "Pack", "RealDiv"})

_this_thread = threading.local()


def install() -> None:
    tf_internals.after_making_an_op(_on_new_op)
    with_keras_3(_compile_updates)


def compiling_between_exchanges(is_update: bool = False) -> AbstractContextManager[None]:
    """A scope for tracing a step. It reaches into conditionals, loops and nested functions."""
    return _marking(_Marker(is_update))


class _Marker:
    def __init__(self, is_update: bool) -> None:
        self._is_update, self._exchanges = is_update, 0

    def mark(self, op: Any) -> None:
        if op.type.startswith("BytepsLike"):
            # A cluster on both sides of an exchange could make an earlier exchange wait for it,
            # while another rank's cluster does the opposite.
            self._exchanges += 1
            self._is_update |= tf.distribute.has_strategy()  # there it may begin at any time
        elif op.type in tf_internals.CALLS:
            pass  # the ops inside it have their own marks
        elif not (self._is_update or weight_check.is_updating()):
            tf_internals.offer_to_xla(op, f"step {self._exchanges}")
        elif op.type in _SAFE_IN_AN_UPDATE and all(e.shape.is_fully_defined() for e in op.inputs):
            tf_internals.offer_to_xla(op, f"update {self._exchanges}")


@contextlib.contextmanager
def _marking(marker: _Marker | None) -> Iterator[None]:
    earlier, _this_thread.marker = _marker(), marker
    try:
        yield
    finally:
        _this_thread.marker = earlier


def _marker() -> _Marker | None:
    return getattr(_this_thread, "marker", None)


def _on_new_op(op: Any) -> None:
    if (marker := _marker()) is not None:
        marker.mark(op)


def _compile_updates(_: Any) -> None:
    for name in (optimizer_internals.APPLY, optimizer_internals.UPDATE):
        internals.replaces(keras3.Optimizer, name)(functools.partial(_update, name))


@passing_on
def _update(
    name: str,
    convert: Any,
    stock: Any,
    optimizer: Any,
    grads: Sequence[Tensor],
    trainable_variables: Sequence[Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Runs the outer of the two methods that holds no exchange as one compiled function."""

    def update(gradients: Sequence[Tensor]) -> Any:
        return convert(stock)(optimizer, gradients, trainable_variables, *args, **kwargs)

    if _marker() is None or tf.executing_eagerly():
        return update(grads)
    reduces = name == optimizer_internals.APPLY and optimizer.gradient_accumulation_steps
    pairs = zip(grads, trainable_variables, strict=True)
    if reduces or tf.distribute.has_strategy() or any(_needs_rows(optimizer, *e) for e in pairs):
        return update(grads)
    # XLA would compile anew for each number of rows.
    dense = [each if each is None else tf.convert_to_tensor(each) for each in grads]
    with _marking(None):
        compiled = xla.compiled_unless_it_exchanges(lambda: update(dense))
    return update(grads) if compiled is None else compiled()


def _needs_rows(optimizer: Any, gradient: Tensor, variable: Any) -> bool:
    """Whether a gradient must stay sparse. Keras's own optimizers go through whole slots anyway."""
    if not isinstance(gradient, tf.IndexedSlices):
        return False
    return not (is_stock(optimizer.update_step) and optimizer_state.slots_of(optimizer, [variable]))
