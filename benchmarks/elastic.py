"""The targets of elastic training: how soon a job recovers, and what that readiness costs."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import jobs
from benchmarks.measure import MIB, median, slowest
from benchmarks.peers import ROOT
from benchmarks.report import Report

HEARTBEAT_TIMEOUT = 5
_ELASTIC = ["--min-np", "2", "--max-restarts", "0"]


def recovery(report: Report) -> None:
    """Rank 0 of three fails, so the state has to come from another."""
    for transport in ("shm", "ucx"):
        for fault, name, bound in (
            ("SIGKILL", "kill", 2),
            ("SIGSTOP", "freeze", HEARTBEAT_TIMEOUT + 2),
        ):
            runs = [
                _run(fault, [*_ELASTIC, "--transport", transport]) for _ in range(report.rounds)
            ]
            worst = max(rank["recovered"][0] - began for ranks, began in runs for rank in ranks)
            work = f"elastic, 16 MiB of state, {transport}, {name}"
            report.at_most(work, "seconds until the survivors' next step, at worst", worst, bound)


def overhead(report: Report) -> None:
    samples: dict[str, dict[str, list[float]]] = {}
    for _ in range(3 * report.rounds):
        for name, options in (("fixed", []), ("elastic", _ELASTIC)):
            ranks, own = (
                _run("none", options)[0],
                samples.setdefault(name, {"step": [], "commit": []}),
            )
            for label, times in own.items():
                times += slowest(ranks, label)
    table = {name: {label: median(x) for label, x in own.items()} for name, own in samples.items()}
    report.times("3 workers + 1, 16 MiB of state", table)
    ratio = table["elastic"]["step"] / table["fixed"]["step"]
    report.at_most("elastic, nothing fails", "step time ÷ a fixed job's", ratio, 1.02)


def joining_servers(report: Report) -> None:
    with tempfile.TemporaryDirectory() as folder:
        place = jobs.Place(4, 4, 400, spares_wait_for=f"{folder}/start")
        plan = {"length": 4 * MIB, "steps": 3 * report.rounds, "signal": place.spares_wait_for}
        ranks = jobs.run("byteps_like", place, "joining", **plan).ranks
    before, after = (median(list(map(max, *phase))) for phase in zip(*ranks, strict=True))
    report.times("400 Mbit/s, 4 workers", {"16 MiB": {"alone": before, "4 servers joined": after}})
    report.at_least("elastic, 4 servers join 4 workers", "speed ÷ that before", before / after, 1)


def _run(fault: str, options: list[str]) -> tuple[list[Any], float]:
    """The ranks' times, and that of the fault."""
    launcher = [str(Path(sys.executable).with_name("bpslaunch")), "-np", "3", "--servers", "1"]
    settings = os.environ | {"BYTEPS_HEARTBEAT_TIMEOUT": str(HEARTBEAT_TIMEOUT)}
    with tempfile.TemporaryDirectory() as folder:
        command = [
            *launcher,
            *options,
            sys.executable,
            "-m",
            "benchmarks.ranks.elastic",
            fault,
            folder,
        ]
        done = subprocess.run(
            command, env=settings, cwd=ROOT, capture_output=True, text=True, timeout=300
        )
        if done.returncode != 0:
            raise RuntimeError(f"the elastic job failed:\n{done.stderr[-4000:]}")
        ranks = [json.loads(each.read_text()) for each in Path(folder).glob("*.json")]
        return ranks, 0.0 if fault == "none" else float(Path(folder, "fault").read_text())
