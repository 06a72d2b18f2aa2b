"""Ways to shrink a tensor for the journey."""

from typing import Any

import tensorflow as tf

from byteps_like.tensorflow._ops.codecs import Codec, Scheme, is_second

__all__ = ["BF16Compressor", "Compression", "Compressor", "FP16Compressor", "NoneCompressor"]


class Compressor:
    """The interface. Any object with these two methods will do."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        """Returns what is summed, and whatever `decompress` needs."""
        raise NotImplementedError

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        raise NotImplementedError


class NoneCompressor(Compressor):
    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


class FP16Compressor(Compressor):
    """Sends floating-point tensors as float16."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return (tf.cast(tensor, tf.float16) if tensor.dtype.is_floating else tensor), tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tf.cast(tensor, ctx) if ctx.is_floating else tensor


class BF16Compressor(FP16Compressor):
    """Sends floating-point tensors as bfloat16, which has float32's range but fewer digits."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return (tf.cast(tensor, tf.bfloat16) if tensor.dtype.is_floating else tensor), tensor.dtype


class Compression:
    """Casts, and the compressors that work between a node and the servers.

    Those treat each partition of 65,536 values by itself. `error_feedback` adds what was lost to
    the tensor's next exchange. `momentum` is Nesterov's, and replaces the optimizer's.
    """

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor

    @staticmethod
    def onebit(scaling: bool = True, *, error_feedback: bool = True, momentum: float = 0.0) -> Any:
        """Sends the signs, and the mean magnitude. Without `scaling` the result is a vote of ±1."""
        return Codec(Scheme.ONEBIT, error_feedback, momentum, scaling=scaling)

    @staticmethod
    def topk(k: float, *, error_feedback: bool = True, momentum: float = 0.0) -> Any:
        """Sends the `k` largest magnitudes of each partition; below 1, that share of them."""
        return Codec(Scheme.TOPK, error_feedback, momentum, k)

    @staticmethod
    def randomk(
        k: float, seed: int = 0, *, error_feedback: bool = True, momentum: float = 0.0
    ) -> Any:
        """Sends `k` random values of each partition; below 1, that share of them."""
        return Codec(Scheme.RANDOMK, error_feedback, momentum, k, seed)

    @staticmethod
    def dithering(
        k: int,
        partition: str = "linear",
        normalize: str = "max",
        seed: int = 0,
        *,
        error_feedback: bool = False,
        momentum: float = 0.0,
    ) -> Any:
        """Rounds at random, and without bias, to one of `k` levels above zero or to zero.

        The levels are even, or powers of two if `partition` is "natural". They are relative to
        the largest magnitude, or to the L2 norm if `normalize` is "l2".
        """
        natural = is_second("partition", partition, "linear", "natural")
        l2 = is_second("normalize", normalize, "max", "l2")
        return Codec(Scheme.DITHERING, error_feedback, momentum, k, seed, natural=natural, l2=l2)
