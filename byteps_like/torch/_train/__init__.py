"""Optimizers, modules and broadcasts that keep the ranks' models equal."""
