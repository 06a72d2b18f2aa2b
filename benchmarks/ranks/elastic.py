"""`python -m benchmarks.ranks.elastic FAULT FOLDER`: times steps with 16 MiB of state."""

import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import byteps_like as bps

STEPS, FAULTY_STEP = 200, 20


def main(fault: str, folder: Path) -> None:
    bps.init()
    size, is_victim = bps.size(), bps.rank() == 0 and fault != "none"
    gradient = np.ones(4 << 20, np.float32)
    times: dict[str, list[float]] = {"step": [], "commit": [], "recovered": []}

    def train(state: Any) -> None:
        while state.step < (STEPS if fault == "none" else 2 * FAULTY_STEP):
            if is_victim and state.step == FAULTY_STEP:
                (folder / "fault").write_text(repr(time.time()))
                os.kill(os.getpid(), signal.Signals[fault])
            bps.barrier()
            began = time.perf_counter()
            state.weights += bps.push_pull(gradient)
            state.step += 1
            times["step"].append(time.perf_counter() - began)
            if bps.size() != size:
                times["recovered"].append(time.time())
            if state.step % 10 == 0:
                bps.barrier()
                began = time.perf_counter()
                state.commit()
                times["commit"].append(time.perf_counter() - began)
        if (state.weights != state.step).any():
            raise SystemExit("the weights are wrong")

    bps.elastic.run(train)(bps.elastic.ObjectState(weights=0 * gradient, step=0))
    (folder / f"{bps.rank()}.json").write_text(json.dumps(times))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
