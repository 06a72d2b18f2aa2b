"""One model with a large embedding, as each system's users would train it."""

import functools
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.ranks.systems import System, TorchDistributed
from benchmarks.ranks.tables import BATCH, DIM, FEATURES, RATE, ROWS, batches, fill

HIDDEN, WARM_UP, DENSE_RATE = 64, 5, 0.01

# Takes the steps with those numbers, and gives the last one's loss.
Train = Callable[[range], float]


def time_steps(system: System, model: str, steps: int) -> float:
    """Returns the mean seconds in which every worker takes a step."""
    if isinstance(system, ParameterServers) and not system.is_chief:
        return system.serve()
    train = _MODELS[model](system, batches(max(system.rank, 0), WARM_UP + steps))
    first = train(range(1))
    train(range(1, WARM_UP))
    system.barrier()
    began = time.perf_counter()
    last = train(range(WARM_UP, WARM_UP + steps))
    seconds = (time.perf_counter() - began) / steps
    if not last < first:
        raise SystemExit(f"the loss has gone from {first} to {last}")
    return seconds


def _labels(ids: Any) -> Any:
    return (ids[..., :1] % 2).astype(np.float32)


def _in_turn(step: Callable[[int], Any]) -> Train:
    return lambda numbers: float([step(number) for number in numbers][-1])


def _full_table(system: System) -> Any:
    from byteps_like.tables import Adagrad, Table

    table = Table("items", DIM, Adagrad(RATE, 0.1))
    table.rate = 0
    fill(table, system.rank, system.size, 0, ROWS)
    table.rate = RATE
    return table


def _in_keras(system: System, ids: Any, is_stock: bool) -> Train:
    import keras
    import tensorflow as tf

    import byteps_like.keras as bps

    keras.utils.set_random_seed(0)
    layers = keras.layers
    rows = layers.Embedding(ROWS, DIM) if is_stock else bps.layers.Embedding(_full_table(system))
    top = layers.Flatten(), layers.Dense(HIDDEN, "relu"), layers.Dense(1)
    model = keras.Sequential([keras.Input((FEATURES,), dtype="int64"), rows, *top])
    model.compile(bps.DistributedOptimizer(keras.optimizers.Adagrad(RATE)), "mse")

    # A tuned pipeline may sleep at its end, for as long again as it has run.
    untuned = tf.data.Options()
    untuned.autotune.enabled = False

    def train(numbers: range) -> float:
        own = ids[numbers.start : numbers.stop]
        data = tf.data.Dataset.from_tensor_slices((own, _labels(own))).with_options(untuned)
        return float(model.fit(data, verbose=0, shuffle=False).history["loss"][0])

    return train


def _torch_top() -> Any:
    from torch import nn

    return nn.Sequential(
        nn.Flatten(), nn.Linear(FEATURES * DIM, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1)
    )


def _torch_steps(model: Any, optimizer: Any, inputs: Any, ids: Any) -> Train:
    import torch

    labels = torch.from_numpy(_labels(ids))

    def step(number: int) -> Any:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs[number]), labels[number])
        loss.backward()
        optimizer.step()
        return loss.detach()

    return _in_turn(step)


def _in_torch(system: System, ids: Any) -> Train:
    import torch

    import byteps_like.torch as bps

    model = torch.nn.Sequential(bps.Embedding(_full_table(system)), _torch_top())
    bps.push_tables_with(optimizer := torch.optim.SGD(model.parameters(), DENSE_RATE))
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    return _torch_steps(parallel, optimizer, torch.from_numpy(ids), ids)


