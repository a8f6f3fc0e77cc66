"""A run as one page that needs no network and runs no script."""

import json
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from statistics import median
from typing import Any

from evaluation.outcomes import MEASURES, Outcome
from evaluation.render import charts
from evaluation.render.mistakes import WORST, answers_table, confusion_table, errors_table, temperature_summary
from evaluation.render.summary import (
    TITLES,
    correction_summary,
    figures_table,
    length_change,
    rivals_table,
    stages_table,
)
from evaluation.result import by_answer, outcomes_of
from judge.meter import Usage
from judge.types import as_text

SAMPLES = 12
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1rem; color: #666 } h2 { font-size: 1.15rem; margin-top: 2rem } h3 { font-size: 1rem }
.verdict { font-size: 1.35rem; border-left: 5px solid #1f77b4; padding-left: 1rem }
.warning { background: #fff4dc; padding: .5rem 1rem }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)); gap: 1rem }
svg { width: 100%; height: auto } table { border-collapse: collapse; width: 100%; margin-bottom: 1rem }
td, th { text-align: left; vertical-align: top; padding: .3rem .6rem; border-bottom: 1px solid #e8e8e8 }
td { white-space: pre-wrap; overflow-wrap: anywhere; min-width: 4rem }
pre { white-space: pre-wrap; overflow-wrap: anywhere }
"""


def page(name: str, metrics: Sequence[Mapping[str, Any]], files: Mapping[str, Any]) -> str:
    """`files` holds the run's JSON files by their stem. All but "config" may be missing."""
    result, anchor = files.get("eval"), files.get("anchor")
    verdict = result["verdict"] if result else f"No verdict: the run has {len(metrics)} steps and no final evaluation."
    parts = [f"<h1>{escape(name)}</h1>", f'<p class="verdict">{escape(verdict)}</p>']
    parts += [f'<p class="warning">Warning: {escape(warning)}</p>' for warning in (result or {}).get("warnings", ())]
    if result and rivals_table(result):
        corrections = map(correction_summary, result["judge"].get("corrections", ()))
        parts += ["<h2>Is it worth using?</h2>", _table(rivals_table(result))]
        parts += [f"<p>{escape(correction)}</p>" for correction in corrections]
    parts += ["<h2>Training</h2>", _grid([charts.anchor(anchor) if anchor else "", *_curves(metrics)])]
    if result:
        sides = {side: files[f"eval-{side}"] for side in ("before", "after")}
        parts += ["<h2>Before and after</h2>", _table(figures_table(result)), f"<p>{length_change(result)}</p>"]
        parts += [_table(stages_table(result))] if stages_table(result) else []
        parts += [_grid([charts.before_and_after(result, TITLES)])]
        parts += _probabilities(result.get("probabilities"), sides["after"]["overall"])
        parts += _mistakes(outcomes_of(sides["after"]))
        parts += ["<h2>Evenly spaced replies</h2>", _table(_samples(sides["before"]["rows"], sides["after"]["rows"]))]
    parts += ["<h2>Cost, speed and memory</h2>", _table(_resources(metrics, result, files.get("paths")), header=False)]
    settings = escape(json.dumps(files["config"], indent=2))
    parts += ["<h2>Settings</h2>", f"<details><summary>config.json</summary><pre>{settings}</pre></details>"]
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    head += f"<title>{escape(name)}</title><style>{STYLE}</style>"
    return "\n".join([f'<!doctype html><html lang="en"><head>{head}</head><body>', *parts, "</body></html>\n"])


def _probabilities(tempered: Mapping[str, Any] | None, overall: Mapping[str, Any]) -> list[str]:
    found = tempered or overall
    if not found["calibration"]:
        return []
    how = temperature_summary(tempered) if tempered else "These are of whole replies. No temperature was fitted."
    drawn = charts.calibration({"after training": found["calibration"]}), charts.coverage(found.get("coverage", ()))
    return ["<h2>How sure is it?</h2>", f"<p>{how}</p>", _grid(drawn)]


def _mistakes(outcomes: Sequence[Outcome]) -> list[str]:
    parts = []
    for scores in by_answer(outcomes):
        answers, count = _table(answers_table(scores, WORST)), len(scores["answers"])
        if count > WORST:
            answers += f"<details><summary>All {count} answers</summary>{_table(answers_table(scores))}</details>"
        parts += [f"<h3>{escape(scores['question'])}</h3>", answers, _table(confusion_table(scores))]
    if surest := errors_table(outcomes):
        parts += [_table(surest), '<p>All the wrong rows are in <a href="wrong.csv">wrong.csv</a>.</p>']
    return ["<h2>What is wrong</h2>", *parts] if parts else []


def _curves(metrics: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for step in metrics for key in step if "rewards/" in key and key.endswith("/mean"))
    parts = {key.removeprefix("tasks/").replace("rewards/", "").removesuffix("/mean"): key for key in keys}
    shares = {"flat groups": "frac_reward_zero_std", "malformed replies": "malformed"}
    shares |= {"all wrong, yet ranked": "judge/ranks_wrong_groups", "judge failed": "judge/failed"}
    shares |= {"violate a gate": "violated", "groups that all violate": "frac_all_violate"}
    shares |= {"calls that fail": "tools/failure_frequency"}
    return [
        charts.curves("Loss", metrics, {"loss": "loss"}) if not any("reward" in step for step in metrics) else "",
        charts.curves("Reward and its parts, before weighting", metrics, {"total": "reward", **parts}),
        charts.curves("Matches its teacher, on the development rows", metrics, {"score": "development/score"}),
        charts.curves("Shares", metrics, shares),
        charts.curves("Entropy of a token", metrics, {"entropy": "entropy"}),
        charts.curves("KL from the reference", metrics, {"kl": "kl"}),
    ]


def _samples(before: Sequence[Mapping[str, Any]], after: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    def reply(row: Mapping[str, Any]) -> str:
        mark = {None: "", True: "right", False: "wrong"}[MEASURES["accuracy"](Outcome(**row))]
        return row["text"] + (f"\n({row['failure'] or mark})" if row["failure"] or mark else "")

    numbers = sorted({index * len(after) // SAMPLES for index in range(SAMPLES)})
    rows = [(before[number], after[number]) for number in numbers]
    cells = [[new["state"], as_text(new["label"]), as_text(new["judged"]), reply(old), reply(new)] for old, new in rows]
    return [["state", "label", "judge", "before", "after"], *cells]


def _resources(metrics: Sequence[Mapping[str, Any]], result: Any, paths: Any) -> list[list[str]]:
    rows, times = [], [step["step_time"] for step in metrics]
    if result and result["judge"]["name"]:
        usage = Usage(**result["judge"]["usage"])
        rows.append(["Judge", result["judge"]["name"]])
        rows.append(["Judge's cost", str(usage) if usage.requests else "no requests over HTTP"])
    if times:
        total = f"{sum(times) / 60:.1f} minutes for {len(times)} steps"
        rows.append(["Speed", f"{median(times):.2f} s a step (median), {total}"])
    if result and result["peak_memory"]:
        rows.append(["Peak memory", f"{result['peak_memory'] / 1e9:.1f} GB"])
    if paths:
        precision = "bf16" if paths["bf16"] or paths.get("bf16_products") else "fp32"
        rows.append(["Device", f"{paths['device']}, {precision}"])
    if paths and paths.get("update_passes"):
        counts = ", ".join(f"{count} with {attention}" for attention, count in paths["update_passes"].items())
        replayed = f"; {paths['replayed_passes']} of them as CUDA graphs" if paths["replayed_passes"] else ""
        rows.append(["Passes of the update, since the run last started", counts + replayed])
    return rows


def _grid(drawn: Iterable[str]) -> str:
    return f'<div class="charts">{"".join(drawn)}</div>'


def _table(rows: Sequence[Sequence[str]], header: bool = True) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{''.join(row(cells, 'th' if header and not n else 'td') for n, cells in enumerate(rows))}</table>"
