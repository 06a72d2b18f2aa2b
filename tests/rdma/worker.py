"""A worker that checks its sums, and says what its steps cost the Soft-RoCE device."""

import json
import mmap
import os
import subprocess
from pathlib import Path

import numpy as np

import byteps_like as bps
from support.sums import check_random_sums

ELEMENTS = 2 << 20
STEPS = 4


def counters():
    folder = Path("/sys/class/infiniband/rxe0/ports/1/hw_counters")
    found = {name: int((folder / name).read_text()) for name in ("rcvd_pkts", "rdma_recvs")}
    return found | {"tcp_bytes": int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())}


def registrations():
    """The large ones, of all processes. One that is made anew has another number."""
    listed = subprocess.run(["rdma", "-j", "resource", "show", "mr"], capture_output=True).stdout
    return sorted(each["mrn"] for each in json.loads(listed) if each["mrlen"] >= 4 * ELEMENTS)


def quietly(look):
    bps.barrier()
    seen = look()
    bps.barrier()
    return seen


def step(gradient, out=None):
    total = bps.push_pull_async(gradient, "gradient", bps.Sum, out).wait()
    assert (total == np.arange(ELEMENTS) % 1000 * 3).all(), "a wrong sum"


def main():
    bps.init()
    gradient = (np.arange(ELEMENTS) % 1000 * (bps.rank() + 1)).astype(np.float32)
    out = np.empty_like(gradient)
    step(gradient, out)
    before, earlier = quietly(lambda: (counters(), registrations()))
    for _ in range(STEPS):
        step(gradient, out)
    after, later = quietly(lambda: (counters(), registrations()))

    # A device cannot be given this for writing, which is how UCX registers.
    path = Path(f"gradient-{bps.rank()}")
    path.write_bytes(gradient)
    with path.open("rb") as file:
        step(np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.float32))
    if (child := os.fork()) == 0:
        os._exit(int(gradient[1] != bps.rank() + 1))
    assert os.waitpid(child, 0)[1] == 0
    step(gradient)
    step(gradient, gradient)
    check_random_sums(seed=1, most_elements=300_000, count=20)
    if bps.rank() == 0:
        rises = {name: after[name] - before[name] for name in before}
        print("figures", json.dumps({**rises, "earlier": earlier, "later": later}))


if __name__ == "__main__":
    main()
