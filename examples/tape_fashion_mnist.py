"""Trains on Fashion-MNIST with a custom loop and a distributed gradient tape.

bpslaunch -np 2 python examples/tape_fashion_mnist.py [--data FOLDER]
"""

import argparse
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from fashion_mnist_data import load

import byteps_like.tensorflow as bps

GLOBAL_BATCH = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, help="the four IDX files (default: Debian's, or a download)"
    )
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()

    train, (x_test, y_test) = load(options.data)
    bps.init()
    keras.utils.set_random_seed(bps.rank())
    batches = bps.shard_data(train, batch_size=GLOBAL_BATCH // bps.size())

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
    rate = keras.optimizers.schedules.CosineDecay(3e-3, options.epochs * len(batches))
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
        losses = [traced_step(images, labels) for images, labels in batches]
        loss = bps.push_pull(tf.reduce_mean(losses))
        if bps.rank() == 0:
            print(f"epoch {epoch + 1}: loss {loss:.4f}")

    if bps.rank() == 0:
        accuracy = np.mean(np.argmax(model(x_test), axis=1) == y_test)
        print(f"test accuracy {accuracy:.2%}")


if __name__ == "__main__":
    main()
