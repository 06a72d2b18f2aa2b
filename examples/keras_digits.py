"""Trains a small Keras network on scikit-learn's digits, each worker on its own shard.

bpslaunch -np 2 --servers 2 python examples/keras_digits.py
"""

import hashlib
import sys

import keras
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import byteps_like
import byteps_like.keras as bps

GLOBAL_BATCH = 64
EPOCHS = 20
TARGET_ACCURACY = 0.97


def main() -> int:
    bps.init()
    rank, size = bps.rank(), bps.size()
    keras.utils.set_random_seed(rank)  # the ranks start apart, and the broadcast unites them

    images, labels = load_digits(return_X_y=True)
    images = (images / 16).reshape(-1, 8, 8, 1).astype("float32")
    x_train, x_test, y_train, y_test = train_test_split(
        images, labels, test_size=0.2, stratify=labels, random_state=0
    )

    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            keras.layers.Conv2D(32, 3, padding="same", activation="relu"),
            keras.layers.Conv2D(32, 3, activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Flatten(),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(64, activation="relu"),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    rate = keras.optimizers.schedules.CosineDecay(1e-2, EPOCHS * len(x_train) // GLOBAL_BATCH)
    model.compile(
        optimizer=bps.DistributedOptimizer(keras.optimizers.Adam(rate)),
        loss="sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    model.fit(
        bps.shard_data((x_train, y_train), batch_size=max(1, GLOBAL_BATCH // size)),
        epochs=EPOCHS,
        callbacks=[
            bps.callbacks.BroadcastGlobalVariablesCallback(root_rank=0),
            bps.callbacks.MetricAverageCallback(exact=True),
        ],
        verbose=1 if rank == 0 else 0,
    )

    _, accuracy = bps.evaluate(model, bps.shard_data((x_test, y_test)))
    digest = hashlib.sha256(b"".join(weight.tobytes() for weight in model.get_weights()))
    print(f"held-out accuracy {accuracy:.2%}, SHA-256 of the weights {digest.hexdigest()[:16]}")
    digests = byteps_like.allgather(np.frombuffer(digest.digest(), np.uint8)[np.newaxis])
    identical = bool((digests == digests[0]).all())
    if rank == 0:
        print(f"the weights of all {size} workers are {'identical' if identical else 'DIFFERENT'}")
    return 0 if identical and accuracy >= TARGET_ACCURACY else 1


if __name__ == "__main__":
    sys.exit(main())
