"""Batch normalisation over all ranks, for Horovod's layer, Keras 2 and tf.distribute."""

import functools
from typing import Any

import keras
import tensorflow as tf

from byteps_like._keras import keras3
from byteps_like._keras.dialect import Dialect
from byteps_like._keras.internals import replaces
from byteps_like._keras.layer_internals import LEGACY_MOMENTS
from byteps_like._keras.train.batch_norm import AddUp, Moments
from byteps_like._keras.versions import legacy_keras
from byteps_like.errors import UsageError
from byteps_like.tensorflow._ops.graphs import Tensor, no_autograph
from byteps_like.tensorflow.distribute import MirroredStrategy


def layer_class(dialect: Dialect) -> type:
    stock = tf.keras.layers.BatchNormalization

    class SyncBatchNormalization(stock):  # type: ignore[misc, valid-type]
        """In training it uses the mean and variance of all ranks' batches, each counting once.

        It is saved as Keras's own `BatchNormalization(synchronized=True)`.
        """

        _ranks_count_alike = True
        _dialect = dialect

        def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
            if fused or fused is None:
                raise UsageError("SyncBatchNormalization cannot be fused; pass fused=False")
            # Keras 3 wants the layers of a model to have different names, and numbers them.
            if kwargs.get("name") is None:
                kwargs["name"] = _numbered_name(stock)
            super().__init__(**kwargs | {"synchronized": True})

        def get_config(self) -> dict[str, Any]:
            return {**super().get_config(), "synchronized": True}  # tf_keras leaves it out

        @property  # type: ignore[misc]
        def __class__(self) -> Any:
            return stock if type(self) is SyncBatchNormalization else type(self)

    return SyncBatchNormalization


class TensorFlowMoments(Moments):
    def take_over_legacy_layers(self, package: Any) -> None:
        @replaces(package.layers.BatchNormalization.__base__, LEGACY_MOMENTS)
        @no_autograph
        def moments(
            stock: Any, layer: Any, x: Tensor, axes: Any, keep_dims: bool, mask: Tensor = None
        ) -> Any:
            if not self.takes_over(layer):
                return stock(layer, x, axes, keep_dims, mask)
            both = self.of(layer, x, axes, mask)
            return both if keep_dims else tuple(tf.squeeze(each, axes) for each in both)

    def takes_over(self, layer: Any) -> bool:
        strategy = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None
        return super().takes_over(layer) and isinstance(strategy, MirroredStrategy | None)

    def summation(self, layer: Any) -> AddUp | None:
        if not tf.distribute.has_strategy():
            return super().summation(layer)
        replica = tf.distribute.get_replica_context()
        return None if replica is None else functools.partial(replica.all_reduce, "SUM")


def _numbered_name(stock: type) -> str:
    backend = (keras if issubclass(stock, keras3.Layer) else legacy_keras()).backend
    earlier = backend.get_uid("sync_batch_normalization") - 1
    return f"sync_batch_normalization_{earlier}" if earlier else "sync_batch_normalization"
