"""Ways to shrink a tensor before it is sent. The NumPy API has the same ones."""

from typing import Any

import tensorflow as tf

from byteps_like._core.compression import (
    BF16Compressor,
    Compression,
    Compressor,
    FP16Compressor,
    NoneCompressor,
    cast_floats,
)

__all__ = ["BF16Compressor", "Compression", "Compressor", "FP16Compressor", "NoneCompressor"]


@cast_floats.register(tf.DType)
def _cast_floats(original: Any, tensor: Any, dtype: Any) -> Any:
    return tf.cast(tensor, dtype) if original.is_floating else tensor
