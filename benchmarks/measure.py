"""Takes measurements in interleaved rounds, so that a busy spell affects all systems alike."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from benchmarks import jobs
from benchmarks.jobs import Place
from benchmarks.peers import MissingPeerError
from benchmarks.report import Report

KIB, MIB = 1 << 10, 1 << 20
Lists = Mapping[str, tuple[Sequence[int], int]]
_K = TypeVar("_K", bound=Hashable)


def size_label(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB"


def single(size: int, steps: int) -> Lists:
    return {size_label(size): ([size // 4], steps)}


def slowest(ranks: Iterable[Mapping[str, Any]], label: str) -> list[float]:
    """A step takes as long as its slowest rank."""
    return [max(step) for step in zip(*(rank[label] for rank in ranks), strict=True)]


def compare(
    report: Report, entrants: Mapping[_K, tuple[str, Place]], lists: Lists
) -> dict[_K, dict[str, float]]:
    """The median seconds of each list, for each entrant. They are NaN for a missing peer."""
    samples: dict[_K, dict[str, list[float]]] = {key: defaultdict(list) for key in entrants}
    for _ in range(report.rounds):
        for key, (system, place) in entrants.items():
            try:
                ranks = jobs.run(system, place, "exchange", lists=lists).ranks
            except MissingPeerError as error:
                report.missing.add(str(error))
                continue
            for label in lists:
                samples[key][label] += slowest(ranks, label)
    return {key: {label: median(each[label]) for label in lists} for key, each in samples.items()}


def median(samples: Sequence[float]) -> float:
    return statistics.median(samples) if samples else float("nan")
