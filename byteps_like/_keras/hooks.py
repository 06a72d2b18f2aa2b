"""Changes Keras's classes, so that a script needs no more than the wrapper and the callbacks."""

from typing import Any

from byteps_like._core import job as _job
from byteps_like._keras import (
    feed_internals,
    internals,
    keras3,
    model_internals,
    optimizer_internals,
)
from byteps_like._keras.backend import backend
from byteps_like._keras.data.plain_datasets import PlainDataset
from byteps_like._keras.fit import running
from byteps_like._keras.train import own_divisors, plain_optimizers, weight_check
from byteps_like._keras.train.batch_norm import Moments
from byteps_like._keras.train.subclassing import updates_of
from byteps_like._keras.versions import with_each_keras, with_keras_3


def install(moments: Moments | None = None) -> None:
    moments = moments or Moments()
    with_keras_3(moments.take_over_stock_layers)
    with_each_keras(running.follow_fits)
    feed_internals.warn_only_of_missing_steps()
    plain_optimizers.follow_updates()
    own_divisors.follow_losses()
    if backend.name != "tensorflow":
        with_keras_3(moments.allow_synchronized)
        optimizer_internals.keep_wrappers_state_out_of_files()
        feed_internals.accept_as_data(PlainDataset)
    if backend.name == "jax":
        internals.replaces(keras3.Model, "train_on_batch")(_train_on_batch)
    if backend.name == "torch":
        model_internals.skip_ddp_if(_has_wrapped_optimizer)


def _train_on_batch(stock: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Does for one step what `fit` does, since no Python runs with JAX's compiled step."""
    if _job.has_peers() and (updates := updates_of(getattr(model, "optimizer", None))) is not None:
        updates.before_stateless_steps()
        weight_check.step_counter(model.trainable_weights, lambda: None)()
    return stock(model, *args, **kwargs)


def _has_wrapped_optimizer(model: Any) -> bool:
    """It runs in every step, so it is kept simple enough for Dynamo to compile."""
    optimizer = getattr(model, "optimizer", None)
    return hasattr(getattr(optimizer, "inner_optimizer", optimizer), "register_local_var")
