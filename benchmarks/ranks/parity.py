"""Horovod programs whose numbers are compared between Horovod and this project."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.ranks.systems import Horovod

_Numbers = list[Any]


def run_all(system: Horovod) -> dict[str, list[float]]:
    programs = _Programs(system)
    return {
        label: np.concatenate([np.ravel(each) for each in run()]).astype(float).tolist()
        for label, run in programs.all()
    }


class _Programs:
    def __init__(self, system: Horovod) -> None:
        import tensorflow as tf

        self.tf, self.hvd, self.rank = tf, system.hvd, system.rank
        self.hvd_keras = importlib.import_module("horovod.tensorflow.keras")
        random = np.random.default_rng(system.rank)
        self.x, self.y = random.integers(0, 12, (24, 3)), random.random((24, 2), np.float32)

    def all(self) -> Iterator[tuple[str, Callable[[], _Numbers]]]:
        hvd, fit, tape, optimizers = self.hvd, self.fit, self.tape, self.tf.keras.optimizers
        accumulating: dict[str, Any] = {"backward_passes_per_step": 2, "sparse_as_dense": True}
        yield "fit, momentum", lambda: fit(optimizers.SGD(0.1, momentum=0.9))
        yield "fit, Adam", lambda: fit(optimizers.Adam(0.01, epsilon=1e-3), sparse_as_dense=True)
        yield "fit, clipping", lambda: fit(optimizers.SGD(0.1, global_clipnorm=0.1), op=hvd.Sum)
        yield (
            "fit, predivided",
            lambda: fit(optimizers.SGD(0.1), gradient_predivide_factor=4, sparse_as_dense=True),
        )
        yield "fit, accumulating", lambda: fit(optimizers.SGD(0.1), **accumulating)
        yield (
            "fit, accumulating a mean",
            lambda: fit(optimizers.SGD(0.1), average_aggregated_gradients=True, **accumulating),
        )
        yield "fit, SyncBatchNormalization", lambda: fit(optimizers.SGD(0.1), normalises=True)
        # Horovod corrects the momentum only of a legacy optimizer, which Keras 3 lacks. Those
        # two treat the rows that a sparse gradient lacks differently.
        older = optimizers if hasattr(self.tf.keras, "ops") else optimizers.legacy
        yield (
            "fit, warm-up and decay",
            lambda: fit(older.SGD(0.1, momentum=0.9), schedules=True, sparse_as_dense=True),
        )
        yield "tape", tape
        yield "tape, groups", lambda: tape(groups=2, sparse_as_dense=True)
        yield "tape, fp16", lambda: tape(compression=hvd.Compression.fp16)
        yield "tape, Adasum", lambda: tape(op=hvd.Adasum, sparse_as_dense=True)
        yield "tape, local layers", lambda: tape(partial=True)
        yield "v1 optimizer", self.session
        yield "v1 optimizer, accumulating", lambda: self.session(backward_passes_per_step=2)
        yield "collectives and their gradients", self.collectives

    def model(self, normalises: bool = False) -> Any:
        keras = self.tf.keras
        layers = [keras.layers.Embedding(12, 4), keras.layers.Flatten()]
        layers += [keras.layers.Dense(5, "tanh"), keras.layers.Dense(2)]
        if normalises:
            layers.insert(3, self.hvd.SyncBatchNormalization())
        model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
        random = np.random.default_rng(7)
        for weight in model.trainable_weights:
            weight.assign(random.normal(0, 0.5, tuple(weight.shape)).astype(np.float32))
        return model

    def fit(
        self, optimizer: Any, normalises: bool = False, schedules: bool = False, **options: Any
    ) -> _Numbers:
        model, offered = self.model(normalises), self.hvd_keras.callbacks
        model.compile(self.hvd_keras.DistributedOptimizer(optimizer, **options), "mse")
        callbacks = [offered.MetricAverageCallback()]
        if schedules:
            callbacks += [
                offered.LearningRateWarmupCallback(0.1, 2),
                offered.LearningRateScheduleCallback(0.1, 0.5, 2),
            ]
        history = model.fit(self.x, self.y, 6, 4, 0, callbacks, shuffle=False).history
        return [*model.get_weights(), history["loss"], model.optimizer.iterations.numpy()]

    def tape(self, partial: bool = False, **options: Any) -> _Numbers:
        tf, hvd, model = self.tf, self.hvd, self.model()
        optimizer, weights = tf.keras.optimizers.SGD(0.1), model.trainable_weights
        if partial:
            options["local_layers"] = model.layers[2]
        wrap = hvd.PartialDistributedGradientTape if partial else hvd.DistributedGradientTape

        def step() -> None:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(self.x) - self.y) ** 2)
            optimizer.apply_gradients(zip(wrap(tape, **options).gradient(loss, weights), weights))

        # Only one: a difference in the last bit may change how the next gradient rounds to fp16.
        for _ in range(1 if "compression" in options else 3):
            tf.function(step)()
        return list(model.get_weights())

    def session(self, **options: Any) -> _Numbers:
        v1 = self.tf.compat.v1
        with v1.Graph().as_default():
            weight, count = v1.Variable(self.y[:3]), v1.train.get_or_create_global_step()
            loss = v1.reduce_mean((self.x.astype(np.float32) @ weight - self.y) ** 2)
            optimizer = self.hvd.DistributedOptimizer(v1.train.AdamOptimizer(0.01), **options)
            update, hooks = (
                optimizer.minimize(loss, count),
                [self.hvd.BroadcastGlobalVariablesHook(0)],
            )
            with v1.train.MonitoredSession(hooks=hooks) as session:
                for _ in range(6):
                    session.run(update)
                return list(session.run([weight, count]))

    def collectives(self) -> _Numbers:
        tf, hvd, x = self.tf, self.hvd, self.tf.constant(self.y[:8])
        scales = {"prescale_factor": 0.5, "postscale_factor": 3.0}
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            results = [hvd.allreduce(x, op=op, **scales) for op in range(6)]
            results += [hvd.reducescatter(x[:7], op=op, **scales) for op in range(2)]
            results += [hvd.allgather(x[self.rank :]), hvd.broadcast(x, 1), hvd.alltoall(x)]
            losses = [tf.reduce_sum(each**2) * (self.rank + 1) for each in results]
        whole = hvd.allreduce(tf.constant(self.x - 6), **scales)
        return [*results, *(tape.gradient(loss, x) for loss in losses), whole]
