"""The report's charts, as SVG."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

LEGEND_WIDTH = 66  # Characters
SMOOTHED_FROM = 30  # Points in a curve
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "typed-grpo",
    "text.parse_math": False,  # A reward's name is the user's text.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.grid": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}


@contextmanager
def _chart(title: str, out: io.StringIO) -> Iterator[Any]:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(4.6, 3.0), layout="constrained")
        axes = figure.subplots()
        axes.set_title(title)
        yield axes
        if labels := axes.get_legend_handles_labels()[1]:
            columns = max(1, LEGEND_WIDTH // (max(map(len, labels)) + 5))  # 5 characters for a line and a gap
            figure.legend(loc="outside lower center", ncols=columns, columnspacing=1, handlelength=1.2, fontsize=8)
        figure.savefig(out, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))


def _svg(out: io.StringIO) -> str:
    return out.getvalue()[out.getvalue().index("<svg") :]


def _by_step(axes: Any) -> None:
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def curves(title: str, metrics: Sequence[Mapping[str, Any]], series: Mapping[str, str]) -> str:
    """`series` maps a label to a metric. Nothing is drawn, and "" returned, if none was logged."""
    logged = {label: [step for step in metrics if step.get(key) is not None] for label, key in series.items()}
    if not any(logged.values()):
        return ""
    with _chart(title, out := io.StringIO()) as axes:
        for label, steps in logged.items():
            if steps:
                numbers, values = [step["step"] for step in steps], [step[series[label]] for step in steps]
                style = {"linewidth": 1.4, "marker": "." if len(steps) < 20 else None}
                (line,) = axes.plot(numbers, smoothed(values), label=f" {label}" if len(series) > 1 else None, **style)
                axes.plot(numbers, values, color=line.get_color(), linewidth=0.7, alpha=0.2)
        _by_step(axes)
    return _svg(out)


def smoothed(values: Sequence[float]) -> list[float]:
    """Each as the mean of those around it. The window narrows towards the start, so that a steep one is not bent."""
    reach = max(2, len(values) // 40) if len(values) >= SMOOTHED_FROM else 0
    return [fmean(values[at - min(at, reach) : at + min(at, reach) + 1]) for at in range(len(values))]


def anchor(record: Mapping[str, Any], title: str = "The judge against the anchor, on the development set") -> str:
    looks, steps = record["looks"], [own["step"] for own in record["looks"]]
    with _chart(title, out := io.StringIO()) as axes:
        axes.plot(steps, [own["reward"] for own in looks], marker=".", label="training reward")
        axes.plot(steps, [own["anchor"] for own in looks], marker=".", label=f"anchor ({record['instrument']})")
        axes.axvline(record["best"], color="green", linestyle=":", label="best")
        if held := [own["step"] for own in looks if own["state"] == "hold"]:
            axes.axvline(held[0], color="red", linestyle="--", label="hold")
        axes.set_ylim(min(0, *(own["reward"] for own in looks)), 1)
        _by_step(axes)
    return _svg(out)


def before_and_after(result: Mapping[str, Any], names: Mapping[str, str]) -> str:
    shown = {name: title for name, title in names.items() if result["after"][name] is not None}
    with _chart("Held-out problems, with 95% intervals", out := io.StringIO()) as axes:
        for side, shift, colour in (("before", -0.12, "grey"), ("after", 0.12, "C0")):
            places = [number + shift for number in range(len(shown))]
            intervals = [result[side][f"{name}_interval"] for name in shown]
            axes.hlines(places, [low for low, _ in intervals], [high for _, high in intervals], color=colour)
            axes.plot([result[side][name] for name in shown], places, "o", color=colour, label=side, clip_on=False)
        axes.set(yticks=range(len(shown)), yticklabels=shown.values(), xlim=(0, 1), ylim=(len(shown) - 0.5, -0.5))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return _svg(out)


def calibration(sides: Mapping[str, Sequence[Mapping[str, float]]]) -> str:
    if not any(sides.values()):
        return ""
    with _chart("Calibration (a dot's area is its number of problems)", out := io.StringIO()) as axes:
        axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=1)
        for (side, bins), colour in zip(sides.items(), ("grey", "C0")[-len(sides) :], strict=True):
            sizes = [300 * own["n"] / sum(other["n"] for other in bins) for own in bins]
            points = [own["confidence"] for own in bins], [own["accuracy"] for own in bins]
            axes.scatter(*points, sizes, color=colour, alpha=0.7, label=side)
        axes.set(xlabel="the model's probability", ylabel="accuracy", xlim=(0, 1.03), ylim=(-0.05, 1.05))
    return _svg(out)


def coverage(points: Sequence[Mapping[str, float]]) -> str:
    if not points:
        return ""
    with _chart("Accuracy against coverage", out := io.StringIO()) as axes:
        axes.plot([own["coverage"] for own in points], [own["accuracy"] for own in points], marker=".")
        axes.set(xlabel="the share of problems answered, surest first", ylabel="accuracy on those")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
    return _svg(out)
