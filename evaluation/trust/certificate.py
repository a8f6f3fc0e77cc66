"""A judge measured against labels. Each true answer is a class with its own rate: accuracy alone hides a blind spot."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from evaluation.outcomes import wilson
from judge.types import Value, key_of
from problems.record import Problem

VERSION = 1
# A set with more distinct questions than this stands for a kind of task, and not for those very questions.
FEW_QUESTIONS = 10
BEYOND_CHANCE = 0.2  # A bar must be at least so far along the way from a blind guess to no errors.


class Mark(NamedTuple):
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
    labels = sorted({*offered, *both, *((mark.kind, key_of(mark.label)) for mark in marks)})
    classes = [_measured_class(kind, key, marks, tolerance) for kind, key in labels]
    least = lowest_bar(classes, tolerance, guess) if len(classes) > 1 else 0
    status = "insufficient"
    if any(class_["interval"][1] < bar for class_ in classes):
        status = "refused"
    elif len(classes) > 1 and bar >= least and all(class_["interval"][0] >= bar for class_ in classes):
        status = "certified"
    result: dict[str, Any] = {"version": VERSION, "status": status}
    decisions = {class_["label"]: class_ for class_ in classes if class_["kind"] == "decision"}
    for name, key in (("sensitivity", "true"), ("specificity", "false")):
        result |= {name: decisions.get(key, {}).get("rate"), f"{name}_interval": decisions.get(key, {}).get("interval")}
    result |= {"accuracy": sum(class_["right"] for class_ in classes) / len(marks), "n": len(marks)}
    result |= {"missing": sum(mark.verdict is None for mark in marks), "bar": bar, "tolerance": tolerance}
    return result | {"kinds": kinds, "classes": classes} | ({"lowest_bar": least} if bar < least else {})


def _measured_class(kind: str, key: str, marks: Sequence[Mark], tolerance: int) -> dict[str, Any]:
    verdicts = [mark.verdict for mark in marks if (mark.kind, key_of(mark.label)) == (kind, key)]
    right, n = sum(_near(kind, key, key_of(given), tolerance) for given in verdicts if given is not None), len(verdicts)
    counts = {"kind": kind, "label": key, "right": right, "n": n, "missing": verdicts.count(None)}
    return counts | {"rate": right / n if n else None, "interval": wilson(right, n) if n else (0, 1)}


def _near(kind: str, label: str, verdict: str, tolerance: int) -> bool:
    return label == verdict or (kind == "score" and abs(int(label) - int(verdict)) <= tolerance)


def lowest_bar(classes: Sequence[Mapping[str, Any]], tolerance: int, guess: float = 0.0) -> float:
    """The least that says more about a judge than about luck."""
    for kind in {class_["kind"] for class_ in classes}:
        keys = [class_["label"] for class_ in classes if class_["kind"] == kind]
        guess = max(guess, sum(_near(kind, a, b, tolerance) for a in keys for b in keys) / len(keys) ** 2)
    return round(guess + BEYOND_CHANCE * (1 - guess), 2)


def question_hashes(problems: Iterable[Problem]) -> list[str]:
    questions = [problem.question for problem in problems]
    asked = {json.dumps([one.type, one.instructions, one.options()], sort_keys=True) for one in questions}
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
    recall = sum(class_["rate"] for class_ in classes) / count
    doubt = sum(class_["rate"] * (1 - class_["rate"]) / class_["n"] for class_ in classes) / count**2
    return (k * recall - 1) / (k - 1), (k / (k - 1)) ** 2 * doubt
