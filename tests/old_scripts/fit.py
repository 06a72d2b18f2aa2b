"""`fit` with the callbacks; then rank 0 alone loads a checkpoint, in each format, to go on."""

import numpy as np
import tensorflow as tf
from library import dist, dist_keras, report

dist_keras.init()
x, y = np.random.rand(32, 4), np.random.randint(0, 3, 32)
offered = dist_keras.callbacks


def build(optimizer):
    layers = [tf.keras.layers.Dense(5, input_shape=(4,)), dist.SyncBatchNormalization()]
    model = tf.keras.Sequential([*layers, tf.keras.layers.Dense(3, "softmax")])
    model.compile(
        loss="sparse_categorical_crossentropy",
        optimizer=dist_keras.DistributedOptimizer(optimizer),
        metrics=["accuracy"],
        experimental_run_tf_function=False,
    )
    return model


def train(model, **options):
    callbacks = [
        offered.BroadcastGlobalVariablesCallback(0, device="GPU:0"),
        offered.MetricAverageCallback(),
        offered.LearningRateWarmupCallback(initial_lr=0.1, warmup_epochs=1, verbose=1),
        offered.LearningRateScheduleCallback(initial_lr=0.1, start_epoch=1, multiplier=0.5),
    ]
    model.fit(
        x, y, batch_size=16, callbacks=callbacks, verbose=int(dist_keras.rank() == 0), **options
    )


OPTIMIZERS = {
    "model.h5": lambda: tf.keras.optimizers.legacy.SGD(lr=0.1 * dist_keras.size(), momentum=0.9),
    "model.keras": tf.keras.optimizers.Adam,
    "saved_model": tf.keras.optimizers.Adam,
}
for path, optimizer in OPTIMIZERS.items():
    model = build(optimizer())
    train(model, epochs=1)
    if dist_keras.rank() == 0:
        model.save(path)
    epoch = dist_keras.broadcast(1 if dist_keras.rank() == 0 else 0, 0, name="resume_from_epoch")
    saved = [each.numpy() for each in model.optimizer.variables()]
    model = dist_keras.load_model(path) if dist_keras.rank() == 0 else build(optimizer())
    if dist_keras.rank() == 0:
        np.testing.assert_equal([each.numpy() for each in model.optimizer.variables()], saved)
    train(model, initial_epoch=int(epoch), epochs=2)
    assert int(model.optimizer.iterations) == 4, (path, model.optimizer.iterations)
    average = getattr(dist_keras, "push_pull", dist_keras.allreduce)
    report(path, [*model.get_weights(), average(model.evaluate(x, y, verbose=0))])
