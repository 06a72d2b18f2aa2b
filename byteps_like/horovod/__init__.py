"""Horovod's names, argument order and behaviour, over the same code as the rest of the package."""

from byteps_like.horovod.runner import run

__all__ = ["run"]
__version__ = "0.28.1"  # of the API; programs compare it
