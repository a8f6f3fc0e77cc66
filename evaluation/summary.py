"""The closing summary of a run, in plain words."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from evaluation.heldout import Outcome
from judge.types import as_text
from problems.record import Problem

EXAMPLES = 4


def verdict(difference: Mapping[str, Any]) -> str:
    """Judged by true labels where there are any. Agreement with the judge is what was trained, so it proves less."""
    name = "accuracy" if difference["accuracy"] is not None else "agreement"
    if difference[name] is None:
        return "No verdict: the held-out problems have no labels, and the judge answered none of them."
    low, high = difference[f"{name}_interval"]
    word = "Improved" if low > 0 else "Worse" if high < 0 else "Within noise"
    caveat = "" if name == "accuracy" else " There are no labels, so whether the answers are right is unknown."
    subject = "held-out accuracy" if name == "accuracy" else "held-out agreement with the judge"
    change = f"{100 * difference[name]:+.1f} points (95% interval {100 * low:+.1f} to {100 * high:+.1f})"
    return f"{word}: {subject} changed by {change} in this one run.{caveat}"


def closing_summary(
    result: Mapping[str, Any], problems: Sequence[Problem], before: Sequence[Outcome], after: Sequence[Outcome]
) -> str:
    lines = ["Some held-out replies:"]
    # Evenly spaced, never picked by how they turned out.
    for number in sorted({index * len(problems) // EXAMPLES for index in range(EXAMPLES)}):
        problem = problems[number]
        label = "" if problem.label is None else f"  (label: {_shown(as_text(problem.label))})"
        lines.append(f"  {_shown(as_text(problem.state))}{label}")
        for name, outcome in (("before", before[number]), ("after", after[number])):
            lines.append(f"    {name:<7}{_shown(outcome.text)}" + (f"  [{outcome.failure}]" if outcome.failure else ""))

    lines += ["", _row(f"{len(problems)} held-out problems", "before", "after", "change, in points")]
    for name, title in (("accuracy", "accuracy"), ("agreement", "agrees with judge"), ("malformed_rate", "malformed")):
        if result["difference"][name] is not None:
            rates = (_figure(result[side], name, "{:.1f}%", "{:.1f}") for side in ("before", "after"))
            lines.append(_row(title, *rates, _figure(result["difference"], name, "{:+.1f}", "{:+.1f}")))
    lines.append("Brackets hold 95% intervals. Before is the model after its warm-up.")
    if result["judge"]["accuracy"] is not None:
        lines.append(f"The judge's own accuracy is {_figure(result['judge'], 'accuracy', '{:.1f}%', '{:.1f}')}.")
    if result["judge"]["failed"]:
        lines.append(f"The judge gave no answer to {result['judge']['failed']} of these problems.")
    lines += [f"Warning: {warning}" for warning in result["warnings"]]
    return "\n".join([*lines, "", result["verdict"]])


def _row(title: str, *cells: str) -> str:
    return (f"{title:<24}" + "".join(f"{cell:<23}" for cell in cells)).rstrip()


def _figure(summary: Mapping[str, Any], name: str, form: str, bounds: str) -> str:
    low, high = (bounds.format(100 * bound) for bound in summary[f"{name}_interval"])
    return f"{form.format(100 * summary[name])} [{low}, {high}]"


def _shown(text: str, width: int = 90) -> str:
    """One line, in which a control character is spelt out rather than obeyed by the terminal."""
    clipped = text if len(text) <= width else text[: width - 3] + "..."
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in clipped)
