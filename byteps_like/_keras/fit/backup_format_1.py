"""Resumes from a copy in format 1: Keras's file of rank 0's weights, and what each rank adds."""

import io
import json
import math
import warnings
from typing import Any

import numpy as np

from byteps_like._core import job as _job
from byteps_like._core.arrays import numpy_dtype
from byteps_like._keras import optimizer_state
from byteps_like._keras.backend import backend
from byteps_like._keras.callback_state import title_of
from byteps_like._keras.dialect import Dialect
from byteps_like._keras.fit.rank_state import check_shape, warn_of_new_ranks, wrappers_in
from byteps_like._keras.train.model_state import ModelState
from byteps_like._keras.variables import assign, identity_of
from byteps_like._keras.versions import tensorflow
from byteps_like._training.backups.copies import BUILDS, PROGRESS, WEIGHTS, Copy
from byteps_like._training.backups.store import Store
from byteps_like._training.backups.transfer import is_root


def restore(store: Store, copy: Copy, model: Any, callbacks: list[Any], dialect: Dialect) -> None:
    progress, state = copy.progress, ModelState(model)
    figures = json.loads(store.share(copy, PROGRESS).getvalue())["callbacks"]
    own = store.scatter(copy)
    remedy = "resume with the model that wrote it"
    if progress.size != _job.size() and state.local():
        remedy += f", and for its local variables with {progress.size} workers"
    failure = store.failure("load", remedy)
    with failure.together():
        if is_root():
            _load_weights(state, copy)
            _unpack(state, own, progress.size, ("held",))
    # Keras's file has the accumulators too, and a rank's archive only those that differ.
    state.broadcast(0, dialect, kept=ModelState.local)
    with failure.together():
        kinds = ("saved", "seed", "held", "metric") if progress.step else ("saved", "seed", "held")
        _unpack(state, own, progress.size, kinds)
        state.derive_constants()
    for callback in callbacks:
        vars(callback).update(figures.get(title_of(callback), {}))
    if state.local():
        warn_of_new_ranks(progress.size)
    if is_root() and any(each.has_memory for each in wrappers_in(state).values()):
        warnings.warn(
            "This backup has format 1, which holds neither a compressor's feedback, nor an outer "
            "optimizer, nor an unfinished accumulation. Those begin afresh.",
            stacklevel=1,
        )


def _load_weights(state: ModelState, copy: Copy) -> None:
    """Builds the optimizers, as Keras loads only built ones, and loads Keras's file."""
    model = state.model
    if (copy.path / BUILDS).exists():
        state.build_like(copy.progress.optimizers)
    else:
        optimizer_state.build(model.optimizer, model.trainable_variables)
    try:
        model.load_weights(copy.path / WEIGHTS)
    except Exception as error:
        raise ValueError(f"{copy.path / WEIGHTS} does not fit the model: {error}") from error


def _unpack(
    state: ModelState, own: io.BytesIO | None, saved_size: int, kinds: tuple[str, ...]
) -> None:
    """Assigns the variables of these kinds. A job of another size keeps only local variables."""
    if own is None:
        return
    local = state.local()
    with np.load(io.BytesIO(own.getvalue())) as archive:
        for key, variable in _variables_of(state).items():
            # Keras's file may lack what it does not list, so at any size rank 0 has that here.
            is_for_all = key.startswith("held") and is_root()
            is_local = identity_of(variable) in local
            fits = saved_size == _job.size() or is_for_all or is_local
            if not (fits and key.startswith(kinds) and key in archive):
                continue
            shape = tuple(archive[f"{key}-shape"].tolist())
            check_shape(variable, shape, saved_size, is_local)
            assign(variable, _decoded(archive[key], shape, backend.dtype_of(variable)))


def _decoded(data: Any, shape: tuple[int, ...], dtype: str) -> Any:
    """The format has only the bytes. TensorFlow wrote them, whose integers may be wider."""
    if dtype == "string":
        return tensorflow().io.parse_tensor(data.tobytes(), dtype)
    is_wider = dtype in ("int32", "uint32") and data.nbytes == 8 * math.prod(shape)
    return data.view(numpy_dtype("int64" if is_wider else dtype)).reshape(shape)


def _variables_of(state: ModelState) -> dict[str, Any]:
    model, saved = state.model, state.listed()
    in_file = set(map(identity_of, saved))
    groups = {
        "saved": saved,
        "seed": [each for each in model.variables if identity_of(each) not in in_file],
        "metric": model.metrics_variables,
        **{f"held {path}": variables for path, variables in state.unlisted().items()},
    }
    return {f"{name}-{n}": each for name, group in groups.items() for n, each in enumerate(group)}
