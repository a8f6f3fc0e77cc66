"""A run as one page of tables and charts, which needs no network and runs no script."""

import io
import json
import re
from collections.abc import Mapping, Sequence
from html import escape
from statistics import fmean, median
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from evaluation.outcomes import MEASURES, Outcome
from evaluation.render import Block, Result, Table, summary, table
from evaluation.render.verdict import before_and_after, by_task, rivals_table, standing_table
from evaluation.result import by_answer, outcomes_of
from judge.meter import Usage
from judge.types import as_text

SAMPLES = 12
LEGEND_WIDTH = 66  # Characters
SMOOTHED_FROM = 30  # Points in a curve
SHARES = {"flat groups": "frac_reward_zero_std", "malformed replies": "malformed", "judge failed": "judge/failed"}
SHARES |= {"all wrong, yet ranked": "judge/ranks_wrong_groups", "calls that fail": "tools/failure_frequency"}
SHARES |= {"violate a gate": "violated", "groups that all violate": "frac_all_violate"}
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
# A line that starts with ".verdict { font-size" is how a report is told from a user's own file of that name.
HEAD = """<!doctype html><html lang="en">
<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1rem; color: #666 } h2 { font-size: 1.15rem; margin-top: 2rem } summary { cursor: pointer }
.verdict { font-size: clamp(1.1rem, 3vw, 1.35rem); border-left: 5px solid #1f77b4; padding-left: 1rem }
p, pre { white-space: pre-wrap; overflow-wrap: anywhere } .warning { background: #fff4dc; padding: .5rem 1rem }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)); gap: 1rem }
svg { width: 100%; height: auto } table { display: block; overflow-x: auto; border-collapse: collapse; margin: 1rem 0 }
td, th { text-align: left; vertical-align: top; padding: .3rem 1.2rem .3rem 0; border-bottom: 1px solid #e8e8e8 }
td { white-space: pre-wrap; overflow-wrap: break-word; max-width: min(36rem, 50vw) }
@media (max-width: 40rem) { td, th { font-size: .72rem; padding-right: .35rem } }
</style>"""


def page(name: str, metrics: Sequence[Result], files: Result) -> str:
    """`files` holds the run's JSON files by their stem. All but "config" may be missing."""
    result = files.get("eval", {})
    verdict = result.get("verdict", f"No verdict: the run has {len(metrics)} steps and no final evaluation.")
    headline, _, remarks = verdict.partition("\n")
    parts = [
        HEAD,
        f"<title>{escape(name)}</title><h1>{escape(name)}</h1>",
        f'<p class="verdict">{escape(headline)}</p>',
    ]
    parts += [
        _html(remarks),
        *(f'<p class="warning">Warning: {escape(text)}</p>' for text in result.get("warnings", ())),
    ]
    sections = {"Training": _training(metrics, files.get("anchor"))}
    if result:
        parts += [
            _html(standing_table(result), *map(summary.correction_summary, result["judge"].get("corrections", ())))
        ]
        before, after = outcomes_of(files["eval-before"]), outcomes_of(files["eval-after"])
        sections["Before and after"] = _html(*before_and_after(result))
        sections["Each task"] = "".join(
            _folded(task, _html(rivals_table(rivals), *before_and_after(part)))
            for task, part, rivals in by_task(result)
        )
        sections["How sure is it?"] = _probabilities(result.get("probabilities"), files["eval-after"]["overall"])
        sections["What is wrong"] = _mistakes(after)
        sections["Evenly spaced replies"] = _html(_samples(before, after))
    sections["Cost, speed and memory"] = _html(_resources(metrics, result, files.get("paths", {})))
    sections["Settings"] = _folded("config.json", f"<pre>{escape(json.dumps(files['config'], indent=2))}</pre>")
    return "\n".join([*parts, *(f"<h2>{title}</h2>{body}" for title, body in sections.items() if body), "</html>\n"])


