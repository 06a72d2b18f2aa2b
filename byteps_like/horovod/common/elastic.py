"""The base classes of Horovod's elastic state."""

from byteps_like._elastic import ObjectState, State

__all__ = ["ObjectState", "State"]
