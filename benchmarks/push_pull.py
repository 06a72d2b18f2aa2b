"""Times push_pull by size, and checks every result.

bpslaunch -np 2 python benchmarks/push_pull.py
"""

import statistics
import time

import numpy as np

import byteps_like as bps

SIZES = [4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20]


def median_seconds(size: int) -> float:
    values = np.full(size // 4, bps.rank() + 1, np.float32)
    times = []
    for _ in range(3 + min(500, (1 << 30) // size)):
        bps.barrier()
        began = time.perf_counter()
        total = bps.push_pull(values, op=bps.Sum)
        times.append(time.perf_counter() - began)
        if not (total == bps.size() * (bps.size() + 1) // 2).all():
            raise SystemExit(f"a wrong sum of {size} bytes")
    return float(statistics.median(bps.allgather([times[3:]]).max(axis=0)))


if __name__ == "__main__":
    bps.init()
    for size in SIZES:
        seconds = median_seconds(size)
        if bps.rank() == 0:
            print(f"{size >> 10:>6} KiB {seconds * 1e3:9.3f} ms {size / seconds / 1e9:6.2f} GB/s")
