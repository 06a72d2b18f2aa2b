"""The control plane's messages, and their encoding in msgpack."""

from dataclasses import dataclass, field
from typing import Any, get_args, get_origin

import msgpack

MAX_MESSAGE_BYTES = 64 << 20  # from the scheduler
MAX_REQUEST_BYTES = 256 << 10  # to it
MOST_LISTED = 64  # ranks, in a Progress


DISMISSED = "Dismissed"  # as a Refusal's error: the process is no longer needed, and exits with 0


def report_interval(processes: int) -> float:
    """In seconds. The scheduler of a large job could not read one report a second from each."""
    return max(1.0, processes / 500)


@dataclass(frozen=True)
class Register:
    """To the scheduler: the first message of a worker, or of each thread of a server."""

    version: str
    host: str
    pid: int
    shm_address: str
    settings: dict[str, str]
    process: str  # random; containers may share host names and process ids
    threads: int
    generation: int  # 1, and one more each time that the process starts again
    commit: int = 0  # of an elastic worker: the number of the newest that it has; 0 for none
    networks: list[tuple[str, float]] = field(default_factory=list)  # address/prefix, and speed
    route: str = ""  # its own address on the way to the scheduler
    rdma_obstacle: str = "it did not say"  # empty if it can use RDMA


@dataclass(frozen=True)
class Waiting:
    """From the scheduler, regularly, until the job has started."""

    missing: str


@dataclass(frozen=True)
class Roster:
    """From the scheduler once all have registered. Lists are by index: ranks, then servers."""

    index: int
    workers: int
    generation: int
    token: bytes
    labels: list[str]
    shm_addresses: list[str]
    agreed: dict[str, str]
    seats: list[tuple[int, int]]  # by rank: the machine, and BYTEPS_LOCAL_RANK
    towards: str = ""  # gradients use the interface that leads to this address
    rdma_obstacle: str = "the job has no network"  # empty if it uses RDMA


@dataclass(frozen=True)
class Report:
    """To the scheduler. `host` is the lowest index whose Unix socket the process can reach."""

    host: int
    ucx_address: bytes
    link_speed: float  # in bits a second; 0 if unknown
    wish: str  # a digest of a worker's `comm` and `process_sets`


@dataclass(frozen=True)
class Plan:
    """From the scheduler once all have reported: the tree, and each index's weight as a shard."""

    hosts: list[int]
    ucx_addresses: list[bytes]
    nodes: list[list[int]]
    weights: list[int]
    speeds: list[float]  # all 0 if no host knows its own
    machines: list[int]  # as `hosts`, but a server's threads are always on one
    wishes: list[str]  # by rank, like the next
    claimed_ranks: list[int]  # BYTEPS_GLOBAL_RANK, where it is set
    rdma: bool = False


@dataclass(frozen=True)
class Ready:
    """To the scheduler: the process is connected to its peers."""


@dataclass(frozen=True)
class Refusal:
    """From the scheduler. `error` names the exception that the process raises."""

    error: str
    reason: str


@dataclass(frozen=True)
class Done:
    """To the scheduler: the end of a generation. `left_at` is a Unix time."""

    failure: str
    left_at: float


@dataclass(frozen=True)
class Goodbye:
    """To the scheduler: the process will not start again."""

    has_finished: bool = False  # its elastic training


@dataclass(frozen=True)
class Accepted:
    """From an elastic job's scheduler: what follows answers the Register with this `generation`."""

    generation: int


@dataclass(frozen=True)
class News:
    """From an elastic job's scheduler: this generation should end at the next commit."""

    generation: int


@dataclass(frozen=True)
class Progress:
    """To the scheduler, regularly, while the job runs. See csrc/sum/gauges.h."""

    time: float
    total_bytes: int
    lateness: list[tuple[int, float, int]]  # rank, seconds, rounds
    open_rounds: list[tuple[str, str, float, list[int]]]  # key, title, seconds, missing ranks
    own_waits: list[tuple[str, str, float]]  # key, title, seconds


@dataclass(frozen=True)
class Question:
    """To the scheduler, from `bpsctl status`."""


@dataclass(frozen=True)
class Answer:
    """From the scheduler."""

    status: str  # JSON


_StartUp = Register | Waiting | Roster | Report | Plan | Ready | Refusal
Message = _StartUp | Accepted | News | Done | Goodbye | Progress | Question | Answer
_KINDS: dict[str, type[Message]] = {kind.__name__: kind for kind in get_args(Message)}


def encode(message: Message) -> bytes:
    # The environment, and so an error's text, may hold bytes that are no UTF-8.
    return bytes(msgpack.packb([type(message).__name__, vars(message)], unicode_errors="replace"))


def decode(data: bytes) -> Message:
    """Raises ValueError unless `data` is a well-formed message."""
    try:
        name, values = msgpack.unpackb(data)
        message = _KINDS[name](**values)
    except (KeyError, TypeError, ValueError, msgpack.UnpackException) as error:
        raise ValueError("not a control message of this version") from error
    for part, expected in type(message).__annotations__.items():
        if not _has_type(getattr(message, part), expected):
            raise ValueError(f"{name}.{part} has the wrong type, or is out of range")
    return message


def _has_type(value: Any, expected: Any) -> bool:
    if get_origin(expected) is tuple:  # msgpack has only lists
        parts = get_args(expected)
        return (
            type(value) is list and len(value) == len(parts) and all(map(_has_type, value, parts))
        )
    if type(value) is not (get_origin(expected) or expected):
        return False
    if isinstance(value, list):
        return all(_has_type(item, get_args(expected)[0]) for item in value)
    if isinstance(value, dict):
        return all(type(key) is str and type(item) is str for key, item in value.items())
    return not isinstance(value, float | int) or 0 <= value < 2**63
