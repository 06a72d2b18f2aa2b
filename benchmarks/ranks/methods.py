"""Compression, asynchronous training and model averaging, as a user would run them."""

import hashlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.ranks.exchange import WARM_UP, timed
from benchmarks.ranks.systems import System

BATCH = 64  # of each rank
ADAM_RATE, SGD_RATE, MOMENTUM = 2e-3, 0.1, 0.9
_SENT = Path("/sys/class/net/eth0/statistics/tx_bytes")


def _compressors() -> dict[str, Any]:
    from byteps_like.tensorflow import Compression

    return {
        "none": Compression.none,
        "fp16": Compression.fp16,
        "onebit()": Compression.onebit(),
        "topk(0.01)": Compression.topk(0.01),
        "randomk(0.1)": Compression.randomk(0.1),
        "dithering(7)": Compression.dithering(7),
    }


def time_compression(system: System, length: int, steps: int) -> dict[str, Any]:
    """By compressor: the steps' times, the bytes that this host sent in each, and a checksum."""
    import tensorflow as tf

    import byteps_like.tensorflow as bps

    shared = np.random.default_rng(0).standard_normal(length, np.float32)
    own = tf.constant(shared + np.random.default_rng(1 + system.rank).random(length, np.float32))
    results = {}
    for label, compression in _compressors().items():
        step = tf.function(
            lambda x, c=compression, n=label: bps.push_pull(x, compression=c, name=n)
        )
        for _ in range(WARM_UP):
            timed(system, lambda step=step: step(own))  # type: ignore[misc]
        before = int(_SENT.read_text())
        times, total = [], np.zeros(length, np.float32)
        for _ in range(steps):
            seconds, result = timed(system, lambda step=step: step(own))  # type: ignore[misc]
            times.append(seconds)
            total += result.numpy()
        sent = (int(_SENT.read_text()) - before) / steps
        if np.corrcoef(total[:100_000], shared[:100_000])[0, 1] < 0.2:
            raise SystemExit(f"the results of {label} are unrelated to its inputs")
        results[label] = {
            "times": times,
            "sent": sent,
            "bits": hashlib.sha256(total.data).hexdigest(),
        }
    return results


def count_paced_steps(system: System, pauses: list[float], seconds: float) -> float:
    """This rank's samples a second, when each of its steps also sleeps."""
    import byteps_like as bps
    from byteps_like._core import job as _job

    data = _load()
    _, step = _trainer("none", seed=0, steps=10_000)
    batch = data[0][0][:BATCH], data[0][1][:BATCH]
    step(*batch)
    system.barrier()
    began, steps, goes_on = time.perf_counter(), 0, True
    while goes_on:
        time.sleep(pauses[system.rank])
        step(*batch)
        steps, elapsed = steps + 1, time.perf_counter() - began
        goes_on = elapsed < seconds
        if not _job.is_asynchronous():
            goes_on = bool(bps.push_pull(int(goes_on), op=bps.Min))
    return steps * BATCH / elapsed


def train_each(
    system: System, methods: list[str], seeds: list[int], epochs: int, looks: int
) -> dict[str, list[list[list[float]]]]:
    """By method and seed: rank 0's test accuracy and the time so far, `looks` times an epoch."""
    data = _load()
    return {
        method: [_train(system, data, method, seed, epochs, looks) for seed in seeds]
        for method in methods
    }


def _load() -> Any:
    from examples.fashion_mnist_data import load

    return load(None)


def _train(
    system: System, data: Any, method: str, seed: int, epochs: int, looks: int
) -> list[list[float]]:
    import byteps_like.tensorflow as bps

    (images, labels), (test_images, test_labels) = data
    per_epoch = len(images) // (BATCH * system.size)
    model, step = _trainer(method, seed, epochs * per_epoch)
    shuffler = np.random.default_rng(seed)
    orders = [shuffler.permutation(len(images)) for _ in range(epochs)]
    taken = np.concatenate([order[: per_epoch * system.size * BATCH] for order in orders])
    first, *batches = taken.reshape(-1, system.size, BATCH)[:, system.rank]
    step(images[first], labels[first])  # it traces
    system.barrier()

    # Evaluating would disturb the clock, so that comes afterwards.
    began, snapshots = time.perf_counter(), []
    for stretch in np.array_split(np.array(batches), epochs * looks):
        for batch in stretch:
            step(images[batch], labels[batch])
        snapshots.append((time.perf_counter() - began, model.get_weights()))
    bps.settle_weights(model.weights)
    snapshots[-1] = time.perf_counter() - began, model.get_weights()
    curve = []
    for seconds, weights in snapshots if system.rank == 0 else []:
        model.set_weights(weights)
        curve.append(
            [seconds, 100 * float(np.mean(np.argmax(model(test_images), 1) == test_labels))]
        )
    system.barrier()
    return curve


def _trainer(method: str, seed: int, steps: int) -> tuple[Any, Callable[..., None]]:
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(seed)
    model = keras.Sequential(
        [
            keras.Input((28, 28), dtype="uint8"),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Flatten(),
            keras.layers.Dense(256, activation="relu"),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(10),
        ]
    )
    optimizer = _optimizer(method, steps)
    optimizer.build(model.trainable_variables)
    loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def step(images: Any, labels: Any) -> None:
        with tf.GradientTape() as tape:
            loss = loss_of(labels, model(images, training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    return model, tf.function(step)


def _optimizer(method: str, steps: int) -> Any:
    """Adam, unless the method ends in ", SGD"."""
    import keras

    import byteps_like.tensorflow as bps
    from byteps_like.tensorflow import optimizers

    decay = keras.optimizers.schedules.CosineDecay
    if method.endswith(", SGD"):
        compression = {
            "onebit(), SGD": bps.Compression.onebit(momentum=MOMENTUM),
            "topk(0.01), SGD": bps.Compression.topk(0.01, momentum=MOMENTUM),
        }.get(method)
        sgd = keras.optimizers.SGD(decay(SGD_RATE, steps), 0.0 if compression else MOMENTUM, True)
        return bps.DistributedOptimizer(sgd, compression=compression or bps.Compression.none)

    optimizer = keras.optimizers.Adam(decay(ADAM_RATE, steps))
    outer = keras.optimizers.SGD(0.7, momentum=0.9, nesterov=True)
    wrappers: dict[str, Callable[[], Any]] = {
        "synchronous averaging": lambda: optimizers.SynchronousAveragingOptimizer(optimizer),
        "pair averaging": lambda: optimizers.PairAveragingOptimizer(optimizer),
        "adaptive SGD": lambda: optimizers.AdaptiveSGDOptimizer(optimizer, steps // 2),
        "local SGD": lambda: optimizers.LocalSGDOptimizer(optimizer, 18),
        "DiLoCo": lambda: optimizers.LocalSGDOptimizer(optimizer, 18, outer),
    }
    if method in wrappers:
        return wrappers[method]()
    return bps.DistributedOptimizer(optimizer, compression=_compressors()[method])
