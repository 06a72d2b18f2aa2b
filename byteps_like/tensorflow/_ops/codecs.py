"""The compressors that the engine runs; csrc/wire/codec.h is their other half."""

import dataclasses
import enum
import math
import numbers
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from byteps_like.errors import UsageError


class Scheme(enum.IntEnum):
    ONEBIT = 2
    TOPK = 3
    RANDOMK = 4
    DITHERING = 5


@dataclass(frozen=True)
class Codec:
    """It holds no state, so a new one for each step is as good as the same one."""

    scheme: Scheme
    error_feedback: bool
    momentum: float
    k: float = 0
    seed: int = 0
    scaling: bool = False
    natural: bool = False
    l2: bool = False

    def __post_init__(self) -> None:
        if not (_is_number(self.momentum) and 0 <= self.momentum <= 1 - 2**-24):
            raise UsageError(
                f"momentum must be a number from 0 to below 1, not {self.momentum!r}; move the "
                "optimizer's here, and give the optimizer none"
            )
        if not (_is_whole(self.seed) and 0 <= self.seed < 2**64):
            raise UsageError(f"seed must be a whole number from 0 to 2**64 - 1, not {self.seed!r}")
        if self.scheme is Scheme.DITHERING:
            most = 126 if self.natural else 32767
            if not (_is_whole(self.k) and 1 <= self.k <= most):
                raise UsageError(f"k must be a number of levels from 1 to {most}, not {self.k!r}")
        elif self.scheme is not Scheme.ONEBIT and not _is_share_or_count(self.k):
            raise UsageError(
                f"k must be a share of the values, between 0 and 1, or a whole number of them, not "
                f"{self.k!r}"
            )

    def compress(self, tensor: Any) -> tuple[Any, Any]:
        """The engine takes float32."""
        return (tf.cast(tensor, tf.float32) if tensor.dtype.is_floating else tensor), tensor.dtype

    def decompress(self, tensor: Any, ctx: Any) -> Any:
        return tf.cast(tensor, ctx) if ctx.is_floating else tensor

    def without_feedback(self) -> "Codec":
        return dataclasses.replace(self, error_feedback=False)

    def fields(self) -> list[object]:
        flags = self.error_feedback, self.scaling, self.natural, self.l2
        options = sum(bool(flag) << bit for bit, flag in enumerate(flags))
        return [int(self.scheme), options, float(self.momentum), float(self.k), int(self.seed)]


def is_second(argument: str, value: object, first: str, second: str) -> bool:
    if value not in (first, second):
        raise UsageError(f"{argument} must be {first!r} or {second!r}, not {value!r}")
    return value == second


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def _is_whole(value: Any) -> bool:
    return _is_number(value) and value == int(value)


def _is_share_or_count(k: Any) -> bool:
    return _is_number(k) and k > 0 and (k < 1 or _is_whole(k))
