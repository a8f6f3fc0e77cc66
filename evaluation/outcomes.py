"""Scoring a model's free replies to held-out problems, and comparing two such scorings problem by problem."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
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
FEW_ASKINGS = 3  # The commonest answer to a question that is asked less often is little but the truth itself.
GOALS = ("accuracy", "agreement")  # The measures of which more is better
FORMAT_ONLY = "no better than the commonest answer"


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
    options: int | None = None  # How many answers its question allows
    unscored: bool = False  # Whether the verifier that says what is right failed on it


Measure = Callable[[Outcome], float | None]


def _accuracy(outcome: Outcome) -> bool | None:
    return outcome.right if outcome.kind == "plain" or outcome.label is None else outcome.answer == outcome.label


# Each measure for one problem, or None where it has no mark. A malformed reply is wrong, and disagrees.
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


def unscored(outcome: Outcome) -> list[str]:
    """The measures that apply to it, and whose verifier or judge failed on its reply."""
    checks = [f"violates/{name}" for name, passed in outcome.checks.items() if passed is None]
    return ["accuracy", *checks] if outcome.unscored else checks


def rows_of(outcomes: Sequence[Outcome]) -> list[Hashable]:
    """The same for all the questions about one state. States that only begin alike are told apart by their order."""
    seen, rows = Counter[Hashable](), list[Hashable]()
    for outcome in outcomes:
        asked = outcome.state, outcome.task, outcome.question
        seen[asked] += 1
        rows.append((outcome.state, seen[asked]))
    return rows


def deciding_measure(labelled: int, judged: int) -> str:
    """Given how many problems have a label, and a judge's answer. A handful of labels among many would show nothing."""
    return "agreement" if labelled < min(FEW_LABELS, max(1, judged / 2)) else "accuracy"


def goal_of(outcomes: Sequence[Outcome]) -> str:
    summary = summarise(outcomes)
    return deciding_measure(summary["accuracy_n"], summary["agreement_n"])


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
        "options": len(problem.question.options()),
    }
    return Outcome(problem.id, *read, problem.label, judged, *about, probability, **rest)


