"""The targets for uneven workers and slow networks."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from benchmarks import jobs
from benchmarks.jobs import Place, one_host
from benchmarks.measure import MIB, median
from benchmarks.report import Report

OURS = "byteps_like tf"
CASTS_AND_COMPRESSORS = ["none", "fp16", "onebit()", "topk(0.01)", "randomk(0.1)", "dithering(7)"]
WITH_SGD = ["onebit(), SGD", "topk(0.01), SGD"]
AVERAGING = ["synchronous averaging", "pair averaging", "adaptive SGD", "local SGD", "DiLoCo"]


def compression(report: Report) -> None:
    steps = 3 * report.rounds
    ranks = jobs.run(OURS, Place(4, 4, 400), "compression", length=4 * MIB, steps=steps).ranks
    times, sent = {}, {}
    for label in ranks[0]:
        if len({rank[label]["bits"] for rank in ranks}) != 1:
            raise SystemExit(f"with {label} the ranks got different results")
        times[label] = median(list(map(max, *(rank[label]["times"] for rank in ranks))))
        sent[label] = max(rank[label]["sent"] for rank in ranks)
    rows = [[each, f"{sent[each] / 1e3:.0f}", f"{times[each] * 1e3:.0f}"] for each in times]
    report.table(["16 MiB, 4 + 4, 400 Mbit/s", "kB that a node sends", "ms"], rows)
    for label, fewer in (("onebit()", 25), ("topk(0.01)", 40)):
        work = f"{label}, 16 MiB, 4 + 4, 400 Mbit/s"
        report.at_least(work, "uncompressed bytes ÷ bytes", sent["none"] / sent[label], fewer)
        report.at_least(work, "speed ÷ uncompressed", times["none"] / times[label], 3)


def uneven_workers(report: Report) -> None:
    rates: dict[bool, list[float]] = {False: [], True: []}
    for _ in range(report.rounds):
        for mode, measured in rates.items():
            place = dataclasses.replace(one_host(4, 1), asynchronous=mode)
            pauses = [0.05, 0.05, 0.05, 0.2]
            measured.append(sum(jobs.run(OURS, place, "paced", pauses=pauses, seconds=10).ranks))
    gain = median(rates[True]) / median(rates[False])
    report.at_least("three workers at 50 ms, one at 200 ms", "async samples/s ÷ sync", gain, 2.5)


def accuracy(report: Report) -> None:
    methods = ["none", "onebit()", "topk(0.01)", "none, SGD", *WITH_SGD]
    curves = _train(one_host(4, 1), methods, seeds=[0, 1, 2], epochs=8, looks=1)
    finals = {method: [curve[-1][1] for curve in runs] for method, runs in curves.items()}
    means = {method: statistics.mean(each) for method, each in finals.items()}
    rows = [[m, ", ".join(f"{x:.2f}" for x in finals[m]), f"{means[m]:.2f}"] for m in finals]
    report.table(["Fashion-MNIST, 8 epochs", "test accuracy by seed (%)", "mean"], rows)
    for method in (each for each in means if not each.startswith("none")):
        loss = means["none, SGD" if method in WITH_SGD else "none"] - means[method]
        report.at_most(f"Fashion-MNIST, {method}", "points of accuracy lost", loss, 1)


def slow_link(report: Report) -> None:
    methods = CASTS_AND_COMPRESSORS + WITH_SGD + AVERAGING
    trained = _train(Place(4, 4, 200), methods, seeds=[0], epochs=4, looks=4)
    curves = {
        "synchronous" if method == "none" else method: each[0] for method, each in trained.items()
    }
    rows = [[method, f"{each[-1][0]:.1f}", f"{each[-1][1]:.1f}"] for method, each in curves.items()]
    report.table(["Fashion-MNIST, 4 epochs, 200 Mbit/s", "seconds", "test accuracy (%)"], rows)
    title = "Fashion-MNIST, 4 workers + 4 servers, emulated 200 Mbit/s links"
    report.curves("slow-link", (title, "seconds", "test accuracy (%)"), curves, lowest=75)


def _train(place: Place, methods: Sequence[str], **plan: Any) -> dict[str, Any]:
    """Asynchronous mode needs a job of its own."""
    curves: dict[str, Any] = jobs.run(OURS, place, "accuracy", methods=methods, **plan).ranks[0]
    place = dataclasses.replace(place, asynchronous=True)
    own = jobs.run(OURS, place, "accuracy", methods=["none"], **plan).ranks[0]
    return curves | {"asynchronous": own["none"]}
