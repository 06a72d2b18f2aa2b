"""Batch normalisation whose statistics span all ranks."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from byteps_like._core import job as _job
from byteps_like._core.operations import SUM
from byteps_like._keras.backend import backend
from byteps_like._keras.dialect import BYTEPS
from byteps_like._keras.internals import replaces
from byteps_like._keras.layer_internals import MOMENTS, reduced_axes_of
from byteps_like._training.backend import Tensor

_math = backend.math
AddUp = Callable[[Tensor], Tensor]


class Moments:
    """Computes the mean and variance for a layer that has `synchronized=True`."""

    def take_over_stock_layers(self, package: Any) -> None:
        """Makes Keras 3's layer span the ranks. By itself it knows only of tf.distribute."""

        @replaces(package.layers.BatchNormalization, MOMENTS)
        @backend.untraced
        def moments(stock: Any, layer: Any, inputs: Tensor, mask: Tensor) -> Any:
            if not self.takes_over(layer):
                return stock(layer, inputs, mask)
            axes = reduced_axes_of(layer)
            return tuple(_math.squeeze(each, axes) for each in self.of(layer, inputs, axes, mask))

    def allow_synchronized(self, package: Any) -> None:
        """Lets the layer take `synchronized=True`, which Keras refuses on JAX and PyTorch."""

        @replaces(package.layers.BatchNormalization, "__init__")
        def make(stock: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
            given = inspect.signature(stock).bind(layer, *args, **kwargs)
            synchronized = given.arguments.pop("synchronized", False)
            stock(*given.args, **given.kwargs)
            layer.synchronized = synchronized

    def takes_over(self, layer: Any) -> bool:
        """Whether to compute the moments here. Also on one rank, where Keras's lose digits."""
        return bool(layer.synchronized)

    def of(self, layer: Any, inputs: Tensor, axes: Any, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance of all ranks' batches, with the reduced axes kept."""
        given = backend.dtype_of(inputs)
        narrow = "float64" if given == "float64" else "float32"
        wide = "float64" if given == "float64" else backend.widest_float
        count, mean, variance = _own_moments(_math.cast(inputs, narrow), axes, mask, wide)
        # A saved model must load without this package.
        if not backend.is_saving() and (add_up := self.summation(layer)) is not None:
            if getattr(layer, "_ranks_count_alike", False) and not backend.has_strategy():
                count = _math.minimum(count, 1)
            mean, variance = _pooled(count, mean, variance, add_up, narrow == wide)
        return _math.cast(mean, given), _math.cast(_math.maximum(variance, 0), given)

    def summation(self, layer: Any) -> AddUp | None:
        """What adds a tensor up over all who share the statistics; None if no one else does."""
        if not _job.has_peers():
            return None
        reduction = backend.reduction(getattr(layer, "_dialect", BYTEPS), SUM)

        def add_up(own: Tensor) -> Tensor:
            return reduction.of_list([own], backend.exchange_name(None, reduction.process_set))[0]

        return add_up


def _own_moments(values: Tensor, axes: Any, mask: Tensor, wide: str) -> list[Tensor]:
    """The count, mean and variance of this rank's batch, as `wide`; zeros for an empty batch."""
    shape, whole = _math.shape(values), backend.count_dtype
    if mask is None:
        count = math.prod(_math.cast(shape[axis], whole) for axis in axes)
    else:
        kept = _math.broadcast_to(_math.expand_dims(_math.cast(mask, "bool"), -1), shape)
        count = _math.sum(_math.cast(kept, whole), axes, keepdims=True)
    divisor = _math.cast(_math.maximum(count, 1), backend.dtype_of(values))

    def masked(tensor: Tensor) -> Tensor:
        return tensor if mask is None else _math.where(kept, tensor, _math.zeros_like(tensor))

    def average(tensor: Tensor) -> Tensor:
        return _math.sum(tensor, axes, keepdims=True) / divisor

    # Squares of values far from zero would round the variance away, so these are centred first.
    centre = _math.stop_gradient(average(masked(values)))
    centred = masked(values - centre)
    centre, residue, squares = (
        _math.cast(each, wide)
        for each in (centre, average(centred), average(_math.square(centred)))
    )
    count = _math.cast(count, wide) * _math.ones_like(centre)
    return [count, centre + residue, squares - _math.square(residue)]


def _pooled(
    count: Tensor, mean: Tensor, variance: Tensor, add_up: AddUp, centres: bool
) -> tuple[Tensor, Tensor]:
    """The mean and variance of all batches, each weighed by its `count`.

    float64 holds the square of a float32 mean to more digits than that mean has, so one exchange
    will do. Where the sums are no wider than the inputs, an earlier exchange `centres` the means.
    """

    def averages(*own: Tensor) -> list[Tensor]:
        sums = add_up(_math.stack([count, *(count * each for each in own)]))
        total, *rest = _math.unstack(sums, 1 + len(own))
        return [each / _math.maximum(total, 1) for each in rest]

    centre = _math.stop_gradient(averages(_math.stop_gradient(mean))[0]) if centres else 0
    residue, squares = averages(mean - centre, variance + _math.square(mean - centre))
    return centre + residue, squares - _math.square(residue)
