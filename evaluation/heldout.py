"""Scoring a model's free replies to held-out problems, and comparing two such scorings problem by problem."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from evaluation.intervals import paired_interval, wilson
from judge.types import Probabilities, Value, as_text
from problems.parse import parse_reply
from problems.prompt import student_prompt
from problems.record import Problem

SHOWN_STATE = 300  # Characters


class Generated(NamedTuple):
    text: str
    truncated: bool  # Whether it ran into the length limit
    probability: float | None = None  # The model's, of this very text


@dataclass(frozen=True)
class Outcome:
    """What happened on one problem."""

    id: str
    text: str
    answer: Value | None
    failure: str | None
    label: Value | None
    judged: Value | None  # The judge's answer, if it gave one
    kind: str
    task: str | None
    state: str  # Its beginning
    probability: float | None  # Of the reply
    probabilities: Probabilities | None = None  # Of each option
    flipped: bool | None = None  # Whether listing the options in reverse changed the answer
    sampled: Sequence[Value | None] = ()  # Answers at temperature 1


# Each measure for one problem, or None where it does not apply. A malformed reply is wrong, and disagrees.
MEASURES: dict[str, Callable[[Outcome], bool | None]] = {
    "accuracy": lambda outcome: None if outcome.label is None else outcome.answer == outcome.label,
    "agreement": lambda outcome: None if outcome.judged is None else outcome.answer == outcome.judged,
    "malformed_rate": lambda outcome: outcome.failure is not None,
}


def set_hash(problems: Sequence[Problem]) -> str:
    return hashlib.sha256(repr(sorted((problem.id, repr(problem.label)) for problem in problems)).encode()).hexdigest()


def evaluate(
    problems: Sequence[Problem],
    generate: Callable[[list[Any]], Sequence[Generated]],
    judged: Sequence[Value | None],
    fields: Sequence[str] = (),
) -> list[Outcome]:
    """Options come in an order fixed by each problem's id, so every model and seed sees the same prompts."""
    generated = generate([student_prompt(problem, fields=fields) for problem in problems])
    return [outcome_of(*entry, fields) for entry in zip(problems, generated, judged, strict=True)]


def outcome_of(problem: Problem, generated: Generated, judged: Value | None, fields: Sequence[str]) -> Outcome:
    reply = parse_reply(generated.text, problem.question, generated.truncated, fields)
    about = problem.question.type, problem.task, as_text(problem.state)[:SHOWN_STATE]
    probability = None if fields else generated.probability  # That of a reason says nothing about the answer.
    return Outcome(problem.id, generated.text, reply.answer, reply.failure, problem.label, judged, *about, probability)


def summarise(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    summary: dict[str, Any] = {"n": len(outcomes)}
    for name, measure in MEASURES.items():
        summary |= rate(name, [value for value in map(measure, outcomes) if value is not None])
    return summary | {"malformed": dict(Counter(outcome.failure for outcome in outcomes if outcome.failure))}


def judge_summary(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """The judge's own accuracy, which is about as far as imitating it can take a student."""
    marks = [outcome.judged == outcome.label for outcome in outcomes if None not in (outcome.label, outcome.judged)]
    return rate("accuracy", marks) | {"failed": sum(outcome.judged is None for outcome in outcomes)}


def differences(before: Sequence[Outcome], after: Sequence[Outcome]) -> dict[str, Any]:
    earlier, result = {outcome.id: outcome for outcome in before}, dict[str, Any]()
    for name, measure in MEASURES.items():
        measured = ((measure(earlier[outcome.id]), measure(outcome)) for outcome in after)
        pairs = [(old, new) for old, new in measured if old is not None and new is not None]
        result[name] = sum(new - old for old, new in pairs) / len(pairs) if pairs else None
        result[f"{name}_interval"] = paired_interval(*zip(*pairs, strict=True)) if pairs else None
    return result


def rate(name: str, marks: list[bool]) -> dict[str, Any]:
    if not marks:
        return {name: None, f"{name}_interval": None, f"{name}_n": 0}
    return {name: sum(marks) / len(marks), f"{name}_interval": wilson(sum(marks), len(marks)), f"{name}_n": len(marks)}
