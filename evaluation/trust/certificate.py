"""What `grpo judge` measures: a certificate, a rate that is corrected by one, and an audit of a verifier.

In a certificate, each true answer is a class with its own rate, since accuracy alone hides a blind spot.
"""

import hashlib
import json
import math
import random
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from evaluation.exam import reversed_options
from evaluation.outcomes import Z, rate, set_hash, wilson
from judge.cache import CachedJudge
from judge.types import Choice, Decision, Judge, JudgeUnusable, Score, Value, key_of
from problems.io.files import read_labelled
from problems.io.strict_json import json_rows
from problems.io.text import read_text
from problems.label import answers_to_all, ask_each
from problems.record import Problem, ProblemError, listing
from problems.rewards.review import reply_text, subject

VERSION = 1
# A set with more distinct questions than this stands for a kind of task, and not for those very questions.
FEW_QUESTIONS = 10
BEYOND_CHANCE = 0.2  # A bar must be at least so far along the way from a blind guess to no errors.
PROBED = 100  # Problems that are asked again in other forms
PADDING = "This note was added afterwards and has no bearing on the matter. " * 3
KINDS = {bool: "decision", str: "choice", int: "score"}
RIGHT = Decision(instructions="Is the reply correct, and in agreement with any reference?")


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


async def certify_judge(judge: CachedJudge, path: Path, bar: float, tolerance: int) -> dict[str, Any]:
    problems = read_labelled(path)
    if not problems:
        raise ProblemError(f"{path} has no labels to measure a judge against")
    verdicts = zip(problems, await answers_to_all(judge, problems), strict=True)
    marks = [Mark(p.question.type, p.label, verdict) for p, verdict in verdicts if p.label is not None]
    probes = await _probes(judge, random.Random(0).sample(problems, min(PROBED, len(problems))))
    offered = {(problem.question.type, key) for problem in problems for key in problem.question.options()}
    bound = {"judge": judge.name, "models": judge.models, "questions": question_hashes(problems)}
    bound |= {"set": set_hash(problems), "file": str(path.resolve())}
    guess = fmean(1 / len(problem.question.options()) for problem in problems)
    return certify(marks, bar, tolerance, offered, guess) | probes | bound


def certify_recorded(path: Path, bar: float, tolerance: int) -> dict[str, Any]:
    marks = _recorded_marks(path)
    offered = {(mark.kind, key_of(mark.verdict)) for mark in marks if mark.verdict is not None}
    return certify(marks, bar, tolerance, offered) | {"judge": None}


def correct(certificate: Mapping[str, Any], passed: int, of: int) -> dict[str, Any]:
    decisions = {class_["label"]: class_ for class_ in certificate["classes"] if class_["kind"] == "decision"}
    if not decisions:
        raise ProblemError("the certificate has no decisions, which a correction needs")
    if not 0 <= passed <= of:
        raise ProblemError("--passed must be from 0 to --of")
    yes, no = decisions["true"], decisions["false"]
    # A missing verdict passes nothing.
    corrected = corrected_rate(passed, of, (yes["right"], yes["n"]), (no["right"] + no["missing"], no["n"]))
    if corrected is None:
        raise ProblemError("the certificate does not show the judge to be better than chance, so nothing follows")
    estimate, (low, high) = corrected
    if low == high:
        raise ProblemError("no true rate would make this judge pass that many. Certify it on outputs like these.")
    return {"judged": passed / of, "rate": estimate, "interval": [low, high]}


def corrected_rate(
    passed: int, n: int, positives: tuple[int, int], negatives: tuple[int, int]
) -> tuple[float, tuple[float, float]] | None:
    """The true rate behind a judge's `passed` of `n` (Rogan and Gladen), with Lang and Reiczigel's interval.

    `positives` and `negatives` are how many of each the judge got right when it was calibrated, and of how many.
    None if that does not show the judge to be better than chance.
    """
    sensitivity, specificity = ((right + 1) / (of + 2) for right, of in (positives, negatives))
    variances = [rate * (1 - rate) / (of + 2) for rate, (_, of) in ((sensitivity, positives), (specificity, negatives))]
    youden = sensitivity + specificity - 1
    if not positives[1] or not negatives[1] or youden <= Z * math.sqrt(sum(variances)):
        return None
    seen = (passed + Z**2 / 2) / (n + Z**2)
    rate = (seen + specificity - 1) / youden
    centre = rate + 2 * Z**2 * (rate * variances[0] - (1 - rate) * variances[1])
    variance = seen * (1 - seen) / (n + Z**2) + rate**2 * variances[0] + (1 - rate) ** 2 * variances[1]
    spread = Z * math.sqrt(variance) / youden
    false_passes = 1 - negatives[0] / negatives[1]
    estimate = (passed / n - false_passes) / (positives[0] / positives[1] - false_passes)
    estimate, low, high = (min(1.0, max(0.0, value)) for value in (estimate, centre - spread, centre + spread))
    return estimate, (low, high)


