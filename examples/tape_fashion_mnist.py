"""Trains on Fashion-MNIST with a custom loop and a distributed gradient tape.

bpslaunch -np 2 python examples/tape_fashion_mnist.py [--data FOLDER]
"""

import argparse
import gzip
import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

import byteps_like.tensorflow as bps

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")  # the package dataset-fashion-mnist
GLOBAL_BATCH = 256

Split = tuple[NDArray[np.uint8], NDArray[np.uint8]]


def read_idx(folder: Path, name: str) -> NDArray[np.uint8]:
    """Reads one of the data set's files, compressed or not."""
    path = next((path for path in (folder / f"{name}.gz", folder / name) if path.is_file()), None)
    if path is None:
        sys.exit(f"{folder} has neither {name}.gz nor {name}; see --data")
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
        return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(tuple(shape))
    except (EOFError, IndexError, OSError, ValueError) as error:
        sys.exit(f"{path} is damaged or no IDX file ({error}); download it again")


def load(folder: Path | None) -> list[Split]:
    if folder is None and not DEBIAN_FOLDER.is_dir():
        return list(keras.datasets.fashion_mnist.load_data())
    folder = folder or DEBIAN_FOLDER
    return [
        (
            read_idx(folder, f"{part}-images-idx3-ubyte"),
            read_idx(folder, f"{part}-labels-idx1-ubyte"),
        )
        for part in ("train", "t10k")
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, help="the four IDX files (default: Debian's, or Keras's download)"
    )
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()

    (x_train, y_train), (x_test, y_test) = load(options.data)
    bps.init()
    keras.utils.set_random_seed(bps.rank())
    steps_per_epoch = len(x_train) // GLOBAL_BATCH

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
    rate = keras.optimizers.schedules.CosineDecay(3e-3, options.epochs * steps_per_epoch)
    optimizer = keras.optimizers.Adam(rate)
    loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    bps.broadcast_variables(model.weights, root_rank=0)

    def step(images: Any, labels: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = loss_of(labels, model(images, training=True))
        gradients = bps.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
        optimizer.apply(gradients, model.trainable_variables)
        return loss

    traced_step = tf.function(step)
    for epoch in range(options.epochs):
        # All ranks shuffle alike, and each takes its part of every batch.
        order = np.random.default_rng(epoch).permutation(len(x_train))
        batches = order[: steps_per_epoch * GLOBAL_BATCH].reshape(-1, GLOBAL_BATCH)
        own_batches = batches[:, bps.rank() :: bps.size()]
        losses = [traced_step(x_train[batch], y_train[batch]) for batch in own_batches]
        loss = bps.push_pull(tf.reduce_mean(losses))
        if bps.rank() == 0:
            print(f"epoch {epoch + 1}: loss {loss:.4f}")

    if bps.rank() == 0:
        accuracy = np.mean(np.argmax(model(x_test), axis=1) == y_test)
        print(f"test accuracy {accuracy:.2%}")


if __name__ == "__main__":
    main()
