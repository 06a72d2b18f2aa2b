"""Says what limits a job's sums: a processor, a single connection, or the link."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import psutil

import byteps_like as bps
from byteps_like._core import job

_LEAST_SECONDS = 1.0  # the kernel counts a thread's time in hundredths of a second
_BUSY_THREAD, _BUSY_HOST, _FULL_CONNECTION = 0.8, 0.9, 0.8


@dataclass(frozen=True)
class Load:
    """One rank's, while it sums without a pause."""

    rank: int
    busiest_thread: float  # as a fraction of a core
    host: float  # as a fraction of all cores
    processor_seconds: float  # of the whole process, for each second
    rates: dict[int, float]  # bytes sent in a second, by peer
    lanes: list[tuple[int, str]]  # the peer and the interface of each


def find_bottleneck(step: Callable[[], object], step_seconds: float, size: int) -> str:
    """Every rank calls it, and gets the same text. `step` sums `size` bytes."""
    loads = bps.allgather_object(_measure(step, max(int(_LEAST_SECONDS / step_seconds), 1)))
    busiest = max(loads, key=lambda load: sum(load.rates.values()))
    ranks = job.current().launched
    remote = [ranks.index(peer) for peer, _ in busiest.lanes if peer in ranks]
    alone = _rate_of_one_connection(busiest, remote[0], size) if remote else None
    return describe(loads, busiest, alone)


def describe(loads: list[Load], busiest: Load, one_connection: float | None) -> str:
    """`busiest` sent most. `one_connection` is the rate of one of its lanes by itself."""
    if not (rate := sum(busiest.rates.values())):
        return "limit: the processors and the memory of this host, since no bytes leave it"
    facts = (
        f"rank {busiest.rank} sent {_speed(rate)} on {len(busiest.lanes)} lanes, and used "
        f"{busiest.processor_seconds / rate * 1e9:.2f} processor seconds for a GB"
    )
    if one_connection is not None:
        facts += f"; one connection alone carries {_speed(one_connection)}"
    return f"{facts}\nlimit: {_limit(loads, busiest, one_connection)}"


def _limit(loads: list[Load], busiest: Load, one_connection: float | None) -> str:
    if (load := max(loads, key=lambda each: each.host)).host >= _BUSY_HOST:
        return f"the processors; the cores of rank {load.rank}'s host were {load.host:.0%} busy"
    if (load := max(loads, key=lambda each: each.busiest_thread)).busiest_thread >= _BUSY_THREAD:
        return (
            f"a processor; a thread of rank {load.rank} was {load.busiest_thread:.0%} busy. "
            "Raise BYTEPS_WORKER_ENGINE_THREAD"
        )
    if one_connection is None or max(Counter(name for _, name in busiest.lanes).values()) == 1:
        return "the link, or a single connection. Raise BYTEPS_TCP_CONNECTIONS to find out which"
    peer = max(busiest.rates, key=busiest.rates.__getitem__)
    lanes = sum(each == peer for each, _ in busiest.lanes)
    if busiest.rates[peer] >= _FULL_CONNECTION * lanes * one_connection:
        return "a single connection; each is as fast as it can be. Raise BYTEPS_TCP_CONNECTIONS"
    servers = any(each >= len(loads) for each in busiest.rates)
    return "the link" + ", unless a server's processor is busy" * servers


def _speed(bytes_per_second: float) -> str:
    return f"{bytes_per_second * 8 / 1e9:.3g} Gbit/s"


def _sent(one_lane: bool = False) -> Counter[int]:
    """By peer. It also sets whether the rank uses only one lane to each from now on."""
    engine = job.worker()
    engine.use_one_lane(one_lane)
    bps.barrier()  # by then the engine has obeyed, and renewed its figures
    sent = Counter[int]()
    for peer, _, _, _, count, _ in engine.lanes():
        sent[peer] += count
    return sent


def _thread_milliseconds() -> Counter[int]:
    """The processor time of each thread, the caller's too: it does the engine's work."""
    threads = psutil.Process().threads()
    return Counter({each.id: round(1e3 * (each.user_time + each.system_time)) for each in threads})


def _measure(step: Callable[[], object], steps: int) -> Load:
    sent, threads, began = _sent(), _thread_milliseconds(), time.perf_counter()
    psutil.cpu_percent()  # the next call gives the mean since this one
    for _ in range(steps):
        step()
    seconds, host = time.perf_counter() - began, psutil.cpu_percent() / 100
    threads = _thread_milliseconds() - threads
    sent = _sent() - sent
    return Load(
        bps.rank(),
        max(threads.values(), default=0) / 1e3 / seconds,
        host,
        threads.total() / 1e3 / seconds,
        {peer: count / seconds for peer, count in sent.items()},
        [(peer, interface) for peer, interface, _, is_up, *_ in job.worker().lanes() if is_up],
    )


def _rate_of_one_connection(sender: Load, receiver: int, most_bytes: int) -> float:
    """Sends for about a quarter of a second, at the rate of the sender's whole link."""
    size = min(int(sum(sender.rates.values()) / 4) + 1, 4 * most_bytes)
    splits = [size * (bps.rank() == sender.rank and each == receiver) for each in range(bps.size())]
    data, times = np.ones(sum(splits), np.uint8), []
    _sent(one_lane=True)
    try:
        for _ in range(2):  # the first also finds the memory
            began = time.perf_counter()
            bps.alltoall(data, splits)
            bps.barrier()
            times.append(time.perf_counter() - began)
    finally:
        job.worker().use_one_lane(False)
    return size / float(bps.broadcast(min(times), sender.rank))
