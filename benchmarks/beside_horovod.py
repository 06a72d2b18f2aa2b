"""The other collectives and the training paths, beside Horovod's."""

from collections import defaultdict
from typing import Any

import numpy as np

from benchmarks import jobs
from benchmarks.jobs import Place, one_host
from benchmarks.measure import KIB, MIB, median, size_label, slowest
from benchmarks.peers import ON_2_15, MissingPeerError
from benchmarks.ranks.exchange import WARM_UP
from benchmarks.report import Report

OURS, PEER = "byteps_like as Horovod", "Horovod"
TIMED = OURS + ON_2_15, PEER
REDUCTIONS = ["Min", "Max", "Product", "scaled"]
MOVES = ["sparse", "broadcast", "allgather", "alltoall", "reducescatter"]
GROUPS = ["grouped_allreduce", "grouped_allgather", "grouped_reducescatter"]


def collectives_on_host(report: Report) -> None:
    for size, steps in ((16 * KIB, 100), (16 * MIB, 8)):
        title = f"one host, 2 ranks, {size_label(size)}"
        _compare(report, title, one_host(2), size, steps=steps, with_small=size < MIB)


def collectives_on_network(report: Report) -> None:
    _compare(report, "4 nodes, 400 Mbit/s, 4 MiB", Place(4, 0, 400), 4 * MIB, steps=3)


def collective_traffic(report: Report) -> None:
    """All that the first node's interface sent. It holds the broadcast's root."""
    # With a fixed size of pieces, the job sends nothing to measure its network at the start.
    place = Place(3, per_node=2, environment={"BYTEPS_PARTITION_BYTES": "32KiB"})
    size, steps = 6 * MIB, 6
    # In tensors: its own once; the others' to share them out; what the other nodes take.
    least = {"broadcast": 1, "allgather": 4, "sparse": 4, "alltoall": 4 / 3, "reducescatter": 2 / 3}
    for name, tensors in least.items():
        sent = jobs.run(OURS, place, "collectives", lengths={name: size // 4}, steps=steps)
        ratio = sent.first_node_sent / ((WARM_UP + steps) * size * tensors)
        report.at_most(
            f"3 nodes of 2 workers, {name}", "bytes a node sends ÷ the least", ratio, 1.03
        )


def parity(report: Report) -> None:
    try:
        expected = jobs.run(PEER, one_host(2), "parity").ranks
    except MissingPeerError as error:
        report.missing.add(str(error))
        return
    systems = {"Keras 2.15": OURS + ON_2_15, "tf_keras": f"{OURS} on tf_keras", "Keras 3": OURS}
    for keras, system in systems.items():
        try:
            ranks = jobs.run(system, one_host(2), "parity").ranks
        except MissingPeerError as error:
            report.missing.add(str(error))
            continue
        differences = {
            label: max(
                float(np.abs(np.subtract(own[label], theirs[label])).max())
                for own, theirs in zip(ranks, expected, strict=True)
            )
            for label in expected[0]
        }
        print(*(f"{keras}, {label}: {each:.2g}" for label, each in differences.items()), sep="\n")
        work = f"{len(differences)} Horovod programs on {keras}"
        largest = float(np.max(list(differences.values())))
        report.at_most(work, "largest difference from Horovod's numbers", largest, 1e-5)


def _compare(report: Report, title: str, place: Place, size: int, **options: Any) -> None:
    # A group has four tensors, and so the same bytes in all.
    lengths = dict.fromkeys(REDUCTIONS + MOVES, size // 4) | dict.fromkeys(GROUPS, size // 16)
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(report.rounds):
        for system in TIMED:
            try:
                ranks = jobs.run(system, place, "collectives", lengths=lengths, **options).ranks
            except MissingPeerError as error:
                report.missing.add(str(error))
                continue
            for label in ranks[0]:
                samples[label][system] += slowest(ranks, label)
    times = {label: {s: median(each[s]) for s in TIMED} for label, each in samples.items()}
    report.times(f"Collectives, {title}", times)
    gains = {label: each[PEER] / each[OURS + ON_2_15] for label, each in times.items()}
    worst = min(gains, key=gains.__getitem__)
    report.at_least(
        title, f"speed ÷ Horovod's, in the closest collective ({worst})", gains[worst], 1
    )
