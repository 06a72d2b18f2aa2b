"""What this package knows of Keras's variables, layers and optimizers. Nothing here exchanges."""
