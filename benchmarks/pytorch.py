"""The targets for PyTorch, beside Gloo."""

import numpy as np

from benchmarks import jobs, testnet
from benchmarks.jobs import Place, one_host
from benchmarks.measure import KIB, MIB, compare, median, single, size_label, slowest
from benchmarks.report import Report

OURS = "byteps_like torch"


def torch(report: Report) -> None:
    _all_reduce(report)
    if obstacle := testnet.obstacle():
        report.missing.add(f"PyTorch's training steps were left out: {obstacle}")
    else:
        _ddp(report)
        _crossing(report)


def _all_reduce(report: Report) -> None:
    lists = {**single(4 * KIB, 300), **single(16 * MIB, 15)}
    times = compare(report, {each: (each, one_host(2)) for each in (OURS, "Gloo")}, lists)
    report.times("One host, 2 ranks, `dist.all_reduce`", times)
    for size, bound in ((4 * KIB, 5), (16 * MIB, 2.5)):
        label = size_label(size)
        gain = times["Gloo"][label] / times[OURS][label]
        report.at_least(f"one host, `dist.all_reduce`, {label}", "speed ÷ Gloo's", gain, bound)


def _ddp(report: Report) -> None:
    entrants = {f"4 + {k}": (OURS, Place(4, k, 400)) for k in (0, 4)}
    entrants["Gloo"] = ("Gloo", Place(4, 0, 400))
    samples: dict[str, list[float]] = {name: [] for name in entrants}
    changes = []
    for _ in range(report.rounds):
        for name, (system, place) in entrants.items():
            ranks = jobs.run(system, place, "ddp", steps=4).ranks
            if len({rank["weights"] for rank in ranks}) != 1:
                raise SystemExit(f"the ranks of {name} ended with different weights")
            changes.append(ranks[0]["changes"])
            samples[name] += slowest(ranks, "step")
    if not np.allclose(changes, changes[-1], rtol=1e-3, atol=0):
        raise SystemExit("DDP did not train as it does on Gloo")
    times = {name: median(each) for name, each in samples.items()}
    table = {name: {"step": each} for name, each in times.items()}
    report.times("DDP, 16 MiB of gradients, 400 Mbit/s", table)
    for name, bound in (("4 + 0", 0.97), ("4 + 4", 1.35)):
        gain = times["Gloo"] / times[name]
        report.at_least(f"a DDP step, 400 Mbit/s, {name}", "speed ÷ Gloo's", gain, bound)


def _crossing(report: Report) -> None:
    """Two sizes, since what is left of the barrier takes the same time for any number of layers."""
    depths = {"16 MiB": 16, "32 MiB": 32}
    how = {"depths": depths, "rounds": report.rounds, "steps": 2}
    ranks = jobs.run(OURS, Place(2, 0, 400), "crossing", **how).ranks
    table = {
        size: {label: median(slowest((rank[size] for rank in ranks), label)) for label in labels}
        for size, labels in ranks[0].items()
    }
    report.times("Sleeping layers, 2 + 0, 400 Mbit/s", table)
    for size, times in table.items():
        ratio = times["overlap_forward"] / max(times["compute"], times["exchange"])
        work = f"a step with `overlap_forward`, 400 Mbit/s, {size}"
        report.at_most(work, "time ÷ the longer of compute and exchange", ratio, 1.15)
