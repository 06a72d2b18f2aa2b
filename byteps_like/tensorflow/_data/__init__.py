"""Sharded and evened data as a `tf.data.Dataset`."""
