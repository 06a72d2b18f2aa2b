"""The three ways in which TensorFlow runs an op."""

import tensorflow as tf

MODES = ["eager", "function", "session"]


def evaluate(mode, build):
    """Returns what `build` computes, as NumPy values."""
    if mode != "session":
        results = (tf.function(build) if mode == "function" else build)()
        return tf.nest.map_structure(lambda each: each.numpy(), results)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        fetches = build()
        session.run(tf.compat.v1.global_variables_initializer())
        return session.run(fetches)
