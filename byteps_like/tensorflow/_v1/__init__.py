"""Sessions and optimizers of `tf.compat.v1`."""
