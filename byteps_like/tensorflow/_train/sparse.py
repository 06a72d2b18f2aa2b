"""What the wrapped optimizers do with sparse gradients, which only TensorFlow has."""

from typing import Any

import tensorflow as tf

from byteps_like._keras.backend import OwnState
from byteps_like._keras.train.accumulation import ROWS, VALUES, DenseSum
from byteps_like.tensorflow._ops.graphs import Tensor, on_host
from byteps_like.tensorflow._ops.state import State


def divided(rows: Any, divisor: Any) -> Any:
    return tf.IndexedSlices(rows.values / divisor, rows.indices, rows.dense_shape)


def merged(rows: Any) -> Any:
    """Sums the slices of each row. On the host, since a GPU's order would differ by rank."""
    with on_host():
        indices, places = tf.unique(rows.indices)
        values = tf.math.unsorted_segment_sum(rows.values, places, tf.size(indices))
    return tf.IndexedSlices(values, indices, rows.dense_shape)


def _all_rows(dense: Tensor) -> Any:
    shape = tf.shape(dense)
    return tf.IndexedSlices(dense, tf.range(shape[0]), shape)


def touched_rows(dense: Tensor) -> Any:
    """The rows that are not all zeros, as `tf.IndexedSlices`."""
    is_touched = tf.reduce_any(tf.not_equal(dense, 0), tf.range(1, tf.rank(dense)))
    indices = tf.reshape(tf.where(is_touched), [-1])
    return tf.IndexedSlices(tf.gather(dense, indices), indices, tf.shape(dense, tf.int64))


class SparseSum(DenseSum):
    """A sum that holds only the rows that were touched."""

    def __init__(self, shape: Any, dtype: Any) -> None:
        super().__init__([None, *shape[1:]], dtype)
        self._indices, self._shape = State([None], tf.int64), list(shape)

    def parts(self) -> dict[str, OwnState]:
        return {VALUES: self._values, ROWS: self._indices}

    def of_own_kind(self, gradient: Tensor) -> Tensor:
        rows = gradient if isinstance(gradient, tf.IndexedSlices) else _all_rows(gradient)
        return self._slices(rows.values, tf.cast(rows.indices, tf.int64))

    def plus(self, gradient: Tensor) -> Tensor:
        rows = self.of_own_kind(gradient)
        values = tf.concat([self._values.read(), rows.values], 0)
        return merged(self._slices(values, tf.concat([self._indices.read(), rows.indices], 0)))

    def zeros_like(self, total: Tensor) -> Tensor:
        return self._slices(total.values[:0], total.indices[:0])

    def write(self, total: Tensor) -> list[Tensor]:
        return [self._values.write(total.values), self._indices.write(total.indices)]

    def _slices(self, values: Tensor, indices: Tensor) -> Tensor:
        values = tf.ensure_shape(values, [None, *self._shape[1:]])
        return tf.IndexedSlices(values, indices, tf.constant(self._shape, tf.int64))
