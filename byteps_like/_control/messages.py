"""The control plane's messages, and their encoding in msgpack.

A message travels as its class's name and a map of its fields. Keep that layout, and keep Register,
Accepted and Refusal as they are: they tell a process of another version that the versions differ.
"""

import hashlib
from typing import Annotated, Literal, get_args

import msgpack
import msgspec
from typing_extensions import Self

MAX_MESSAGE_BYTES = 64 << 20  # from the scheduler
MAX_REQUEST_BYTES = 256 << 10  # to it
MOST_LISTED = 64  # ranks or lanes, in a Progress
MOST_TABLES_LISTED = 256
RECONNECT_TIME = 2.0  # in seconds; a process that is alive and not cut off is back by then
DIGEST_BYTES = 6
DISMISSED = "Dismissed"  # as a Refusal's error: the process is no longer needed, and exits with 0

# No number may be negative, NaN, or too large for the engine's int64.
_Int = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_Float = Annotated[float, msgspec.Meta(ge=0, lt=2.0**63)]
# A peer's index, and whether its link broke. Otherwise it fell silent.
_Losses = list[tuple[_Int, bool]]


def digest_of(address: bytes) -> bytes:
    """What others may know of a process's address at the scheduler, which is its proof."""
    return hashlib.blake2b(address, digest_size=DIGEST_BYTES).digest()


def report_interval(processes: int) -> float:
    """In seconds. The scheduler of a large job could not read one report a second from each."""
    return max(1.0, processes / 500)


class _Message(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Register(_Message, frozen=True):
    """To the scheduler: the first message of a worker, or of each thread of a server."""

    version: str
    host: str
    pid: _Int
    shm_address: str
    settings: dict[str, str]
    process: str  # a random name, since containers may share host names and process ids
    threads: _Int
    generation: _Int  # 1, and one more each time that the process starts again
    commit: _Int = 0  # of an elastic worker: the number of the newest that it has; 0 for none
    networks: list[tuple[str, _Float]] = []  # address/prefix, and speed
    route: str = ""  # its own address on the way to the scheduler
    rdma_obstacle: str = "it did not say"  # empty if it can use RDMA


class Waiting(_Message, frozen=True):
    """From the scheduler, regularly, until the job has started."""

    missing: str
    job: str = ""  # the random name of an elastic job that has had a generation
    generation: _Int = 0  # its latest


class Roster(_Message, frozen=True):
    """From the scheduler once all have registered. Lists are by index: ranks, then servers."""

    index: _Int
    workers: _Int
    generation: _Int
    token: bytes
    labels: list[str]
    shm_addresses: list[str]
    agreed: dict[str, str]
    slots: list[tuple[_Int, _Int]]  # by rank: the machine, and BYTEPS_LOCAL_RANK
    towards: str = ""  # gradients use the interface that leads to this address
    rdma_obstacle: str = "the job has no network"  # empty if it uses RDMA
    also_towards: list[str] = []  # its own addresses on further networks that join all hosts
    leaving: list[_Int] = []  # those that are members only to hand their state or their rows over
    job: str = ""  # as in Waiting
    members: bytes = b""  # the digests of their addresses, joined
    warnings: list[str] = []  # for rank 0 to print


class Report(_Message, frozen=True):
    """To the scheduler. `host` is the lowest index whose Unix socket the process can reach."""

    host: _Int
    ucx_address: bytes
    link_speed: _Float  # in bits a second; 0 if unknown
    init_digest: str  # of the `comm` and `process_sets` that a worker gave to `init`
    gpu_view: str = ""  # the same for two processes of a host if they see the same GPUs


class Plan(_Message, frozen=True):
    """From the scheduler once all have reported: the tree, and each index's weight as a shard."""

    hosts: list[_Int]
    ucx_addresses: list[bytes]
    nodes: list[list[_Int]]
    weights: list[_Int]
    speeds: list[_Float]  # all 0 if no host knows its own
    machines: list[_Int]  # as `hosts`, but a server's threads are always on one
    init_digests: list[str]  # by rank, like the next
    claimed_ranks: list[_Int]  # BYTEPS_GLOBAL_RANK, where it is set
    rdma: bool = False
    gpu_views: list[str] = []  # by rank
    networks: _Int = 1  # that the job may use
    measured_speed: _Float = 0.0  # the workers fill it in; see link_probe.py


class Ready(_Message, frozen=True):
    """To the scheduler: the process is connected to its peers."""


class Refusal(_Message, frozen=True):
    """From the scheduler. `error` names the exception that the process raises."""

    error: str
    reason: str

    @classmethod
    def of(cls, error: type[Exception], reason: str) -> Self:
        return cls(error.__name__, reason)


class Done(_Message, frozen=True):
    """To the scheduler: the end of a generation. `left_at` is a Unix time."""

    failure: str
    left_at: _Float
    holds_rows: bool = False  # of tables, for the next generation
    lost: _Losses = []


class Goodbye(_Message, frozen=True):
    """To the scheduler: the process will not start again."""

    has_finished: bool = False  # whether it has completed its elastic training


class Accepted(_Message, frozen=True):
    """From an elastic job's scheduler: what follows answers the Register with this `generation`."""

    generation: _Int


class EndGeneration(_Message, frozen=True):
    """From an elastic job's scheduler: this generation should end at the next commit."""

    generation: _Int


class Progress(_Message, frozen=True):
    """To the scheduler, regularly, while the job runs. See csrc/sum/gauges.h."""

    time: _Float
    total_bytes: _Int
    lateness: list[tuple[_Int, _Float, _Int]]  # rank, seconds, rounds
    open_rounds: list[tuple[str, str, _Float, list[_Int]]]  # key, title, seconds, missing ranks
    own_waits: list[tuple[str, str, _Float]]  # key, title, seconds
    # The peer, the interface, the thread, whether it is up, and the bytes sent and received. Lanes
    # that are too many to list are added up by interface and thread, and have no peer.
    lanes: list[tuple[_Int | None, str, _Int, bool, _Int, _Int]] = []
    # What the process holds of each table: its name, rows, bytes, and rows that have made room.
    tables: list[tuple[str, _Int, _Int, _Int]] = []
    lost: _Losses = []


class Seat(_Message, frozen=True):
    """A process's place in its latest generation, and what it has said there."""

    generation: _Int
    workers: _Int
    members: bytes
    is_leaving: bool
    report: Report | None = None
    done: Done | None = None


class Resume(_Message, frozen=True):
    """To the scheduler, on each new connection: all that it needs if it was started anew."""

    sent: _Int  # the counts of the session
    received: _Int
    register: Register
    phase: Literal["waiting", "starting", "running"]  # since that Register
    job: str
    seat: Seat | None


class Listen(_Message, frozen=True):
    """From the scheduler: open a port, so that other hosts can try their paths to this one."""

    survey: _Int


class Listening(_Message, frozen=True):
    """To the scheduler. Port 0 means that this host takes no part."""

    survey: _Int
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)]


