"""In words: what a cascade's thresholds promise."""

from collections.abc import Mapping
from typing import Any

from evaluation.render.figures import shown


def thresholds_summary(thresholds: Mapping[str, Any], target: float, source: str) -> list[str]:
    lines = []
    for name, own in thresholds.items():
        subject = f"For {shown(name, 40)}, the student" if len(thresholds) > 1 else "The student"
        seen = f"{own['escalated']:.1%} were escalated, and {own['agreement']:.1%} agreed"
        lines.append(f"{subject} answers above a probability of {own['threshold']:.4f}. Of {own['rows']} rows, {seen}.")
    promise = (
        f"With 95% confidence, at least {100 * target:g}% of answers to rows like those of {source} are the judge's."
    )
    return [*lines, promise, "That bounds agreement and not truth: where the judge is wrong, so are they."]
