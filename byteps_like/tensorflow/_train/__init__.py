"""Tapes and optimizers that share their gradients, and the state that ranks keep equal."""
