"""BytePS's optimizer for a float16 model whose float32 copy is trained."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import byteps_like.torch as _bps
from byteps_like._arguments import whole_number
from byteps_like._exporting import export as _export
from byteps_like.errors import UsageError
from byteps_like.torch import *
from byteps_like.torch._ops.dialect import BYTEPS
from byteps_like.torch._ops.tensors import Tensor
from byteps_like.torch._train import wrapper
from byteps_like.torch._train.half_precision import HalfPrecision
from byteps_like.torch._train.reducer import Options
from byteps_like.torch.compression import Compression


def DistributedOptimizer(  # type: ignore[no-redef]
    optimizer: Any,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    half: bool = False,
    model: Any = None,
    fp16_params: Sequence[Tensor] | None = None,
    fp32_params: Sequence[Tensor] | None = None,
    loss_scale: float = 1024,
) -> Any:
    """With `half`, `optimizer` holds `fp32_params`, which are copies of the model's `fp16_params`.

    A step divides the mean of the float16 gradients by `loss_scale`, updates the copies, and writes
    them back. It always waits for that, whatever its `wait_for_finish` says.
    """
    if not half:
        return _bps.DistributedOptimizer(
            optimizer, named_parameters, compression, backward_passes_per_step
        )
    halves, copies = list(fp16_params or ()), list(fp32_params or ())
    if not halves or [each.shape for each in halves] != [each.shape for each in copies]:
        raise UsageError(
            "half=True needs fp16_params, and their copies in the same order in fp32_params"
        )
    given = {parameter: name for name, parameter in named_parameters or ()}
    pairs = list(zip(halves, copies, strict=True))
    names = {copy: name for own, copy in pairs if (name := given.get(own) or given.get(copy))}
    method = functools.partial(
        HalfPrecision,
        options=Options(BYTEPS, compression=compression),
        passes=whole_number("backward_passes_per_step", backward_passes_per_step, 1),
        pairs=pairs,
        loss_scale=loss_scale,
    )
    return wrapper.wrap(optimizer, names, method)


_export(__name__, _bps)
