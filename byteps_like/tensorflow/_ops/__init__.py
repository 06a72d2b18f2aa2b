"""The collectives as TensorFlow ops, eagerly, in graphs and under XLA."""
