"""In words: what a cascade's thresholds promise."""

from collections.abc import Mapping
from typing import Any

from evaluation.render.figures import shown


def thresholds_summary(thresholds: Mapping[str, Any], target: float, source: str | None) -> list[str]:
    """`source` is the file that they were chosen on, unless that is the very table that is labelled."""
    lines = []
    for name, found in thresholds.items():
        subject = f"For {shown(name, 40)}, the student" if len(thresholds) > 1 else "The student"
        seen = f"{found['escalated']:.1%} were escalated, and {found['agreement']:.1%} agreed"
        if found["judge_failed"]:
            seen += f". The judge failed on {found['judge_failed']}, which count as not agreeing"
        lines.append(
            f"{subject} answers above a probability of {found['threshold']:.4f}. Of {found['rows']} rows, {seen}."
        )
    answers = f"answers to rows like those of {source}" if source else "the answers given"
    promise = f"With 95% confidence, at least {100 * target:g}% of {answers} are the judge's."
    return [*lines, promise, "That bounds agreement and not truth: where the judge is wrong, so are they."]
