"""A judge measured against labels. Each true answer is a class with its own rate: accuracy alone hides a blind spot."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from evaluation.intervals import wilson
from judge.types import Value, key_of
from problems.record import Problem

VERSION = 1
# A set with more distinct questions than this stands for a kind of task, and not for those very questions.
FEW_QUESTIONS = 10
BEYOND_CHANCE = 0.2  # A bar must be at least so far along the way from a blind guess to no errors.


@dataclass(frozen=True)
class Mark:
    kind: str
    label: Value
    verdict: Value | None  # None counts as an error


def certify(
    marks: Sequence[Mark], bar: float, tolerance: int, offered: Iterable[tuple[str, str]] = (), guess: float = 0.0
) -> dict[str, Any]:
    """`offered` is each kind and key that a label could have been. One that no label is stays unmeasured.

    `guess` is how often a blind guess is right, if problems offer fewer options than there are labels.
    """
    kinds = sorted({mark.kind for mark in marks})
    both = [("decision", key) for key in ("true", "false") if "decision" in kinds]
    rights: dict[tuple[str, str], list[bool]] = {pair: [] for pair in sorted({*offered, *both})}
    for mark in marks:
        miss = abs(int(mark.verdict) - int(mark.label)) if mark.kind == "score" and mark.verdict is not None else None
        near = miss is not None and miss <= tolerance
        rights.setdefault((mark.kind, key_of(mark.label)), []).append(near or mark.verdict == mark.label)
    missing = Counter((mark.kind, key_of(mark.label)) for mark in marks if mark.verdict is None)
    classes: list[dict[str, Any]] = []
    for (kind, key), own in sorted(rights.items()):
        counts = {"kind": kind, "label": key, "right": sum(own), "n": len(own), "missing": missing[kind, key]}
        rate, interval = (sum(own) / len(own), wilson(sum(own), len(own))) if own else (None, (0, 1))
        classes.append(counts | {"rate": rate, "interval": interval})
    status = "certified" if len(classes) > 1 and all(own["interval"][0] >= bar for own in classes) else "insufficient"
    least = lowest_bar(classes, tolerance, guess) if len(classes) > 1 else 0
    status = "insufficient" if bar < least else status
    result = {"version": VERSION, "status": "refused" if any(own["interval"][1] < bar for own in classes) else status}
    decisions = {own["label"]: own for own in classes if own["kind"] == "decision"}
    for name, key in (("sensitivity", "true"), ("specificity", "false")):
        result |= {name: decisions.get(key, {}).get("rate"), f"{name}_interval": decisions.get(key, {}).get("interval")}
    result |= {"accuracy": sum(own["right"] for own in classes) / len(marks), "n": len(marks)}
    result |= {"missing": sum(mark.verdict is None for mark in marks), "bar": bar, "tolerance": tolerance}
    return result | {"kinds": kinds, "classes": classes} | ({"lowest_bar": least} if bar < least else {})


def lowest_bar(classes: Sequence[Mapping[str, Any]], tolerance: int, guess: float = 0.0) -> float:
    """The least that says more about a judge than about luck."""
    for kind in {own["kind"] for own in classes}:
        keys = [own["label"] for own in classes if own["kind"] == kind]
        near = [a == b or (kind == "score" and abs(int(a) - int(b)) <= tolerance) for a in keys for b in keys]
        guess = max(guess, sum(near) / len(near))
    return round(guess + BEYOND_CHANCE * (1 - guess), 2)


def question_hashes(problems: Iterable[Problem]) -> list[str]:
    questions = [problem.question for problem in problems]
    asked = {json.dumps([own.type, own.instructions, own.options()], sort_keys=True) for own in questions}
    return sorted(hashlib.sha256(text.encode()).hexdigest()[:16] for text in asked)


def mismatch(certificate: Mapping[str, Any], judge: str, problems: Sequence[Problem]) -> str | None:
    """Why this certificate says nothing about that judge on those problems, if so."""
    if certificate["judge"] != judge:
        return f"it is for {certificate['judge'] or 'recorded verdicts'}, and the judge is {judge}"
    if kinds := {problem.question.type for problem in problems} - set(certificate["kinds"]):
        return f"it does not cover {' or '.join(sorted(kinds))} questions"
    measured = set(certificate["questions"])
    if len(measured) <= FEW_QUESTIONS and not measured.issuperset(question_hashes(problems)):
        return "the problems ask a question that it was not measured on"
    return None


def other_version(certified: Sequence[str], answering: Sequence[str]) -> str | None:
    """A service may put another model behind the same name."""
    if others := [model for model in answering if model not in certified]:
        return f"it is for version {', '.join(certified)}, and {others[0]} answers now"
    return None


def youden(certificate: Mapping[str, Any]) -> tuple[float, float]:
    """The share of a true gain that shows as agreement with this judge, and its variance.

    For a decision it is sensitivity + specificity - 1. With k answers, the judge's errors are taken to spread evenly.
    """
    classes, count = certificate["classes"], len(certificate["classes"])
    k = count / len(certificate["kinds"])
    recall = sum(own["rate"] for own in classes) / count
    doubt = sum(own["rate"] * (1 - own["rate"]) / own["n"] for own in classes) / count**2
    return (k * recall - 1) / (k - 1), (k / (k - 1)) ** 2 * doubt
