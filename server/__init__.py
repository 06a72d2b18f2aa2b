"""The scheduler and the summation server. Neither needs TensorFlow."""
