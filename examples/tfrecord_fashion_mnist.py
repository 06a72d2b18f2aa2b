"""Trains from TFRecord files of uneven size, resumes after a kill, and predicts in order.

bpslaunch -np 2 python examples/tfrecord_fashion_mnist.py --output runs/records
"""

import argparse
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from fashion_mnist_data import Split, load

import byteps_like.keras as bps
from byteps_like import barrier

GLOBAL_BATCH = 256
TRAIN_FILES = (
    14000,
    11000,
    9000,
    8000,
    6500,
    5000,
    3000,
    2000,
    1000,
    480,
    20,
    0,
)  # records in each
TEST_FILES = (4200, 700, 5100)


def write_records(folder: Path, name: str, split: Split, counts: tuple[int, ...]) -> None:
    """A record is a label's byte and then the image's. Each rank writes some of the files."""
    images, labels = split
    rows = np.concatenate([labels[:, None], images.reshape(len(images), -1)], axis=1)
    for number, part in enumerate(np.split(rows, np.cumsum(counts)[:-1])):
        if number % bps.size() == bps.rank():
            with tf.io.TFRecordWriter(str(folder / f"{name}-{number:02}.tfrecord")) as writer:
                for row in part:
                    writer.write(row.tobytes())


def parse(records: Any) -> tuple[Any, Any]:
    rows = tf.io.decode_raw(records, tf.uint8)
    return tf.reshape(rows[:, 1:], [-1, 28, 28]), rows[:, 0]


def dataset(name: str, batch_size: int) -> Any:
    pattern = options.output / f"{name}-*.tfrecord"
    records = bps.shard_data(pattern, read=tf.data.TFRecordDataset, batch_size=batch_size)
    return records.map(parse).prefetch(2)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", type=Path, default=Path("runs/records"), help="a shared folder")
parser.add_argument("--data", type=Path, help="a folder with the four IDX files")
parser.add_argument("--epochs", type=int, default=5)
options = parser.parse_args()

bps.init()
keras.utils.set_random_seed(bps.rank())
train_set, test_set = load(options.data)
options.output.mkdir(parents=True, exist_ok=True)
write_records(options.output, "train", train_set, TRAIN_FILES)
write_records(options.output, "test", test_set, TEST_FILES)
barrier()

model = keras.Sequential(
    [
        keras.Input((28, 28), dtype="uint8"),
        keras.layers.Rescaling(1 / 255),
        keras.layers.Flatten(),
        keras.layers.Dense(128, activation="relu"),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
optimizer = bps.DistributedOptimizer(keras.optimizers.Adam(2e-3))
model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
callbacks = [
    bps.callbacks.BroadcastGlobalVariablesCallback(0),
    bps.callbacks.MetricAverageCallback(exact=True),
    bps.callbacks.BackupAndRestore(options.output / "backup", save_freq=100),
]
model.fit(
    dataset("train", GLOBAL_BATCH // bps.size()),
    epochs=options.epochs,
    callbacks=callbacks,
    verbose=2 if bps.rank() == 0 else 0,
)

probabilities = bps.predict(model, dataset("test", 512))
if bps.rank() == 0:
    np.save(options.output / "predictions.npy", probabilities)
    accuracy = np.mean(probabilities.argmax(axis=1) == test_set[1])
    print(f"{len(probabilities)} predictions in the test set's order, accuracy {accuracy:.2%}")
