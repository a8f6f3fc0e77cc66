"""Scoring a model's free replies to held-out problems, and comparing two such scorings problem by problem."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from evaluation.intervals import mean_interval, paired_interval, wilson
from judge.types import Probabilities, Value, as_text
from problems.parse import parse_reply
from problems.plain import Item
from problems.record import Problem

SHOWN_STATE = 300  # Characters
FEW_LABELS = 20


class Generated(NamedTuple):
    text: str
    truncated: bool  # Whether it ran into the length limit
    probability: float | None = None  # The model's, of this very text
    tokens: int | None = None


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
    right: bool | None = None  # For a plain row, by its verifier
    reward: float | None = None  # For a plain row, the weighted mean of its rewards
    checks: dict[str, bool | None] = field(default_factory=dict)  # Whether it passed each gate and other verifier
    tokens: int | None = None
    question: str = ""  # Its instructions
    truncated: bool | None = None  # This and the rest are what else it takes to mark the reply again.
    messages: list[dict[str, Any]] | None = None  # With tools, every turn
    answer_length: int | None = None  # How many of its text's last characters follow any thought


Measure = Callable[[Outcome], float | None]


def _accuracy(outcome: Outcome) -> bool | None:
    return outcome.right if outcome.kind == "plain" or outcome.label is None else outcome.answer == outcome.label


# Each measure for one problem, or None where it does not apply. A malformed reply is wrong, and disagrees.
MEASURES: dict[str, Callable[[Outcome], bool | None]] = {
    "accuracy": _accuracy,
    "agreement": lambda outcome: None if outcome.judged is None else outcome.answer == outcome.judged,
    "malformed_rate": lambda outcome: outcome.failure is not None,
}


def measures(outcomes: Sequence[Outcome]) -> dict[str, Callable[[Outcome], bool | None]]:
    """Those above, and the violation of each gate and other verifier."""

    def violation(name: str) -> Callable[[Outcome], bool | None]:
        return lambda outcome: None if outcome.checks.get(name) is None else not outcome.checks[name]

    return MEASURES | {f"violates/{name}": violation(name) for outcome in outcomes for name in outcome.checks}


def deciding_measure(labelled: int, judged: int) -> str:
    """Given how many problems have a label, and a judge's answer. A handful of labels among many would show nothing."""
    return "agreement" if labelled < min(FEW_LABELS, max(1, judged / 2)) else "accuracy"


def set_hash(problems: Sequence[Item]) -> str:
    return hashlib.sha256(repr(sorted((problem.id, repr(problem.label)) for problem in problems)).encode()).hexdigest()


def outcome_of(problem: Problem, generated: Generated | None, judged: Value | None, fields: Sequence[str]) -> Outcome:
    generated = generated or Generated("", False)  # A request that failed
    reply = parse_reply(generated.text, problem.question, generated.truncated, fields)
    about = problem.question.type, problem.task, as_text(problem.state)[:SHOWN_STATE]
    probability = None if fields else generated.probability  # That of a reason says nothing about the answer.
    read = str(generated.text), reply.answer, reply.failure
    rest: dict[str, Any] = {
        "tokens": generated.tokens,
        "question": as_text(problem.question.instructions)[:SHOWN_STATE],
    }
    return Outcome(problem.id, *read, problem.label, judged, *about, probability, **rest)


def summarise(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    summary: dict[str, Any] = {"n": len(outcomes)}
    for name, measure in measures(outcomes).items():
        summary |= rate(name, [value for value in map(measure, outcomes) if value is not None])
    lengths = [outcome.tokens for outcome in outcomes if outcome.tokens is not None]
    summary["reply_tokens"] = fmean(lengths) if lengths else None
    return summary | {"malformed": dict(Counter(outcome.failure for outcome in outcomes if outcome.failure))}


def judge_summary(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """The judge's own accuracy, which is about as far as imitating it can take a student."""
    marks = [outcome.judged == outcome.label for outcome in outcomes if None not in (outcome.label, outcome.judged)]
    return rate("accuracy", marks) | {"failed": sum(outcome.judged is None for outcome in outcomes)}


def differences(before: Sequence[Outcome], after: Sequence[Outcome]) -> dict[str, Any]:
    earlier, result = {outcome.id: outcome for outcome in before}, dict[str, Any]()
    for name, measure in measures(after).items():
        measured = ((measure(earlier[outcome.id]), measure(outcome)) for outcome in after)
        pairs = [(old, new) for old, new in measured if old is not None and new is not None]
        olds, news = [old for old, _ in pairs], [new for _, new in pairs]
        result[name] = (sum(news) - sum(olds)) / len(pairs) if pairs else None
        result[f"{name}_interval"] = paired_interval(olds, news) if pairs else None
    changes = [(own.tokens or 0) - (earlier[own.id].tokens or 0) for own in after]
    interval = mean_interval(changes) if len(changes) > 1 else None
    return result | {"reply_tokens": fmean(changes), "reply_tokens_interval": interval}


def change(before: Sequence[Outcome], after: Sequence[Outcome]) -> dict[str, Any]:
    """Overall, and `by_task` where there are several."""

    def within(task: str | None) -> dict[str, Any]:
        old, new = ([own for own in side if task in (None, own.task)] for side in (before, after))
        return {"before": summarise(old), "after": summarise(new), "difference": differences(old, new)}

    return within(None) | {"by_task": {task: within(task) for task in task_names(after)}}


def task_names(outcomes: Sequence[Outcome]) -> list[str]:
    names = sorted({outcome.task for outcome in outcomes if outcome.task})
    return names if len(names) > 1 else []


def rate(name: str, marks: list[bool]) -> dict[str, Any]:
    if not marks:
        return {name: None, f"{name}_interval": None, f"{name}_n": 0}
    return {name: sum(marks) / len(marks), f"{name}_interval": wilson(sum(marks), len(marks)), f"{name}_n": len(marks)}
