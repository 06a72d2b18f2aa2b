"""A gradient tape whose gradients are reduced over the ranks."""

import functools
from typing import Any

import tensorflow as tf

from byteps_like._collectives import Average
from byteps_like.tensorflow._graphs import plain_python
from byteps_like.tensorflow._reduction import Reduction, note_reduced
from byteps_like.tensorflow.compression import Compression


@plain_python
def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: str = Average,
) -> Any:
    """Wraps a tape, before or after it records, so that `gradient` returns the ranks' average.

    `None` stays in its place, sparse gradients come back dense, and Jacobians stay local.
    """
    if not isinstance(gradtape, tf.GradientTape):
        raise TypeError(f"gradtape must be a tf.GradientTape, not {type(gradtape).__name__}")
    local = getattr(gradtape, "_local_tape", gradtape)
    tape: Any = object.__new__(_distributed_class(local.__class__))
    tape.__dict__ = local.__dict__  # one recording, two views of it
    tape._local_tape = local
    tape._reduction = Reduction(op, compression, device_dense)
    return tape


@functools.cache
def _distributed_class(base: type) -> type:
    class DistributedTape(base):
        __slots__ = ("_local_tape", "_reduction")

        @plain_python
        def gradient(self, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
            flat_sources = tf.nest.flatten(sources)
            local = self._local_tape.gradient(target, flat_sources, *args, **kwargs)
            reduced = self._reduction.of_gradients(local, flat_sources)
            note_reduced(
                [each for each, g in zip(flat_sources, local, strict=True) if g is not None]
            )
            return tf.nest.pack_sequence_as(sources, reduced)

        # These two call gradient() for each row.
        def jacobian(self, *args: Any, **kwargs: Any) -> Any:
            return self._local_tape.jacobian(*args, **kwargs)

        def batch_jacobian(self, *args: Any, **kwargs: Any) -> Any:
            return self._local_tape.batch_jacobian(*args, **kwargs)

    return DistributedTape
