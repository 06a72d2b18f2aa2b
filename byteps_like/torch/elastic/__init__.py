"""Elastic training for PyTorch: state that outlives a failure, and a sampler that follows it."""

from byteps_like._core.elastic import HostsUpdatedInterrupt, ObjectState, State, run
from byteps_like.torch.elastic.sampler import ElasticSampler
from byteps_like.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "HostsUpdatedInterrupt", "ObjectState", "State", "TorchState", "run"]
