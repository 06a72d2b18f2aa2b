"""The one way in which tensors and gradients are reduced, for ops, tapes and optimizers alike."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from byteps_like import _job
from byteps_like._collectives import Average, Sum, summary
from byteps_like._native import Collective
from byteps_like.errors import UsageError
from byteps_like.tensorflow._exchange import (
    Tensor,
    declining_list,
    exchange,
    exchange_list,
    label_of,
)
from byteps_like.tensorflow._graphs import Name, current_scope, declining_eagerly, exchange_name


@dataclass(frozen=True)
class Reduction:
    op: str
    compression: Any
    device: str  # for the casts around the exchange

    def __post_init__(self) -> None:
        if self.op not in (Average, Sum):
            raise UsageError(f"op must be Average or Sum, not {self.op!r}")

    def of_tensor(self, tensor: Tensor, name: Name) -> Tensor:
        return self._around(
            [tensor],
            declining_eagerly(name),
            lambda sent: [exchange(sent[0], name, self._collective)],
        )[0]

    def of_gradients(self, gradients: Sequence[Tensor], sources: Sequence[Any]) -> list[Tensor]:
        """None stays None, and must be on every rank. Sparse gradients come back dense."""
        if _job.size() == 1:
            return list(gradients)
        present = [index for index, gradient in enumerate(gradients) if gradient is not None]
        absent = [index for index, gradient in enumerate(gradients) if gradient is None]
        detail = f"one of {len(gradients)} gradients, with None at {summary(absent)}"
        name = exchange_name("", None, eager_name="gradients")
        labels = [label_of(sources[index]) for index in present]
        reduced = self._around(
            [gradients[index] for index in present],
            declining_list(name),
            lambda sent: exchange_list(sent, name, labels, detail, self._collective),
        )
        by_index = dict(zip(present, reduced, strict=True))
        return [by_index.get(index) for index in range(len(gradients))]

    @property
    def _collective(self) -> Collective:
        return Collective.AVERAGE if self.op == Average else Collective.SUM

    def _around(
        self,
        tensors: Sequence[Tensor],
        guard: contextlib.AbstractContextManager[None],
        send: Callable[[list[Tensor]], list[Tensor]],
    ) -> list[Tensor]:
        with tf.device(self.device) if self.device else contextlib.nullcontext():
            with guard:
                compressed = [self.compression.compress(self._dense(tensor)) for tensor in tensors]
            results = send([sent for sent, _ in compressed])
            return [
                self.compression.decompress(result, context)
                for result, (_, context) in zip(results, compressed, strict=True)
            ]

    def _dense(self, value: Tensor) -> Tensor:
        tensor = tf.convert_to_tensor(value)
        # The mean of integers is float64. Casting first also keeps their sum from wrapping.
        is_whole = tensor.dtype.is_integer or tensor.dtype.is_bool
        return tf.cast(tensor, tf.float64) if self.op == Average and is_whole else tensor


def note_reduced(sources: Sequence[Any]) -> None:
    """Spares the next update of these variables, in this graph, a second reduction."""
    current_scope().reduced.update(filter(None, map(_identity, sources)))


def take_note(variable: Any) -> bool:
    """Whether this variable's gradient is reduced already. It is asked once for each update."""
    reduced, identity = current_scope().reduced, _identity(variable)
    was_reduced = identity in reduced
    reduced.discard(identity)
    return was_reduced


def _identity(source: Any) -> object:
    variable = source.value if isinstance(source, keras.Variable) else source
    return getattr(variable, "_unique_id", None)  # a tensor has none
