"""Trains on Fashion-MNIST while workers come and go. Kill any of them, and watch.

bpslaunch -np 3 --min-np 1 python examples/elastic_fashion_mnist.py
"""

import argparse
from pathlib import Path
from typing import Any

import keras
from fashion_mnist_data import load

import byteps_like.keras as bps

BATCH = 128  # of each worker

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, help="a folder with the four IDX files")
parser.add_argument("--epochs", type=int, default=10)
options = parser.parse_args()

# All that is slow comes before init(), which is when the others begin to wait for a newcomer.
train_set, test_set = load(options.data)
model = keras.Sequential(
    [
        keras.Input((28, 28), dtype="uint8"),
        keras.layers.Rescaling(1 / 255),
        keras.layers.Flatten(),
        keras.layers.Dense(256, activation="relu"),
        keras.layers.Dense(128, activation="relu"),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
bps.init()
optimizer = bps.DistributedOptimizer(keras.optimizers.Adam())
model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
data = bps.shard_data(train_set, batch_size=BATCH)
state = bps.elastic.KerasState(model, epoch=0)


@bps.elastic.run
def train(state: Any) -> float:
    callbacks = [
        # By epoch, since the number of steps depends on the number of workers.
        keras.callbacks.LearningRateScheduler(lambda epoch: 3e-3 * (1 - epoch / options.epochs)),
        bps.callbacks.MetricAverageCallback(exact=True),
        bps.elastic.UpdateEpochStateCallback(state),
        bps.elastic.CommitStateCallback(state, batches_per_commit=20),
    ]
    verbose = 2 if bps.rank() == 0 else 0
    model.fit(
        data, initial_epoch=state.epoch, epochs=options.epochs, callbacks=callbacks, verbose=verbose
    )
    return float(bps.evaluate(model, bps.shard_data(test_set, batch_size=512))[1])


accuracy = train(state)
if bps.rank() == 0:
    print(f"test accuracy {accuracy:.2%}, with {bps.size()} workers at the end")
