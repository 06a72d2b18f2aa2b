"""Wrote the files beside it, with commit d39e386: `bpslaunch -np 2 python write.py FOLDER`.

Later versions must load those very files, so do not write them again.
"""

import json
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import byteps_like.keras as bpk
import byteps_like.tensorflow as bps


class Exchanges(tf.Module):
    def __init__(self):
        self.kernel, self.bias = tf.Variable([1.0, 2.0]), tf.Variable(3.0)

    @tf.function(input_signature=[tf.TensorSpec([2])])
    def named(self, x):
        return bps.push_pull(x, name="total", op=bps.Sum), bps.broadcast(x, 1, name="of rank 1")

    @tf.function(input_signature=[tf.TensorSpec([2])])
    def unnamed(self, x):
        return bps.push_pull(x), bps.push_pull(10 * x, op=bps.Max)

    @tf.function(input_signature=[tf.TensorSpec([2])])
    def gradients(self, x):
        with tf.GradientTape() as tape:
            loss = tf.square(tf.reduce_sum(self.kernel * x) + self.bias)
        return bps.DistributedGradientTape(tape).gradient(loss, [self.kernel, self.bias])

    @tf.function(input_signature=[tf.TensorSpec([2])])
    def nested(self, x):
        return bps.push_pull(100 * x), self.unnamed(x), self.unnamed(-x)


def write_model(folder):
    """With what it predicts, and with its weights after one more epoch."""
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(3, use_bias=False), bps.SyncBatchNormalization(momentum=0.5)]
    model = keras.Sequential([keras.Input((2,)), *layers, keras.layers.Dense(1)])
    model.compile(bpk.DistributedOptimizer(keras.optimizers.Adam(0.05)), "mse")
    x = np.random.default_rng(0).normal(size=(2, 8, 2)).round(2) + np.array([[[0]], [[1]]])
    y = x.prod(axis=2, keepdims=True)
    own = x[bps.rank()], y[bps.rank()]
    model.fit(*own, 4, 2, 0, [bpk.callbacks.BroadcastGlobalVariablesCallback(0)], shuffle=False)
    if bps.rank() == 0:
        model.save(folder / "model.keras")
    numbers = {"x": x.tolist(), "y": y.tolist(), "predictions": model(x[0]).numpy().tolist()}
    model.fit(*own, 4, 1, 0, shuffle=False)
    numbers["later_weights"] = [each.tolist() for each in model.get_weights()]
    if bps.rank() == 0:
        (folder / "model.json").write_text(json.dumps(numbers) + "\n")


if __name__ == "__main__":
    bps.init()
    write_model(Path(sys.argv[1]))
    if bps.rank() == 0:
        tf.saved_model.save(Exchanges(), str(Path(sys.argv[1], "exchanges")))
    bps.barrier()