def _html(*blocks: Block) -> str:
    def row(cells: Sequence[str], tag: str = "td") -> str:
        text = "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells)
        # On a narrow screen, a long name may break at an underscore, and an interval should not break at all.
        return "<tr>" + re.sub(r"(?<=\d,) (?=\S+\])", "&nbsp;", text).replace("_", "_<wbr>") + "</tr>"

    def element(block: Block) -> str:
        if isinstance(block, str):
            return f"<p>{escape(block)}</p>"
        return f"<table>{row(block[0], 'th')}{''.join(map(row, block[1:]))}</table>"

    return "\n".join(map(element, filter(None, blocks)))


def _folded(title: str, body: str, is_open: bool = False) -> str:
    return f"<details{' open' * is_open}><summary>{escape(title)}</summary>{body}</details>"


def _mistakes(outcomes: Sequence[Outcome]) -> str:
    questions, parts = by_answer(outcomes), []
    for scores in questions:
        body = _html(summary.answers_table(scores, summary.WORST), summary.confusion_table(scores))
        if (count := len(scores["answers"])) > summary.WORST:
            body += _folded(f"All {count} answers", _html(summary.answers_table(scores)))
        parts.append(_folded(scores["question"], body, is_open=len(questions) == 1))
    if surest := summary.errors_table(outcomes):
        parts += [_html(surest), '<p>All the wrong rows are in <a href="wrong.csv">wrong.csv</a>.</p>']
    return "".join(parts)


def _samples(before: Sequence[Outcome], after: Sequence[Outcome]) -> Table:
    def reply(outcome: Outcome) -> str:
        right = MEASURES["accuracy"](outcome)
        mark = outcome.failure or ("" if right is None else "right" if right else "wrong")
        return f"{outcome.text}\n({mark})" if mark else outcome.text

    rows = []
    for old, new in summary.evenly_spaced(before, after, SAMPLES):
        truths = ["" if truth is None else as_text(truth) for truth in (new.label, new.judged)]
        rows.append([new.state, *truths, reply(old), reply(new)])
    return table(["state", "label", "judge", "before", "after"], rows)


def _resources(metrics: Sequence[Result], result: Result, paths: Result) -> Table:
    facts = {}
    if result and result["judge"]["name"]:
        usage = Usage(**result["judge"]["usage"])
        facts |= {
            "Judge": result["judge"]["name"],
            "Its cost": str(usage) if usage.requests else "no requests over HTTP",
        }
    if times := [step["step_time"] for step in metrics]:
        facts["Speed"] = f"{median(times):.2f} s a step (median), {sum(times) / 60:.1f} minutes for {len(times)} steps"
    if result.get("peak_memory"):
        facts["Peak memory"] = f"{result['peak_memory'] / 1e9:.1f} GB"
    if paths:
        facts["Device"] = f"{paths['device']}, {'bf16' if paths['bf16'] or paths.get('bf16_products') else 'fp32'}"
    if paths.get("update_passes"):
        counts = ", ".join(f"{count} with {attention}" for attention, count in paths["update_passes"].items())
        replayed = f"; {paths['replayed_passes']} of them as CUDA graphs" if paths["replayed_passes"] else ""
        facts["Passes of the update, since the run last started"] = counts + replayed
    return table(["", ""], facts.items())


def _training(metrics: Sequence[Result], anchor: Result | None) -> str:
    keys = dict.fromkeys(key for step in metrics for key in step if "rewards/" in key and key.endswith("/mean"))
    rewards = {key.removeprefix("tasks/").replace("rewards/", "").removesuffix("/mean"): key for key in keys}
    charts = {
        "Loss": {} if any("reward" in step for step in metrics) else {"": "loss"},
        "Reward and its parts, before weighting": {"total": "reward", **rewards},
        "Matches its teacher, on the development rows": {"": "development/score"},
        "Shares": SHARES,
        "Entropy of a token": {"": "entropy"},
        "KL from the reference": {"": "kl"},
    }
    with matplotlib.rc_context(STYLE):
        drawn = [_anchor(anchor)] if anchor else []
        return _grid(drawn + [axes for title, series in charts.items() if (axes := _curves(title, metrics, series))])


