"""Model averaging for PyTorch."""

import functools
from typing import Any

from byteps_like._arguments import whole_number
from byteps_like._exporting import export as _export
from byteps_like.torch._ops.dialect import BYTEPS
from byteps_like.torch._train import optimizers, weight_methods, wrapper
from byteps_like.torch._train.reducer import Options


def LocalSGDOptimizer(optimizer: Any, period: int, outer_optimizer: Any = None) -> Any:
    """Takes steps alone, and after every `period` of them averages the ranks' changes of weight.

    `outer_optimizer`, which has the same parameters, gets the negative of that mean as its
    gradient, and applies it to the weights that the period began with. With Nesterov momentum that
    is DiLoCo.
    """
    if outer_optimizer is not None:
        optimizers.names_of(outer_optimizer, None)  # checks its type
    method = functools.partial(
        weight_methods.Periodic,
        options=Options(BYTEPS),
        period=whole_number("period", period, 1),
        outer=outer_optimizer,
    )
    return wrapper.wrap(optimizer, optimizers.names_of(optimizer, None), method)


_export(__name__)
