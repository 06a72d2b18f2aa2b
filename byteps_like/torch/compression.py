"""Ways to shrink a tensor before it is sent. The NumPy API has the same ones."""

from byteps_like._core.compression import (
    BF16Compressor,
    Compression,
    Compressor,
    FP16Compressor,
    NoneCompressor,
)

__all__ = ["BF16Compressor", "Compression", "Compressor", "FP16Compressor", "NoneCompressor"]
