from collections.abc import Sequence
from enum import Enum
from typing import Any

from numpy.typing import NDArray

DTYPES: list[str]
PARTITION_VALUES: int
SUM_KERNEL: str

class Transports:
    def open_shm(self) -> str: ...
    def open_ucx(self, library: str, rdma: bool, /) -> bytes: ...

def shm_reachable(address: str, /) -> bool: ...

class JobSockets:
    def add_peer(self, address: int, /) -> None: ...

class Route(Enum):
    NONE = 0
    SHM = 1
    UCX = 2

class Membership:
    def __init__(
        self,
        index: int,
        token: bytes,
        generation: int,
        workers: int,
        peers: Sequence[tuple[str, Route, bytes]],
        timeout: float,
        heartbeat_timeout: float,
        asynchronous: bool,
        max_staleness: int | None,
        least_compressed_bytes: int,
    ) -> None: ...

class Placement:
    def __init__(self, shares: Sequence[tuple[int, int, int]], /) -> None: ...
    def bytes_by_shard(self, tensors: Sequence[tuple[str, int]], shards: int, /) -> list[int]: ...

class Layout:
    def __init__(
        self,
        nodes: Sequence[Sequence[int]],
        placement: Placement,
        window: tuple[int, int, int],
        keepers: Placement | None,
        /,
    ) -> None: ...

def add(dtype: int, left: object, right: object, output: object, /) -> None: ...

class Process:
    def wait_connected(self, seconds: float, /) -> bool: ...
    def wait_closed(self) -> None: ...
    def abort(self, reason: str, /) -> None: ...

_Gauges = tuple[float, int, list[tuple[float, int]], list[tuple[str, str, float, list[int]]]]

class Server(Process):
    def read_gauges(self) -> _Gauges: ...

class Worker(Process):
    def allocate(self, size: int, /) -> Any: ...  # an object with the buffer protocol
    def decline(self, name: str, process_set: int, objection: str, waits: bool, /) -> None: ...
    def add_process_set(
        self, id: int, serial: int, members: Sequence[int], layout: Layout | None
    ) -> None: ...
    def remove_process_set(self, id: int, /) -> None: ...
    def set_place(self, rank: int, local_rank: int, local_size: int, /) -> None: ...
    def answer(self, query: int, process_set: int, /) -> int: ...
    def progress(self, process_set: int, /) -> tuple[int, int]: ...  # the epoch, and its rounds
    def uneven_joins(self) -> int: ...
    def all_can_catch_up(self) -> bool: ...
    def take_speed_sample(self) -> tuple[int, float] | None: ...
    # The waits, the number of ops begun, and whether it is joining: csrc/worker/lookout.h.
    def view(self) -> tuple[list[tuple[str, str, float, bool, list[int], int, int]], int, bool]: ...
    def lacks(self, serial: int, epoch: int, name: int, round: int, /) -> bool: ...
    def epochs(self) -> list[tuple[int, int]]: ...  # with each process set's serial
    def waiting_threads(self) -> list[tuple[int, int, int]]: ...  # ident, native id and event
    @staticmethod
    def hash_name(name: str, /) -> int: ...
    def end_in_deadlock(self, reason: str, /) -> None: ...
    def is_tracing(self) -> bool: ...
    def name_call(self, name: str, call: str, /) -> None: ...
    def send_note(self, rank: int, text: bytes, /) -> None: ...
    def next_note(self) -> tuple[int, bytes] | None: ...
    def read_gauges(self) -> _Gauges: ...
    def exposed_seconds(self) -> float: ...
    def trace(self, first_round: int, end_round: int, /) -> None: ...
    def next_traced(self) -> tuple[int, int, str] | None: ...
    def limit_bytes_in_flight(self, size: int, /) -> None: ...
    def has_lost_a_peer(self) -> bool: ...
    def leave(self) -> None: ...

def start_server(transports: Transports, membership: Membership, /) -> Server: ...
def start_worker(transports: Transports, membership: Membership, layout: Layout, /) -> Worker: ...
def count_interrupts() -> None: ...
def forget_worker() -> None: ...

class Collective(Enum):
    AUDIT = 0
    ALLREDUCE = 1
    BROADCAST = 2
    ALLGATHER = 3
    ALLTOALL = 4
    REDUCESCATTER = 5
    JOIN = 6
    SEED = 7
    UPDATE = 8
    SETTLE = 9
    PUBLISH = 10
    FETCH = 11

class Call:
    def __init__(
        self,
        collective: Collective,
        operation: int = 1,
        prescale: float = 1,
        postscale: float = 1,
        root: int = 0,
        process_set: int = 0,
        splits: Sequence[int] = (),
        detail: str = "",
        can_catch_up: bool = False,
    ) -> None: ...

class MemoryPart(Enum):
    TURNS = 1
    VELOCITY = 2
    NODE_FEEDBACK = 3
    SHARD_FEEDBACK = 4

_Compressed = tuple[int, str, str, int, int, list[MemoryPart]]  # as CompressedTensors::Entry

def compressed_uses(worker: Worker, /) -> int: ...
def compressed_since(worker: Worker, uses: int, /) -> list[_Compressed]: ...
def memory_call(
    process_set: int, compressor: str, source: int, values: int, part: MemoryPart, writes: bool, /
) -> Call: ...

class Handle:
    def __init__(
        self,
        worker: Worker,
        call: Call,
        name: str,
        input: object,
        output: object,
        dtype: int,
        blocking: bool,
        /,
    ) -> None: ...
    def done(self) -> bool: ...
    def wait(self) -> NDArray[Any]: ...
    def _shape_and_counts(self) -> tuple[list[int], list[int]]: ...
