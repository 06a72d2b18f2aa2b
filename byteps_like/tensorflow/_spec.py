"""What an op is to do, and the attribute that says so; csrc/bindings/op_spec.cc reads it."""

from collections.abc import Sequence
from dataclasses import dataclass

from byteps_like._native import Collective
from byteps_like._operations import SUM
from byteps_like.tensorflow._codecs import Codec
from byteps_like.tensorflow._graphs import Name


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
        texts = [str(field).encode(errors="backslashreplace") for field in fields]
        return b"".join([b"%d:%b" % (len(text), text) for text in texts])


def decode(attribute: bytes) -> tuple[Spec, str]:
    """The spec, without its detail and its codec, and the name of the op's first tensor."""
    fields: list[bytes] = []
    while attribute:
        size, _, rest = attribute.partition(b":")
        fields.append(rest[: int(size)])
        attribute = rest[int(size) :]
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
    return spec, fields[14 if fields[9] == b"0" else 18].decode()
