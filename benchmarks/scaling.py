"""The targets for memory, idleness, growth and balance."""

from benchmarks import jobs
from benchmarks.jobs import Place, one_host
from benchmarks.measure import MIB, compare, single
from benchmarks.report import Report
from byteps_like.launcher.tools.models import MODELS
from byteps_like.launcher.tools.plan import predict

OURS = "byteps_like"
STEPS = 10_000


def memory(report: Report) -> None:
    lengths = MODELS["resnet50"]
    for where, place in (("one host", one_host(4)), ("4 nodes", Place(4))):
        ranks = jobs.run(OURS, place, "memory", lengths=lengths, steps=STEPS).ranks
        added, growth, per_name = (max(rank[key] for rank in ranks) for key in ranks[0])
        work = f"memory, {where}"
        measure = "PSS added beside a straggler ÷ (twice ResNet-50's gradients + 64 MiB)"
        report.at_most(work, measure, added / (8 * sum(lengths) + 64 * MIB), 1)
        report.at_most(work, "MiB of growth over 10,000 steps", growth / MIB, 1)
        report.at_most(work, "bytes for each new name", per_name, 100)


def idle(report: Report) -> None:
    share = max(jobs.run(OURS, one_host(4, servers=2), "idle", seconds=10).ranks)
    report.at_most("an idle job, 4 + 2", "% of a core in its busiest process", 100 * share, 1)


def growth(report: Report) -> None:
    lists = {**single(16 * MIB, 3), **single(160 * MIB, 1)}
    table = compare(report, {OURS: (OURS, Place(4, 4, 400))}, lists)
    report.times("400 Mbit/s, 4 + 4", table)
    ratio = table[OURS]["160 MiB"] / table[OURS]["16 MiB"]
    report.at_most("400 Mbit/s, 4 + 4", "time of 160 MiB ÷ that of 16 MiB", ratio, 11)

    lists = {f"{count} tensors": ([256] * count, 5) for count in (1000, 10_000)}
    places = {"one host": one_host(2), "400 Mbit/s, 2 + 2": Place(2, 2, 400)}
    table = compare(report, {name: (OURS, place) for name, place in places.items()}, lists)
    report.times("Tensors of 1 KiB", table)
    for name, times in table.items():
        ratio = times["10000 tensors"] / times["1000 tensors"]
        report.at_most(name, "time of 10,000 tensors ÷ that of 1,000", ratio, 11)


def crowd(report: Report) -> None:
    for where, place in (
        ("one host", one_host(64, servers=16)),
        ("8 nodes", Place(8, 16, per_node=8)),
    ):
        ranks = jobs.run(OURS, place, "exchange", lists=single(MIB, 3)).ranks
        report.at_least(
            f"64 workers + 16 servers, {where}", "ranks with right sums", len(ranks), 64
        )


def balance(report: Report) -> None:
    """Predicted from the real placement, not measured."""
    up_to_32 = [(n, k) for n in range(2, 33) for k in range(17)]
    for title, shapes, bound in (
        ("up to 32 + 16", up_to_32, 1.02),
        ("256 + 256", [(256, 256)], 1.1),
    ):
        for model, lengths in MODELS.items():
            worst = max(predict(n, k, 1e9, lengths).imbalance for n, k in shapes)
            report.at_most(
                f"placement of {model}, {title}", "busiest link ÷ ideal (predicted)", worst, bound
            )
