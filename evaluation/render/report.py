"""A run as one page of tables and charts, which needs no network and runs no script."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from evaluation.outcomes import MEASURES, Outcome
from evaluation.render import Result, Table, summary, table
from evaluation.render.verdict import before_and_after, by_task, questions_table, rivals_table, standing_table
from evaluation.result import by_answer, outcomes_by_model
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
PAGE = """<!doctype html><html lang="en">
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
</style>
{% macro show(blocks) %}{% for block in blocks if block %}
  {% if block is string %}<p>{{ block }}</p>
  {% else %}<table><tr>{% for cell in block[0] %}<th>{{ cell }}</th>{% endfor %}</tr>
    {% for row in block[1:] %}<tr>{% for cell in row %}<td>{{ breakable(cell|e)|safe }}</td>{% endfor %}</tr>
  {% endfor %}</table>{% endif %}
{% endfor %}{% endmacro %}
{% macro folded(title, open) %}<details{{ " open" if open }}><summary>{{ title }}</summary>{{ caller() }}</details>
{% endmacro %}
<title>{{ name }}</title><h1>{{ name }}</h1>
<p class="verdict">{{ headline }}</p>{{ show([remarks]) }}
{% for warning in warnings %}<p class="warning">Warning: {{ warning }}</p>{% endfor %}
{{ show(standing) }}
{% if training %}<h2>Training</h2><div class="charts">{{ training|safe }}</div>{% endif %}
{% if change %}<h2>Before and after</h2>{{ show(change) }}{% endif %}
{% for task, blocks in tasks %}{% call folded(task, false) %}{{ show(blocks) }}{% endcall %}{% endfor %}
{% if sureness %}<h2>How sure is it?</h2><p>{{ fit }}</p><div class="charts">{{ sureness|safe }}</div>{% endif %}
{% if questions %}<h2>What is wrong</h2>{% endif %}
{% for (question, worst, confusion), all in questions %}{% call folded(question, loop.length == 1) %}
  {{ show([worst, confusion]) }}
  {% if all|length > worst|length %}{% call folded("Every answer", false) %}{{ show([all]) }}{% endcall %}{% endif %}
{% endcall %}{% endfor %}
{% if errors %}{{ show([errors]) }}<p>All the wrong rows are in <a href="wrong.csv">wrong.csv</a>.</p>{% endif %}
{% if samples %}<h2>Evenly spaced replies</h2>{{ show([samples]) }}{% endif %}
{% if resources %}<h2>Cost, speed and memory</h2>{{ show([resources]) }}{% endif %}
<h2>Settings</h2>{% call folded("config.json", false) %}<pre>{{ settings }}</pre>{% endcall %}
</html>"""


def page(name: str, metrics: Sequence[Result], files: Result) -> str:
    """`files` holds the run's JSON files by their stem. All but "config" may be missing."""
    result = files.get("eval", {})
    verdict = result.get("verdict", f"No verdict: the run has {len(metrics)} steps and no final evaluation.")
    headline, _, remarks = verdict.partition("\n")
    with matplotlib.rc_context(STYLE):
        parts = _evaluation(result, outcomes_by_model(files), files["eval-after"]) if result else {}
        parts["training"] = "".join(map(_svg, _training(metrics, files.get("anchor"))))
    parts["resources"] = _resources(metrics, result, files.get("paths", {}))
    parts["settings"] = json.dumps(files["config"], indent=2)
    template = jinja2.Template(PAGE, autoescape=True)
    return template.render(parts, name=name, headline=headline, remarks=remarks, breakable=_breakable)


def _breakable(html: str) -> str:
    """On a narrow screen, a long name may break at an underscore, and an interval should not break at all."""
    return re.sub(r"(?<=\d,) (?=\S+\])", "&nbsp;", html).replace("_", "_<wbr>")


