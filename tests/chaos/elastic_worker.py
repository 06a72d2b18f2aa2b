"""An exact task, whose result depends on the number of steps but not on the number of workers."""

import hashlib
import os
import sys
import time
from pathlib import Path

import numpy as np

import byteps_like as bps
from byteps_like._core import job as _job

PRIME, SAMPLES = 2**31 - 1, 12


@bps.elastic.run
def train(state, steps):
    reported = False
    while state.step != steps:
        factors = [state.step + sample for sample in range(bps.rank(), SAMPLES, bps.size())]
        own = sum((state.weights * factor + 1) % PRIME for factor in factors)
        state.weights += bps.push_pull(own, "gradient", bps.Sum)  # in place, as training does
        state.weights %= PRIME
        state.step += 1
        if state.step % 3 == 0:
            state.commit()
            if not reported:
                print(
                    "training:",
                    os.getpid(),
                    _job.current().member.roster.generation,
                    bps.size(),
                    flush=True,
                )
                reported = True
        if steps is None and bps.push_pull(int(Path("stop").exists()), "stop", bps.Max):
            break
        if steps is None:
            time.sleep(0.02)  # or the undisturbed run would have too many steps to take


def main():
    bps.init()
    state = bps.elastic.ObjectState(weights=np.arange(40_000), step=0)
    train(state, int(sys.argv[1]) if sys.argv[1:] else None)
    print("result:", state.step, hashlib.sha256(state.weights).hexdigest())


if __name__ == "__main__":
    main()
