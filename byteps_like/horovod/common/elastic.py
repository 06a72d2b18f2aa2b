"""The base classes of Horovod's elastic state."""

from byteps_like._core.elastic import ObjectState, State

__all__ = ["ObjectState", "State"]
