"""Records a small job's timeline, and draws it for the manual.

python -m benchmarks.timeline_picture docs/images/timeline.png
"""

import json
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

import byteps_like as bps

Track = tuple[str, str]  # a process, and the track's name

_COLORS = {
    "waiting": "#e69f00",
    "queue": "#bbbbbb",
    "push": "#0072b2",
    "pull": "#56b4e9",
    "sum": "#009e73",
}


def train(path: str) -> None:
    """In the second of three steps, rank 1 is 250 ms late."""
    bps.init()
    gradient = np.ones(4 << 20, np.float32)
    bps.push_pull(gradient, "warm-up")
    bps.start_timeline(path)
    for step in (1, 2, 3):
        time.sleep(0.3 if (step, bps.rank()) == (2, 1) else 0.05)
        bps.push_pull(gradient, "gradient")
    bps.stop_timeline()


def spans_in(path: Path) -> dict[Track, list[dict[str, Any]]]:
    events = json.loads(path.read_bytes())
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if "_name" in e["name"]}
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X" and event["name"].split()[0] in _COLORS:
            process = names[event["pid"], None].partition(" (")[0]
            tracks[process, names[event["pid"], event["tid"]]].append(event)
    return {track: tracks[track] for track in sorted(tracks) if "gradient" in track[1]}


def draw(tracks: dict[Track, list[dict[str, Any]]], picture: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    figure = Figure(figsize=(9, 1.4 + 0.45 * len(tracks)), layout="constrained")
    axes = figure.subplots()
    start = min(span["ts"] for spans in tracks.values() for span in spans)
    for row, spans in enumerate(tracks.values()):
        for span in spans:
            left, width = (span["ts"] - start) / 1000, span["dur"] / 1000
            axes.barh(row, width, 0.7, left, color=_COLORS[span["name"].split()[0]])
            if span["name"].startswith("waiting") and width > 150:
                axes.text(left + width / 2, row, span["name"], ha="center", va="center")
    axes.set_yticks(range(len(tracks)), [f"{process}: {name}" for process, name in tracks])
    axes.invert_yaxis()
    axes.set_xlabel("ms")
    keys = [Patch(color=color, label=name) for name, color in _COLORS.items()]
    figure.legend(handles=keys, loc="outside upper right", ncols=len(keys), frameon=False)
    figure.savefig(picture, dpi=100)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "timeline.json")
        # With UCX the pieces travel as they do between hosts.
        bps.run(train, 2, servers=2, args=[str(path)], env={"BYTEPS_TRANSPORT": "ucx"})
        draw(spans_in(path), Path(sys.argv[1]))


if __name__ == "__main__":
    main()
