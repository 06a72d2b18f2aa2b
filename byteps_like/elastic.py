"""Elastic training for NumPy programs. For TensorFlow, see `byteps_like.tensorflow.elastic`."""

from byteps_like._core.elastic import HostsUpdatedInterrupt, ObjectState, State, run

__all__ = ["HostsUpdatedInterrupt", "ObjectState", "State", "run"]
