"""A v1 session with the hook; and Keras in a v1 graph."""

import numpy as np
import tensorflow.compat.v1 as tf
from library import dist, dist_keras, report

tf.disable_eager_execution()
dist.init()
x, y = np.random.rand(16, 4), np.random.randint(0, 3, 16)

with tf.Graph().as_default():
    features, labels = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.int32, [None])
    loss = tf.losses.sparse_softmax_cross_entropy(labels, tf.layers.dense(features, 3))
    opt = dist.DistributedOptimizer(tf.train.RMSPropOptimizer(0.001 * dist.size()))
    train_op = opt.minimize(loss, global_step=tf.train.get_or_create_global_step())
    hooks = [dist.BroadcastGlobalVariablesHook(0), tf.train.StopAtStepHook(last_step=5)]
    folder = "checkpoints/session" if dist.rank() == 0 else None
    with tf.train.MonitoredTrainingSession(checkpoint_dir=folder, hooks=hooks) as session:
        weights = session.run(tf.trainable_variables())
        while not session.should_stop():
            weights = session.run(tf.trainable_variables())
            session.run(train_op, {features: x, labels: y})
    report("session", weights)

model = tf.keras.Sequential([tf.keras.layers.Dense(3, "softmax", input_shape=(4,))])
optimizer = dist_keras.DistributedOptimizer(tf.keras.optimizers.legacy.SGD(0.1, momentum=0.9))
model.compile(optimizer, "sparse_categorical_crossentropy")
dist_keras.broadcast_global_variables(0)
callbacks = [
    dist_keras.callbacks.BroadcastGlobalVariablesCallback(0),
    dist_keras.callbacks.MetricAverageCallback(),
    dist_keras.callbacks.LearningRateWarmupCallback(initial_lr=0.1, steps_per_epoch=4),
]
model.fit(x, y, batch_size=4, verbose=0, callbacks=callbacks)
report("graph-mode-fit", model.get_weights())
