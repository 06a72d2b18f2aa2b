"""What a worker costs in memory, and a waiting job in processor time."""

import os
import re
import statistics
import time
from pathlib import Path

import numpy as np

from benchmarks.ranks.systems import Array, OursInNumpy, pss

_LATENESS = 0.5


def memory(system: OursInNumpy, lengths: list[int], steps: int) -> dict[str, int]:
    """Proportional set sizes, above that of a process that has only imported the package."""
    bps = system.bps
    before_inputs = pss()
    inputs = [np.ones(length, np.float32) for length in lengths]
    baseline = system.pss_before_init + pss() - before_inputs

    def step(arrays: list[Array], late: bool = False, prefix: str = "") -> int:
        if late and system.rank == 0:
            time.sleep(_LATENESS)
        handles = [bps.push_pull_async(each, f"{prefix}{i}") for i, each in enumerate(arrays)]
        if not all((handle.wait() == 1).all() for handle in handles):
            raise SystemExit("a wrong mean")
        return pss() if late else 0  # with the results held; the pool gives nothing back so soon

    peak = max(step(inputs, late=True) for _ in range(4))
    small = [np.ones(length, np.float32) for length in (10, 1000, 50_000)]
    del inputs
    time.sleep(21)  # two of the pool's intervals, after which it has given back what it held
    samples = []
    for count, fresh_names in ((steps // 10, False), (steps, False), (steps, True)):
        for number in range(count):
            step(small, prefix=f"{number}/" if fresh_names else "")
        bps.barrier()
        samples.append(pss())
    return {
        "added": peak - baseline,
        "growth": samples[1] - samples[0],
        "per name": (samples[2] - samples[1]) // (steps * len(small)),
    }


def results(system: OursInNumpy, rounds: int) -> dict[str, float]:
    """What kept results cost a fork and later calls."""
    bps = system.bps
    large, small = np.ones(4 << 20, np.float32), np.ones(1024, np.float32)
    samples: dict[str, list[float]] = {}

    def note(label: str, value: float) -> None:
        samples.setdefault(label, []).append(value)

    def time_small_calls() -> float:
        bps.barrier()
        began = time.perf_counter()
        for _ in range(3000):
            bps.push_pull(small)
        return (time.perf_counter() - began) / 3000

    for _ in range(rounds):
        for kind, make in (("arrays", np.copy), ("results", bps.push_pull)):
            held = [make(large) for _ in range(32)]
            bps.barrier()
            if system.rank == 0:
                seconds, private_mib = _fork_and_read(held)
                note(f"fork beside {kind}", seconds)
                note(f"child of {kind}", private_mib)
            bps.barrier()
            held.clear()
        note("call", time_small_calls())
        held = [bps.push_pull(small[: 1 + number % 1024]) for number in range(100_000)][::2]
        note("call beside results", time_small_calls())
        held.clear()
    return {label: statistics.median(values) for label, values in samples.items()}


def _fork_and_read(arrays: list[Array]) -> tuple[float, int]:
    """Returns the seconds that a fork takes, and the child's private MiB once it has read all."""
    answer, tell = os.pipe()
    began = time.perf_counter()
    if (child := os.fork()) == 0:
        is_right = all((each == 1).all() for each in arrays)
        text = Path("/proc/self/smaps_rollup").read_text()
        kib = sum(map(int, re.findall(r"^Private_(?:Clean|Dirty): +(\d+)", text, re.MULTILINE)))
        os.write(tell, str(kib >> 10).encode())
        os._exit(0 if is_right else 1)
    seconds = time.perf_counter() - began
    os.close(tell)
    with os.fdopen(answer) as pipe:
        if os.waitpid(child, 0)[1] != 0:
            raise SystemExit("a forked child read wrong values")
        return seconds, int(pipe.read())


def idle(system: OursInNumpy, seconds: float) -> float:
    """The share of a core that the busiest process of the job uses, launcher included."""
    import psutil

    system.barrier()
    time.sleep(1)
    launcher = psutil.Process(os.getppid())
    tasks = [Path(f"/proc/{each.pid}/task") for each in (launcher, *launcher.children())]

    def used() -> list[int]:
        files = [task.glob("*/schedstat") for task in tasks]
        return [sum(int(each.read_text().split()[0]) for each in group) for group in files]

    before = used()
    time.sleep(seconds)
    share = max(new - old for old, new in zip(before, used())) / 1e9 / seconds
    system.barrier()
    return share
