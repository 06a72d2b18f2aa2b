"""A worker that checks every sum, and says what became of it. Its argument is a number of steps."""

import sys
import time

import numpy as np

import byteps_like as bps

RAMPS = [(np.arange(size) % 251 + 1).astype(np.float32) for size in (3, 20_000, 700_000)]


def exchange(step):
    # Each rank has a bit of its own, so no part of a sum equals the whole.
    own, whole = (step % 7 + 1) << bps.rank(), (step % 7 + 1) * (2 ** bps.size() - 1)
    handles = [bps.push_pull_async(ramp * own, str(len(ramp)), bps.Sum) for ramp in RAMPS]
    for ramp, handle in zip(RAMPS, handles, strict=True):
        if not np.array_equal(handle.wait(), ramp * whole):
            print("wrong result", flush=True)


def main(steps):
    print("start-up", flush=True)
    try:
        bps.init()
        for step in range(steps):
            if step == 1:
                print("training", flush=True)
            if step == steps - 1:
                print("shutdown", flush=True)
            exchange(step)
        bps.shutdown()
    except bps.JobError as error:
        sys.exit(f"failed at {time.monotonic()}: {error}")


if __name__ == "__main__":
    main(int(sys.argv[1]))
