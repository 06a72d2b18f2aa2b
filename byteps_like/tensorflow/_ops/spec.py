"""Reads and changes the requests that an op of a graph has stored in its attribute `spec`."""

from collections.abc import Mapping

from byteps_like._native import Collective, OpSpec, Request
from byteps_like.tensorflow._ops.graphs import FENCE, Key

BARRIER = "barrier"


def decode(attribute: bytes) -> tuple[Request, str]:
    """What a derivative keeps of the request, and the name of the op's first tensor."""
    spec = OpSpec.decode(attribute)
    kept = "operation", "prescale", "postscale", "root", "process_set", "for_horovod"
    fields = {field: getattr(spec.request, field) for field in kept}
    return Request(spec.request.collective, **fields), spec.names[0]


def keys_in(attribute: bytes) -> set[Key]:
    """The keys by which ranks pair the op. Empty for a solo op, whose order does not matter."""
    spec = OpSpec.decode(attribute)
    if spec.request.is_solo:
        return set()
    keys = {(spec.request.process_set, name) for name in spec.names}
    is_barrier = any(name.partition(":")[0] == BARRIER for _, name in keys)
    return keys | {FENCE} if is_barrier or spec.request.collective is Collective.JOIN else keys


def renamed(attribute: bytes, keys: Mapping[Key, Key]) -> bytes:
    spec = OpSpec.decode(attribute)
    own = [(spec.request.process_set, name) for name in spec.names]
    spec.names = [keys.get(key, key)[1] for key in own]
    return spec.encode()
