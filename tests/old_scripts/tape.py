"""A tape loop that broadcasts after its first batch, and a synthetic benchmark."""

import timeit

import numpy as np
import tensorflow as tf
from library import dist, report

dist.init()
for gpu in tf.config.experimental.list_physical_devices("GPU")[dist.local_rank() :][:1]:
    tf.config.experimental.set_visible_devices(gpu, "GPU")

images = np.random.rand(64, 8, 8, 1).astype(np.float32)
dataset = tf.data.Dataset.from_tensor_slices((images, np.random.randint(0, 3, 64)))
layers = tf.keras.layers
model = tf.keras.Sequential(
    [layers.Conv2D(4, [3, 3]), layers.Dropout(0.2), layers.Flatten(), layers.Dense(3, "softmax")]
)
loss = tf.losses.SparseCategoricalCrossentropy()
opt = tf.optimizers.Adam(0.001 * dist.size())


@tf.function
def training_step(x, labels, first_batch):
    with tf.GradientTape() as tape:
        value = loss(labels, model(x, training=True))
    tape = dist.DistributedGradientTape(tape, compression=dist.Compression.fp16)
    grads = tape.gradient(value, model.trainable_variables)
    opt.apply_gradients(zip(grads, model.trainable_variables, strict=True))
    if first_batch:
        dist.broadcast_variables(model.variables, root_rank=0)
        dist.broadcast_variables(opt.variables(), root_rank=0)
    return value


for batch, (x, labels) in enumerate(dataset.repeat().batch(8).take(12 // dist.size())):
    training_step(x, labels, batch == 0)
if dist.rank() == 0:
    tf.train.Checkpoint(model=model, optimizer=opt).save("checkpoints/tape")
report("tape", model.get_weights())

seconds = timeit.timeit(lambda: training_step(x, labels, first_batch=False), number=3)
print(f"images/s on {dist.size()} workers: {dist.size() * 8 * 3 / seconds:.0f}")
report("benchmark", model.get_weights())
