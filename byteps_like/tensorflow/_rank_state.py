"""The part of a model's state that is not the same on every rank."""

import hashlib
import io
import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from byteps_like import _collectives, _job
from byteps_like.errors import UsageError
from byteps_like.tensorflow._model_state import ModelState
from byteps_like.tensorflow._variables import (
    assign,
    backing,
    identity_of,
    is_variable,
    label_of,
    value_of,
)


class RankState:
    """Local variables; but also batch statistics, seeds, metrics and averaged replicas."""

    def __init__(self, state: ModelState) -> None:
        model, saved = state.model, state.listed()
        in_file = set(map(identity_of, saved))
        self.local = state.local()
        self._shared = [v for v in saved if is_variable(v) and identity_of(v) not in self.local]
        groups = {
            "saved": saved,  # Keras's file has rank 0's
            "seed": [each for each in model.variables if identity_of(each) not in in_file],
            "metric": model.metrics_variables,
            **{f"held {path}": variables for path, variables in state.unlisted().items()},
        }
        self._variables = {
            f"{group}-{place}": variable
            for group, variables in groups.items()
            for place, variable in enumerate(variables)
        }

    def pack(self) -> bytes:
        """What Keras's file lacks of this rank, as a NumPy archive. Every rank calls this."""
        digests = b"".join(
            hashlib.sha1(_bytes_of(each), usedforsecurity=False).digest() for each in self._shared
        )
        own = np.frombuffer(digests, np.uint8).reshape(-1, 20)
        same = (own == _collectives.broadcast(own, 0, "backup")).all(axis=1)
        in_file = {identity_of(v) for v, is_same in zip(self._shared, same, strict=True) if is_same}
        arrays: dict[str, Any] = {}
        for key, variable in self._variables.items():
            if identity_of(variable) not in in_file:  # as bytes, since NumPy has no bfloat16
                arrays[key], arrays[f"{key}-shape"] = _bytes_of(variable), value_of(variable).shape
        archive = io.BytesIO()
        np.savez(archive, **arrays)
        return archive.getvalue()

    def unpack(self, data: bytes, saved_size: int, kind: tuple[str, ...]) -> None:
        """Assigns those of these kinds. In a job of another size only local variables are kept."""
        if not data:
            if self.local and "saved" in kind:
                warnings.warn(
                    f"the backup is of {saved_size} ranks, so the local variables of rank "
                    f"{_job.rank()} begin afresh",
                    stacklevel=1,
                )
            return
        with np.load(io.BytesIO(data)) as archive:
            for key, variable in self._variables.items():
                # Keras's file may lack what it does not list, so at any size rank 0 has that here.
                is_for_all = key.startswith("held") and _job.rank() == 0
                fits = (
                    saved_size == _job.size() or is_for_all or identity_of(variable) in self.local
                )
                if not (fits and key.startswith(kind) and key in archive):
                    continue
                shape = tuple(archive[f"{key}-shape"].tolist())
                if not backing(variable).shape.is_compatible_with(shape):
                    raise UsageError(
                        f"{label_of(variable)} has the shape {tuple(variable.shape)} on rank "
                        f"{_job.rank()}, but {shape} in the backup; resume with {saved_size} ranks "
                        "and the same model"
                    )
                assign(variable, _from_bytes(archive[key], value_of(variable).dtype, shape))


def _bytes_of(variable: Any) -> Any:
    value = value_of(variable)
    if value.dtype == tf.string:
        return np.frombuffer(tf.io.serialize_tensor(value).numpy(), np.uint8)
    return np.ascontiguousarray(value).reshape(-1).view(np.uint8)


def _from_bytes(data: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    if dtype == tf.string:
        return tf.io.parse_tensor(data.tobytes(), dtype)
    return data.view(dtype.as_numpy_dtype).reshape(shape)