class TryPaths(_Message, frozen=True):
    """From the scheduler."""

    survey: _Int
    places: list[tuple[str, _Int]]  # an address and a port


class PathsTried(_Message, frozen=True):
    """To the scheduler: the faults. See `Fault` in _network/paths.py."""

    survey: _Int
    faults: list[tuple[_Int, _Int, _Int]]
    is_unplugged: bool = False  # its own interface towards the first fault has no link


class Watch(_Message, frozen=True):
    """To the scheduler, regularly, from the launcher of one machine."""

    launcher: Annotated[str, msgspec.Meta(max_length=32)]


class Gone(_Message, frozen=True):
    """To such a launcher: the job has gone on without this one of its processes."""

    pid: _Int


class Question(_Message, frozen=True):
    """To the scheduler, from `bpsctl status`."""


class Answer(_Message, frozen=True):
    """From the scheduler."""

    status: str  # JSON


_StartUp = Register | Waiting | Roster | Report | Plan | Ready | Refusal
_Survey = Listen | Listening | TryPaths | PathsTried
# These are repeated, or can be done without, so it does not matter if one is lost.
Repeated = Waiting | EndGeneration | Progress | Question | Answer | Resume | Watch | Gone
Message = _StartUp | _Survey | Accepted | Done | Goodbye | Repeated
_KINDS: dict[str, type[Message]] = {kind.__name__: kind for kind in get_args(Message)}


def encode(message: Message) -> bytes:
    # Host names and variables may hold bytes that are not UTF-8. msgspec's own encoder would raise
    # on them, whereas msgpack's replaces them.
    parts = [type(message).__name__, msgspec.structs.asdict(message)]
    return bytes(msgpack.packb(parts, default=msgspec.structs.asdict, unicode_errors="replace"))


def decode(data: bytes) -> Message:
    """Raises ValueError unless `data` is a well-formed message, with every number in range."""
    try:
        name, fields = msgpack.unpackb(data)
        return msgspec.convert(fields, _KINDS[name], builtin_types=(bytes,))
    except msgspec.ValidationError as error:
        raise ValueError(f"{name} is malformed: {error}") from error
    except (KeyError, TypeError, ValueError, msgpack.UnpackException) as error:
        raise ValueError("not a control message of this version") from error
