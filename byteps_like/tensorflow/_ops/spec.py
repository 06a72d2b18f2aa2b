"""What an op is to do, and the attribute that says so; csrc/bindings/op_spec.cc reads it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from byteps_like._core.operations import SUM
from byteps_like._native import Collective
from byteps_like.tensorflow._ops.codecs import Codec
from byteps_like.tensorflow._ops.graphs import FENCE, Key, Name

BARRIER = "barrier"


@dataclass(frozen=True)
class Spec:
    collective: Collective
    operation: int = SUM
    prescale: float = 1.0
    postscale: float = 1.0
    root: int = 0
    process_set: int = 0
    allows_absent: bool = False  # an allgather to which a rank that has joined gives no rows
    for_horovod: bool = False
    detail: str = ""  # whatever else the ranks must agree on
    codec: Codec | None = None
    # With a codec, by position: what tells apart the tensors that share a name.
    streams: tuple[int, ...] = ()

    def encode(self, name: Name, members: Sequence[tuple[int, str]], in_graph: bool) -> bytes:
        """`members` are the tensors' positions in their list, and their labels."""
        fields: list[object] = [
            self.collective.value,
            self.operation,
            self.prescale,
            self.postscale,
            self.root,
            self.process_set,
            int(self.allows_absent),
            int(self.for_horovod),
            self.detail,
            *(self.codec.fields() if self.codec else [0]),
            name.function,
            name.priority + members[0][0],
            int(in_graph),
            int(bool(self.detail) or len(members) > 1),
        ]
        for position, label in members:
            fields += [name.of_member(position), label]
            if self.codec:
                fields.append(self.streams[position])
        return _joined([str(field).encode(errors="backslashreplace") for field in fields])


def decode(attribute: bytes) -> tuple[Spec, str]:
    """The spec, without its detail and its codec, and the name of the op's first tensor."""
    fields = _split(attribute)
    collective, operation, prescale, postscale, root, process_set, absent, horovod = fields[:8]
    spec = Spec(
        Collective(int(collective)),
        int(operation),
        float(prescale),
        float(postscale),
        int(root),
        int(process_set),
        absent == b"1",
        horovod == b"1",
    )
    return spec, fields[_places_of_names(fields)[0]].decode()


def keys_in(attribute: bytes) -> set[Key]:
    """Empty for what a rank does alone: there a name is one tensor's, in any order."""
    fields = _split(attribute)
    if int(fields[0]) > Collective.JOIN.value:
        return set()
    keys = {(int(fields[5]), fields[place].decode()) for place in _places_of_names(fields)}
    is_barrier = any(name.partition(":")[0] == BARRIER for _, name in keys)
    return keys | {FENCE} if is_barrier or int(fields[0]) == Collective.JOIN.value else keys


def renamed(attribute: bytes, keys: Mapping[Key, Key]) -> bytes:
    fields = _split(attribute)
    for place in _places_of_names(fields):
        key = int(fields[5]), fields[place].decode()
        fields[place] = keys.get(key, key)[1].encode()
    return _joined(fields)


def _places_of_names(fields: list[bytes]) -> range:
    has_codec = fields[9] != b"0"
    return range(18, len(fields), 3) if has_codec else range(14, len(fields), 2)


def _joined(fields: list[bytes]) -> bytes:
    return b"".join([b"%d:%b" % (len(field), field) for field in fields])


def _split(attribute: bytes) -> list[bytes]:
    fields, end = [], 0
    while end < len(attribute):
        start = attribute.index(b":", end) + 1
        end = start + int(attribute[end : start - 1])
        fields.append(attribute[start:end])
    return fields
