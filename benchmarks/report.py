"""Collects targets, times and plots, and writes them as Markdown."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Report:
    folder: Path
    rounds: int
    missing: set[str] = field(default_factory=set)
    targets: list[list[str]] = field(default_factory=list)
    sections: list[str] = field(default_factory=list)

    def at_least(self, work: str, measure: str, value: float, bound: float) -> None:
        self._target(work, measure, value, f"≥ {bound:g}", value >= bound)

    def at_most(self, work: str, measure: str, value: float, bound: float) -> None:
        self._target(work, measure, value, f"≤ {bound:g}", value <= bound)

    def times(self, title: str, rows: Mapping[str, Mapping[str, float]]) -> None:
        """A table of seconds, shown in milliseconds."""
        columns = list(dict.fromkeys(label for row in rows.values() for label in row))
        body = [
            [name, *(_figure(row[label] * 1e3) if label in row else "" for label in columns)]
            for name, row in rows.items()
        ]
        self.table([f"{title} (ms)", *columns], body)

    def table(self, header: Sequence[str], body: Sequence[Sequence[str]]) -> None:
        self.sections.append(_table(header, body))
        print(self.sections[-1], flush=True)

    def plot(
        self,
        name: str,
        titles: tuple[str, str, str],
        lines: Mapping[str, Mapping[int, float]],
        logarithmic: bool = False,
    ) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6.4, 4), layout="constrained")
        axes = figure.subplots()
        for label, points in lines.items():
            style = "k--" if label == "t_opt" else "o-"
            axes.plot(list(points), list(points.values()), style, label=label)
        ticks = sorted({x for points in lines.values() for x in points})
        if logarithmic:
            axes.set(xscale="log", yscale="log")
            axes.minorticks_off()
        else:
            axes.set_ylim(bottom=0)
        axes.set_xticks(ticks, [str(tick) for tick in ticks])
        axes.set(title=titles[0], xlabel=titles[1], ylabel=titles[2])
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(self.folder / f"{name}.png", dpi=100)
        self.sections.append(f"![{titles[0]}]({name}.png)")

    def curves(
        self,
        name: str,
        titles: tuple[str, str, str],
        lines: Mapping[str, Sequence[tuple[float, float]]],
        lowest: float,
    ) -> None:
        """Many lines, against a logarithmic x."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(9, 4.5), layout="constrained")
        axes = figure.subplots()
        for number, (label, points) in enumerate(lines.items()):
            axes.plot(
                *zip(*points, strict=True), ["o-", "s--", "^:"][number % 3], label=label, ms=3
            )
        axes.set(xscale="log", title=titles[0], xlabel=titles[1], ylabel=titles[2])
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_ylim(bottom=lowest)
        axes.grid(alpha=0.3, which="both")
        figure.legend(loc="outside right center")
        figure.savefig(self.folder / f"{name}.png", dpi=100)
        self.sections.append(f"![{titles[0]}]({name}.png)")

    def write(self) -> Path:
        table = _table(["Work", "Measure", "Result", "Target", ""], self.targets)
        path = self.folder / "results.md"
        path.write_text("\n\n".join([table, *sorted(self.missing), *self.sections]) + "\n")
        return path

    def _target(self, work: str, measure: str, value: float, bound: str, met: bool) -> None:
        verdict = "" if math.isnan(value) else "met" if met else "**missed**"
        self.targets.append([work, measure, _figure(value), bound, verdict])
        print(" | ".join(self.targets[-1]), flush=True)


def _figure(value: float) -> str:
    if math.isnan(value):
        return "missing"
    if 0.9 < value < 1.2:  # where the tightest targets lie
        return f"{value:.3f}"
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _table(header: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    rows = [header, ["---"] * len(header), *body]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
