"""Batch normalisation whose statistics span all ranks."""

import functools
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any, cast

import keras
import tensorflow as tf
from tensorflow.python.saved_model import save_context

from byteps_like import _job
from byteps_like._operations import SUM
from byteps_like.errors import UsageError
from byteps_like.tensorflow._dialect import BYTEPS, Dialect
from byteps_like.tensorflow._grafting import legacy_keras
from byteps_like.tensorflow._graphs import Tensor, exchange_name, plain_python
from byteps_like.tensorflow._reductions import Reduction


def layer_class(dialect: Dialect) -> type:
    stock = tf.keras.layers.BatchNormalization

    class SyncBatchNormalization(stock):  # type: ignore[misc, valid-type]
        """In training it averages the ranks' means and mean squares, each rank counting once.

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


def synchronize_stock_layers() -> None:
    """Keras's `synchronized=True` knows only of tf.distribute, and would silently do nothing."""
    _patch_keras()
    if legacy_keras() is None:
        sys.meta_path.insert(0, _AwaitsLegacyKeras())
    else:
        _patch_legacy_keras()


class _AwaitsLegacyKeras(MetaPathFinder):
    """The program may import tf_keras later."""

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(fullname, path) if fullname == "tf_keras" else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: Any) -> None:
            execute(module)
            _patch_legacy_keras()

        spec.loader.exec_module = execute_and_patch
        return cast(ModuleSpec, spec)


def _numbered_name(stock: type) -> str:
    backend = (keras if issubclass(stock, keras.Layer) else legacy_keras()).backend
    earlier = backend.get_uid("sync_batch_normalization") - 1
    return f"sync_batch_normalization_{earlier}" if earlier else "sync_batch_normalization"


def _spans_ranks(layer: Any) -> bool:
    """A saved model must load without this package, and a strategy has its own way."""
    local = save_context.in_save_context() or tf.distribute.has_strategy()
    return bool(layer.synchronized) and _job.has_peers() and not local


def _moments(layer: Any, inputs: Tensor, axes: Any, mask: Tensor) -> tuple[Tensor, Tensor]:
    """With the reduced axes kept."""
    values = tf.cast(inputs, tf.float64 if inputs.dtype == tf.float64 else tf.float32)
    if mask is None:
        count = tf.cast(tf.reduce_prod(tf.gather(tf.shape(values), axes)), values.dtype)
    else:
        kept = tf.broadcast_to(tf.cast(mask, tf.bool)[..., tf.newaxis], tf.shape(values))
        values = tf.where(kept, values, tf.zeros_like(values))
        count = tf.reduce_sum(tf.cast(kept, values.dtype), axes, keepdims=True)
    total = tf.reduce_sum(values, axes, keepdims=True)
    squares = tf.reduce_sum(tf.square(values), axes, keepdims=True)
    own = tf.stack([total, squares, count * tf.ones_like(total)])
    if getattr(layer, "_ranks_count_alike", False):
        own = tf.math.divide_no_nan(own, count)
    reduction = Reduction(getattr(layer, "_dialect", BYTEPS), SUM)
    total, squares, count = tf.unstack(
        reduction.of_list([own], exchange_name(None, reduction.process_set))[0], 3
    )
    mean = tf.math.divide_no_nan(total, count)
    variance = tf.maximum(tf.math.divide_no_nan(squares, count) - tf.square(mean), 0)
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)


@functools.cache
def _patch_keras() -> None:
    stock = keras.layers.BatchNormalization._moments

    @plain_python
    def moments(layer: Any, inputs: Tensor, mask: Tensor) -> Any:
        if not _spans_ranks(layer):
            return stock(layer, inputs, mask)
        axes = list(layer._reduction_axes)
        return tuple(tf.squeeze(each, axes) for each in _moments(layer, inputs, axes, mask))

    keras.layers.BatchNormalization._moments = moments


@functools.cache
def _patch_legacy_keras() -> None:
    base = legacy_keras().layers.BatchNormalization.__base__
    stock = base._sync_calculate_mean_and_var

    @plain_python
    def moments(layer: Any, x: Tensor, axes: Any, keep_dims: bool, mask: Tensor = None) -> Any:
        if not _spans_ranks(layer):
            return stock(layer, x, axes, keep_dims, mask)
        both = _moments(layer, x, axes, mask)
        return both if keep_dims else tuple(tf.squeeze(each, axes) for each in both)

    base._sync_calculate_mean_and_var = moments
