"""BytePS's distribution strategy."""

from byteps_like.tensorflow.distribute.mirrored_strategy import (
    MirroredStrategy,
    within_rank as within_rank,
)

__all__ = ["MirroredStrategy"]