def _in_torchrec(system: System, ids: Any) -> Train:
    """Its planner shards the table, and FBGEMM's Adagrad runs within the backward pass."""
    import torch
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward

    class Model(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            table = torchrec.EmbeddingBagConfig(ROWS, DIM, "products", feature_names=names)
            self.rows = torchrec.EmbeddingBagCollection([table], device=torch.device("meta"))
            self.top = _torch_top()

        def forward(self, features: Any) -> Any:
            return self.top(self.rows(features).values())

    names, ones = list(map(str, range(FEATURES))), torch.ones(FEATURES * BATCH, dtype=torch.int32)
    model, adagrad = Model(), {"lr": RATE, "eps": 0.3}  # like an accumulator that begins at 0.1
    _apply_optimizer_in_backward(torch.optim.Adagrad, model.rows.parameters(), adagrad)
    parallel = torchrec.distributed.DistributedModelParallel(model, device=torch.device("cpu"))
    optimizer = torch.optim.SGD(model.top.parameters(), DENSE_RATE)
    jagged = torchrec.KeyedJaggedTensor.from_lengths_sync
    inputs = [jagged(names, torch.from_numpy(each.T.ravel()), ones) for each in ids]
    return _torch_steps(parallel, optimizer, inputs, ids)


class ParameterServers(System):
    """A task of `ParameterServerStrategy`. The chief times, and the others report its result."""

    def __init__(self) -> None:
        os.environ["TF_USE_LEGACY_KERAS"] = "1"  # Keras 3 does not run on this strategy
        import tensorflow as tf

        self.tasks = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        self.size = self.tasks.cluster_spec().num_tasks("worker")
        self.rank = {"chief": -1, "ps": -2}.get(self.tasks.task_type, self.tasks.task_id)
        self.is_chief, self.barrier = self.rank == -1, lambda: None

    def serve(self) -> float:
        import tensorflow as tf

        tasks, result = self.tasks, Path(sys.argv[-1], "-1.json")
        self.server = tf.distribute.Server(tasks.cluster_spec(), tasks.task_type, tasks.task_id)
        while not (result.exists() and result.stat().st_size):
            time.sleep(0.5)
        time.sleep(2)  # the chief ends first
        return float(json.loads(result.read_text()))


def _on_parameter_servers(system: Any, ids: Any) -> Train:
    """Asynchronous, with Keras 2's sparse Adagrad. Each call is a run of steps on one worker."""
    import tensorflow as tf
    import tf_keras as keras

    strategy = tf.distribute.ParameterServerStrategy(system.tasks)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        layers = keras.layers
        top = layers.Flatten(), layers.Dense(HIDDEN, "relu"), layers.Dense(1)
        model = keras.Sequential(
            [keras.Input(FEATURES, dtype="int64"), layers.Embedding(ROWS, DIM), *top]
        )
        optimizer = keras.optimizers.legacy.Adagrad(RATE)
        optimizer._create_all_weights(model.trainable_weights)

    def step(batch: Any, labels: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(batch) - labels))
        optimizer.minimize(loss, model.trainable_weights, tape=tape)
        return loss

    def steps(data: Any, count: Any) -> Any:
        loss = 0.0
        for _ in tf.range(count):
            loss = strategy.run(step, next(data))
        return loss

    pairs = ids, _labels(ids)
    data = iter(
        coordinator.create_per_worker_dataset(
            lambda: tf.data.Dataset.from_tensor_slices(pairs).repeat()
        )
    )
    traced = tf.function(steps)

    def train(numbers: range) -> float:
        count = tf.constant(len(numbers))
        losses = [coordinator.schedule(traced, (data, count)) for _ in range(system.size)]
        coordinator.join()
        return float(losses[-1].fetch())

    return train


_MODELS: dict[str, Callable[[Any, Any], Train]] = {
    "keras table": functools.partial(_in_keras, is_stock=False),
    "keras stock": functools.partial(_in_keras, is_stock=True),
    "torch table": _in_torch,
    "torchrec": _in_torchrec,
    "strategy": _on_parameter_servers,
}
SYSTEMS: dict[str, Callable[[], System]] = {
    "TorchRec": functools.partial(TorchDistributed, "gloo"),
    "ParameterServerStrategy": ParameterServers,
}