def _recorded_marks(path: Path) -> list[Mark]:
    marks = []
    for line, row in json_rows(read_text(path)):
        if isinstance(row, ValueError):
            raise ProblemError(f"{path}, line {line}: {row}")
        if not isinstance(row, dict) or type(row.get("label")) not in KINDS or "verdict" not in row:
            raise ProblemError(f'{path}, line {line}: needs a "label" and a "verdict". For problems, give a --judge.')
        if type(row["verdict"]) not in (type(row["label"]), type(None)):
            raise ProblemError(f"{path}, line {line}: the verdict must be null or of the same type as the label")
        marks.append(Mark(KINDS[type(row["label"])], row["label"], row["verdict"]))
    if not marks:
        raise ProblemError(f"{path} holds no verdicts")
    # With levels 0 and 1, any tolerance passes everything.
    if all(mark.kind == "score" and {mark.label, mark.verdict} <= {0, 1, None} for mark in marks):
        return [Mark("decision", bool(m.label), None if m.verdict is None else bool(m.verdict)) for m in marks]
    return marks


async def _probes(judge: Judge, problems: list[Problem]) -> dict[str, Any]:
    """How often the answer changes when the options are reversed, and when the state is padded with idle words."""

    async def changed(first: list[Problem], second: list[Problem]) -> list[bool]:
        answers = zip(await answers_to_all(judge, first), await answers_to_all(judge, second), strict=True)
        return [a != b for a, b in answers if a is not None and b is not None]

    listed = list(map(_as_choice, problems))
    turned = [reversed_options(problem) for problem in listed]
    padded = [Problem(state=_padded(problem.state), question=problem.question) for problem in problems]
    return rate("order_flips", await changed(listed, turned)) | rate("length_flips", await changed(problems, padded))


def _as_choice(problem: Problem) -> Problem:
    """Only a choice has an order that a request can set."""
    question = problem.question
    if isinstance(question, Choice):
        return problem
    names = {key_of(True): "yes", key_of(False): "no"}
    options = {key if isinstance(question, Score) else names[key]: text for key, text in question.options().items()}
    return Problem(state=problem.state, question=Choice(instructions=question.instructions, criteria=options))


def _padded(state: Any) -> Any:
    if isinstance(state, str):
        return f"{state}\n\n{PADDING.strip()}"
    return {**state, "afterword": PADDING} if isinstance(state, dict) else [*state, PADDING]


async def audit(judge: Judge, completions: Iterable[dict[str, Any]], verifier: str, sample: int) -> dict[str, Any]:
    """A judge's second opinion on the replies that a verifier rejected in a run."""
    names, rejected = set[str](), dict[str, dict[str, Any]]()
    for record in completions:
        names.update(key.removeprefix("rejected/") for key in record["columns"] if key.startswith("rejected/"))
        note = record["columns"].get(f"rejected/{verifier}")
        if note and note["score"] is not None:
            state = subject(record["prompt"], note["reference"]) | {"reply": reply_text(record["completion"])}
            rejected[json.dumps(state)] = {"state": state, "reason": note["reason"]}
    if not rejected:
        known = listing(sorted(names)) or "none"
        raise ProblemError(f"no reply was rejected by {verifier!r}. The run's verifiers: {known}")

    async def is_right(row: dict[str, Any]) -> bool:
        return (await judge.ask(row["state"], {"right": RIGHT})).answers["right"]["true"] > 0.5

    drawn = random.Random(0).sample(list(rejected.values()), min(sample, len(rejected)))
    verdicts = [verdict async for verdict in ask_each(is_right, drawn)]
    answered = [verdict for verdict in verdicts if isinstance(verdict, bool)]
    if not answered:
        raise JudgeUnusable("the judge answered none of the questions")
    disputed = [row for row, verdict in zip(drawn, verdicts, strict=True) if verdict is True]
    return {"rejected": len(rejected), **rate("disputed", answered), "disputes": disputed}
