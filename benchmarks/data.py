"""What sharding files, evening out and the vote on stopping cost."""

import tempfile

from benchmarks.jobs import one_host, run
from benchmarks.measure import median
from benchmarks.report import Report

_OURS = "byteps_like tf"


def file_bytes(report: Report) -> None:
    """The files are even to within 2%, so the ranks pad a little."""
    for workers in (2, 4):
        with tempfile.TemporaryDirectory() as folder:
            shares = run(_OURS, one_host(workers), "file bytes", folder=folder, files=32).ranks
        work = f"32 TFRecord files of 2 MB, {workers} ranks"
        report.at_most(work, "bytes that a rank reads in an epoch ÷ its share", max(shares), 1.1)


def even_out(report: Report) -> None:
    for depth, layers in ((1, "2 layers"), (12, "13 layers")):
        plan = {"depth": depth, "steps": 100, "rounds": 5 * report.rounds}
        ranks = run(_OURS, one_host(2), "even out", **plan).ranks
        steps = {kind: median(times) for kind, times in ranks[0]["steps"].items()}
        report.times(f"a step of `fit`, {layers}", {"one host, 2 ranks": steps})
        share = max(100 * each["added"] / steps["plain"] for each in ranks)
        report.at_most(f"one host, `fit`, {layers}", "% of a step that `even_out` adds", share, 1)