def _evaluation(result: Result, outcomes: dict[str, list[Outcome]], last: Result) -> dict[str, Any]:
    after, fitted = outcomes["after"], result["probabilities"]
    corrections = map(summary.correction_summary, result["judge"]["corrections"])
    return {
        "warnings": result["warnings"],
        "standing": [standing_table(result), questions_table(result), *corrections],
        "change": before_and_after(result),
        "tasks": [(task, [rivals_table(rivals), *before_and_after(part)]) for task, part, rivals in by_task(result)],
        "sureness": "".join(map(_svg, _sureness(fitted or last["overall"]))),
        "fit": summary.temperature_summary(fitted) if fitted else "No temperature was fitted.",
        "questions": [(summary.mistakes(scores), summary.answers_table(scores)) for scores in by_answer(after)],
        "errors": summary.errors_table(after),
        "samples": _samples(outcomes),
    }


def _samples(outcomes: dict[str, list[Outcome]]) -> Table:
    def reply(outcome: Outcome) -> str:
        right = None if outcome.failure or outcome.f1 is not None else MEASURES["accuracy"](outcome)
        marks = filter(None, ["" if right is None else "right" if right else "wrong", summary.marks_of(outcome)])
        return f"{outcome.text}\n({mark})" if (mark := ", ".join(marks)) else outcome.text

    rows = []
    for example in summary.evenly_spaced(outcomes, SAMPLES):
        new = example["after"]
        truths = ["" if truth is None else as_text(truth) for truth in (new.label, new.judged)]
        rows.append([new.state, *truths, *map(reply, example.values())])
    return table(["state", "label", "judge", *outcomes], rows)


def _resources(metrics: Sequence[Result], result: Result, paths: Result) -> Table:
    facts: dict[str, str] = {}
    if result and result["judge"]["name"]:
        usage = Usage(**result["judge"]["usage"])
        facts["Judge"] = f"{result['judge']['name']}: {usage if usage.requests else 'no requests over HTTP'}"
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


def _training(metrics: Sequence[Result], anchor: Result | None) -> Iterator[Any]:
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
    # A reward of 0 is news. Any other metric that was always 0 is of something that the run did not have.
    had = {key for step in metrics for key, value in step.items() if value or (value == 0 and key in ("reward", *keys))}
    if anchor:
        yield _anchor(anchor)
    for title, series in charts.items():
        if series := {label: key for label, key in series.items() if key in had}:
            yield _curves(title, metrics, series)


def _curves(title: str, metrics: Sequence[Result], series: dict[str, str]) -> Any:
    """`series` maps a label to a metric."""
    axes = _axes(title, xlabel="step")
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


def _sureness(scores: Result) -> Iterator[Any]:
    if bins := scores["calibration"]:
        confidences, accuracies, counts = ([bin_[key] for bin_ in bins] for key in ("confidence", "accuracy", "n"))
        axes = _axes("Calibration (a dot's area is its number of problems)", xlabel="probability", ylabel="accuracy")
        axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=1)
        axes.scatter(confidences, accuracies, [300 * count / sum(counts) for count in counts], alpha=0.7)
        yield axes
    if points := scores.get("coverage"):
        axes = _axes("Accuracy against coverage", xlabel="the share answered, surest first", ylabel="accuracy")
        axes.plot([point["coverage"] for point in points], [point["accuracy"] for point in points], marker=".")
        yield axes


def _axes(title: str, **labels: str) -> Any:
    """A chart either goes by step, or has shares on both of its axes."""
    axes = Figure(figsize=(4.6, 3.0), layout="constrained").add_subplot(title=title, **labels)
    if labels["xlabel"] == "step":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    else:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return axes


def _svg(axes: Any) -> str:
    if labels := axes.get_legend_handles_labels()[1]:
        columns = max(1, LEGEND_WIDTH // (max(map(len, labels)) + 5))  # 5 characters for a line and a gap
        axes.figure.legend(loc="outside lower center", ncols=columns, columnspacing=1, handlelength=1.2, fontsize=8)
    out = io.StringIO()
    axes.figure.savefig(out, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return out.getvalue()[out.getvalue().index("<svg") :]
