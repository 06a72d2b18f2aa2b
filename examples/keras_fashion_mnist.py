"""A whole training day: shard, validate, log, resume after any stop, and export.

bpslaunch -np 2 python examples/keras_fashion_mnist.py --output runs/first
"""

import argparse
from pathlib import Path

import keras
from fashion_mnist_data import load

import byteps_like.keras as bps

GLOBAL_BATCH = 256

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", type=Path, default=Path("runs/fashion-mnist"))
parser.add_argument("--data", type=Path, help="a folder with the four IDX files")
parser.add_argument("--epochs", type=int, default=10)
options = parser.parse_args()

bps.init()
keras.utils.set_random_seed(bps.rank())  # for each rank's own dropout
(images, labels), test = load(options.data)
batch_size = GLOBAL_BATCH // bps.size()
train = bps.shard_data((images[5000:], labels[5000:]), seed=1, batch_size=batch_size)
validation = bps.shard_data((images[:5000], labels[:5000]), batch_size=512)

model = keras.Sequential(
    [
        keras.Input((28, 28), dtype="uint8"),
        keras.layers.Rescaling(1 / 255),
        keras.layers.Flatten(),
        keras.layers.Dense(256, activation="relu"),
        keras.layers.Dropout(0.1),
        keras.layers.Dense(128, activation="relu"),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
rate = keras.optimizers.schedules.CosineDecay(3e-3, options.epochs * len(train))
optimizer = bps.DistributedOptimizer(keras.optimizers.Adam(rate))
model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])

callbacks = [
    bps.callbacks.BroadcastGlobalVariablesCallback(0),
    bps.callbacks.MetricAverageCallback(exact=True),
    bps.callbacks.BackupAndRestore(options.output / "backup"),
]
if bps.rank() == 0:
    callbacks.append(keras.callbacks.TensorBoard(options.output / "logs"))
model.fit(
    train,
    validation_data=validation,
    epochs=options.epochs,
    callbacks=callbacks,
    verbose=2 if bps.rank() == 0 else 0,
)

loss, accuracy = bps.evaluate(model, bps.shard_data(test, batch_size=512))
if bps.rank() == 0:
    print(f"test loss {loss:.6f}, accuracy {accuracy:.2%}")
    model.save(options.output / "model.keras")
    model.export(options.output / "exported", verbose=False)