def _curves(title: str, metrics: Sequence[Result], series: Mapping[str, str]) -> Any:
    """`series` maps a label to a metric. One that was always 0 or absent is of something that the run did not have."""
    series = {label: key for label, key in series.items() if any(step.get(key) for step in metrics)}
    axes = _axes(title, xlabel="step") if series else None
    for label, key in series.items():
        steps, values = zip(*((step["step"], step[key]) for step in metrics if step.get(key) is not None), strict=True)
        marker = "." if len(steps) < 20 else None
        # The space keeps matplotlib from hiding a name that starts with "_".
        (line,) = axes.plot(steps, smoothed(values), label=label and f" {label}", linewidth=1.4, marker=marker)
        axes.plot(steps, values, color=line.get_color(), linewidth=0.7, alpha=0.2)
    return axes


def smoothed(values: Sequence[float]) -> list[float]:
    """Each as the mean of those around it. The window narrows towards the start, so that a steep one is not bent."""
    reach = max(2, len(values) // 40) if len(values) >= SMOOTHED_FROM else 0
    return [fmean(values[at - min(at, reach) : at + min(at, reach) + 1]) for at in range(len(values))]


def _anchor(record: Result) -> Any:
    looks, axes = record["looks"], _axes("The judge against the anchor, on the development set", xlabel="step")
    for key, label in (("reward", "training reward"), ("anchor", f"anchor ({record['instrument']})")):
        axes.plot([look["step"] for look in looks], [look[key] for look in looks], marker=".", label=label)
    axes.axvline(record["best"], color="green", linestyle=":", label="best")
    if held := [look["step"] for look in looks if look["state"] == "hold"]:
        axes.axvline(held[0], color="red", linestyle="--", label="hold")
    axes.set_ylim(min(0, *(look["reward"] for look in looks)), 1)
    return axes


def _probabilities(tempered: Result | None, overall: Result) -> str:
    found = tempered or overall
    if not (bins := found["calibration"]):
        return ""
    with matplotlib.rc_context(STYLE):
        title = "Calibration (a dot's area is its number of problems)"
        charts = [_axes(title, xlabel="the model's probability", ylabel="accuracy")]
        confidences, accuracies, counts = ([bin_[key] for bin_ in bins] for key in ("confidence", "accuracy", "n"))
        charts[0].plot([0, 1], [0, 1], color="#bbbbbb", linewidth=1)
        charts[0].scatter(confidences, accuracies, [300 * count / sum(counts) for count in counts], alpha=0.7)
        if points := found.get("coverage"):
            charts += [_axes("Accuracy against coverage", xlabel="the share answered, surest first", ylabel="accuracy")]
            charts[1].plot([at["coverage"] for at in points], [at["accuracy"] for at in points], marker=".")
        how = summary.temperature_summary(tempered) if tempered else "These are of whole replies, with no temperature."
        return _html(how) + _grid(charts)


def _axes(title: str, **labels: str) -> Any:
    """A chart either goes by step, or has shares on both of its axes."""
    axes = Figure(figsize=(4.6, 3.0), layout="constrained").add_subplot(title=title, **labels)
    if labels["xlabel"] == "step":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    else:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return axes


def _grid(charts: Sequence[Any]) -> str:
    svgs = []
    for axes in charts:
        if labels := axes.get_legend_handles_labels()[1]:
            columns = max(1, LEGEND_WIDTH // (max(map(len, labels)) + 5))  # 5 characters for a line and a gap
            axes.figure.legend(loc="outside lower center", ncols=columns, columnspacing=1, handlelength=1.2, fontsize=8)
        out = io.StringIO()
        axes.figure.savefig(out, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        svgs.append(out.getvalue()[out.getvalue().index("<svg") :])
    return f'<div class="charts">{"".join(svgs)}</div>' if svgs else ""
