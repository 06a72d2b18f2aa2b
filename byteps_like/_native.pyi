from collections.abc import Sequence
from enum import Enum
from typing import Any

from numpy.typing import NDArray

DTYPES: list[str]
SUM_KERNEL: str

class Transports:
    def open_shm(self) -> str: ...
    def open_ucx(self, library: str, /) -> bytes: ...

def shm_reachable(address: str, /) -> bool: ...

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
    ) -> None: ...

class Placement:
    def __init__(self, shares: Sequence[tuple[int, int, int]], /) -> None: ...
    def bytes_by_shard(self, tensors: Sequence[tuple[str, int]], shards: int, /) -> list[int]: ...

class Layout:
    def __init__(
        self, nodes: Sequence[Sequence[int]], placement: Placement, window: tuple[int, int, int], /
    ) -> None: ...

def add(dtype: int, left: object, right: object, output: object, /) -> None: ...

class Process:
    def wait_connected(self, seconds: float, /) -> bool: ...
    def wait_closed(self) -> None: ...
    def abort(self, reason: str, /) -> None: ...

class Server(Process): ...

class Worker(Process):
    def allocate(self, size: int, /) -> Any: ...  # an object with the buffer protocol
    def decline(self, name: str, objection: str, /) -> None: ...
    def take_speed_sample(self) -> tuple[int, float] | None: ...
    def leave(self) -> None: ...

def start_server(transports: Transports, membership: Membership, /) -> Server: ...
def start_worker(transports: Transports, membership: Membership, layout: Layout, /) -> Worker: ...
def forget_worker() -> None: ...

class Collective(Enum):
    SUM = 0
    AVERAGE = 1
    BROADCAST = 2

class Handle:
    def __init__(
        self,
        worker: Worker,
        input: object,
        output: object,
        dtype: int,
        collective: Collective,
        root: int,
        name: str,
        detail: str,
        blocking: bool,
        /,
    ) -> None: ...
    def done(self) -> bool: ...
    def wait(self) -> NDArray[Any]: ...