def summarise(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """A reply that could not be scored is wrong, or a violation."""
    failures = Counter(name for outcome in outcomes for name in unscored(outcome))
    summary: dict[str, Any] = {"n": len(outcomes), "unscored": dict(failures)}
    for name, measure in measures(outcomes).items():
        marks = [value for value in map(measure, outcomes) if value is not None]
        summary |= rate(name, marks + [name not in GOALS] * failures[name])
    lengths = [outcome.tokens for outcome in outcomes if outcome.tokens is not None]
    summary["reply_tokens"] = fmean(lengths) if lengths else None
    return summary | {"malformed": dict(Counter(outcome.failure for outcome in outcomes if outcome.failure))}


def judge_summary(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """The judge's own accuracy, which is about as far as imitating it can take a student."""
    marks = [outcome.judged == outcome.label for outcome in outcomes if None not in (outcome.label, outcome.judged)]
    return rate("accuracy", marks) | {"failed": sum(outcome.judged is None for outcome in outcomes)}


def paired_change(
    name: str,
    before: Sequence[Outcome],
    afters: Sequence[Sequence[Outcome]],
    claims: int = 1,
    beyond_format: bool = False,
) -> dict[str, Any] | None:
    """A measure's change on the problems of `before`. Several runs are averaged on each problem first.

    A reply that lacks a mark might have had either. So the difference is the one that is worst for the student, and
    the interval spans both: a failing verifier can prove neither a gain nor a loss.
    """
    measure, runs = measures([*before, *afters[0]])[name], [{new.id: new for new in after} for after in afters]
    problems = [[old, *(run[old.id] for run in runs)] for old in before]
    problems = [
        sides for sides in problems if any(measure(side) is not None or name in unscored(side) for side in sides)
    ]
    if not problems:
        return None
    starts, ends = [sides[0] for sides in problems], [sides[1] for sides in problems]
    olds = _with_format(name, starts, ends) if beyond_format else list(map(measure, starts))
    news = [list(map(measure, sides[1:])) for sides in problems]

    def changes(unknown: int) -> list[float]:
        """With that mark for an unscored reply after training, and the other for one before it."""

        def step(old: float | None, new: float | None) -> float:
            if old is None and new is None:
                return 0
            return (unknown if new is None else new) - (1 - unknown if old is None else old)

        return [fmean(step(old, new) for new in marks) for old, marks in zip(olds, news, strict=True)]

    worst, zeros, rows = int(name not in GOALS), [0] * len(problems), rows_of(starts)
    low, _ = paired_interval(zeros, changes(0), rows, claims)
    _, high = paired_interval(zeros, changes(1), rows, claims)
    return {
        "n": len(problems),
        "before": fmean(worst if old is None else old for old in olds),
        "after": fmean(worst if new is None else new for marks in news for new in marks),
        "difference": fmean(changes(worst)),
        "interval": (low, high),
    }


def _with_format(name: str, before: Sequence[Outcome], after: Sequence[Outcome]) -> list[float | None]:
    """The marks of `before`, had it known the format and no more: a malformed reply becomes the best blind answer.

    That is its question's commonest truth, or a random option if that does better. Where most of a question's replies
    are malformed, the others say little of the model, and are replaced too.
    """
    marks: list[float | None] = list(map(MEASURES[name], before))
    truths = [old.label if name == "accuracy" else old.judged for old in before]
    questions, places = [(old.task, old.kind, old.question) for old in before], defaultdict[Hashable, list[int]](list)
    askings = Counter(questions)
    for number, (old, question) in enumerate(zip(before, questions, strict=True)):
        if old.kind != "plain" and truths[number] is not None:
            places[question if askings[question] >= FEW_ASKINGS else old.kind].append(number)
    for numbers in places.values():
        commonest, _ = Counter(truths[number] for number in numbers).most_common(1)[0]
        constant = {number: float(truths[number] == commonest) for number in numbers}
        chance = {number: 1 / (after[number].options or math.inf) for number in numbers}
        blind = max(constant, chance, key=lambda guesses: sum(guesses.values()))
        malformed = [number for number in numbers if before[number].failure]
        for number in numbers if len(malformed) > len(numbers) / 2 else malformed:
            marks[number] = blind[number]
    return marks


def word_for(interval: Sequence[float], beyond_format: Sequence[float]) -> str:
    """The verdict on a gain, from its interval with and without what the format alone would bring."""
    if interval[0] > 0:
        return "improved" if beyond_format[0] > 0 else FORMAT_ONLY
    return "worse" if interval[1] < 0 else "within noise"


def differences(before: Sequence[Outcome], after: Sequence[Outcome], claims: int = 1) -> dict[str, Any]:
    earlier, result = {outcome.id: outcome for outcome in before}, dict[str, Any]()
    found = {name: paired_change(name, before, [after], claims) for name in measures(after)}
    found["beyond_format"] = paired_change(goal_of(after), before, [after], claims, beyond_format=True)
    for name, moved in found.items():
        result |= {name: moved and moved["difference"], f"{name}_interval": moved and moved["interval"]}
    changes = [(own.tokens or 0) - (earlier[own.id].tokens or 0) for own in after]
    interval = mean_interval(changes) if len(changes) > 1 else None
    return result | {"reply_tokens": fmean(changes), "reply_tokens_interval": interval}


def change(before: Sequence[Outcome], after: Sequence[Outcome]) -> dict[str, Any]:
    """Overall, and `by_task` where there are several. The tasks' differences allow for their number."""
    tasks = task_names(after)

    def within(task: str | None, claims: int) -> dict[str, Any]:
        old, new = ([outcome for outcome in side if task in (None, outcome.task)] for side in (before, after))
        return {"before": summarise(old), "after": summarise(new), "difference": differences(old, new, claims)}

    return within(None, 1) | {"by_task": {task: within(task, len(tasks)) for task in tasks}}


def task_names(outcomes: Sequence[Outcome]) -> list[str]:
    names = sorted({outcome.task for outcome in outcomes if outcome.task})
    return names if len(names) > 1 else []


def rate(name: str, marks: list[bool]) -> dict[str, Any]:
    if not marks:
        return {name: None, f"{name}_interval": None, f"{name}_n": 0}
    return {name: sum(marks) / len(marks), f"{name}_interval": wilson(sum(marks), len(marks)), f"{name}_n": len(marks)}
