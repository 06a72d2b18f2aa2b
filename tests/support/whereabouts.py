"""A worker that checks a sum, and says where it is. It then waits for the file HOLD, if set."""

import json
import os
import socket
import sys
import time
from pathlib import Path

import numpy as np

import byteps_like as bps


def exchange():
    total = bps.push_pull(np.full(1 << 20, bps.rank() + 1, np.float32), "gradient", bps.Sum)
    assert (total == bps.size() * (bps.size() + 1) // 2).all(), "a wrong sum"


bps.init()
exchange()
report = {
    **{name: getattr(bps, name)() for name in ("rank", "size", "local_rank", "local_size")},
    "host": socket.gethostname(),
    "arguments": sys.argv[1:],
    "folder": str(Path.cwd()),
    "tag_of_rank_0": bps.broadcast_object(os.environ.get("TAG")),
    "variables": {name: os.environ.get(name) for name in os.environ.get("TF_SHOW", "").split()},
}
os.write(1, f"whereabouts {json.dumps(report)}\n".encode())
while "HOLD" in os.environ and not Path(os.environ["HOLD"]).exists():
    time.sleep(0.05)
exchange()
