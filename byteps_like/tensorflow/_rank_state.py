"""The part of a model's state that is not the same on every rank."""

import hashlib
import io
import warnings
from typing import Any

import numpy as np

from byteps_like import _collectives, _job
from byteps_like.errors import UsageError
from byteps_like.tensorflow import _optimizer_state
from byteps_like.tensorflow._notes import known_local
from byteps_like.tensorflow._variables import assign, identity_of, label_of, value_of


class RankState:
    """Local variables; but also batch statistics, seeds, metrics and averaged replicas."""

    def __init__(self, model: Any) -> None:
        optimizer = model.optimizer
        saved = [*model.weights, *_optimizer_state.variables_of(optimizer)]
        in_file = set(map(identity_of, saved))
        local = [each for each in model.weights if identity_of(each) in known_local]
        local += _optimizer_state.slots_of(optimizer, local)
        self._local = set(map(identity_of, local))
        self.shared = [each for each in saved if identity_of(each) not in self._local]
        groups = {
            "saved": saved,  # Keras's file has rank 0's
            "seed": [each for each in model.variables if identity_of(each) not in in_file],
            "metric": model.metrics_variables,
        }
        self._variables = {
            f"{group}-{place}": variable
            for group, variables in groups.items()
            for place, variable in enumerate(variables)
        }

    def pack(self) -> bytes:
        """What Keras's file lacks of this rank, as a NumPy archive. Every rank calls this."""
        digests = b"".join(
            hashlib.sha1(_bytes_of(each), usedforsecurity=False).digest() for each in self.shared
        )
        own = np.frombuffer(digests, np.uint8).reshape(-1, 20)
        same = (own == _collectives.broadcast(own, 0, "backup")).all(axis=1)
        in_file = {identity_of(v) for v, is_same in zip(self.shared, same, strict=True) if is_same}
        arrays: dict[str, Any] = {}
        for key, variable in self._variables.items():
            if identity_of(variable) not in in_file:  # as bytes, since NumPy has no bfloat16
                arrays[key], arrays[f"{key}-shape"] = _bytes_of(variable), variable.shape
        archive = io.BytesIO()
        np.savez(archive, **arrays)
        return archive.getvalue()

    def unpack(self, data: bytes, saved_size: int, kind: tuple[str, ...]) -> None:
        """Assigns those of these kinds. In a job of another size only local variables are kept."""
        if not data:
            if self._local and "saved" in kind:
                warnings.warn(
                    f"the backup is of {saved_size} ranks, so the local variables of rank "
                    f"{_job.rank()} begin afresh",
                    stacklevel=1,
                )
            return
        with np.load(io.BytesIO(data)) as archive:
            for key, variable in self._variables.items():
                fits = saved_size == _job.size() or identity_of(variable) in self._local
                if not (fits and key.startswith(kind) and key in archive):
                    continue
                shape = tuple(archive[f"{key}-shape"].tolist())
                if shape != tuple(variable.shape):
                    raise UsageError(
                        f"{label_of(variable)} has the shape {tuple(variable.shape)} on rank "
                        f"{_job.rank()}, but {shape} in the backup; resume with {saved_size} ranks "
                        "and the same model"
                    )
                dtype = value_of(variable).dtype.as_numpy_dtype
                assign(variable, archive[key].view(dtype).reshape(shape))


def _bytes_of(variable: Any) -> Any:
    return np.ascontiguousarray(value_of(variable)).reshape(-1).view(np.uint8)
