"""What happened on each held-out problem, and the rates and 95% intervals that sum it up."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist, fmean, stdev
from typing import Any, NamedTuple

from judge.types import Probabilities, Value, as_text
from problems.parse import parse_reply
from problems.plain import Item
from problems.record import Problem, grouped

SHOWN_STATE = 300  # Characters
FEW_LABELS = 20
FORMAT_ONLY = "no better than the commonest answer"
PREFERRED = "preferred by the judge"
ERROR = "mean_absolute_error"  # Of ratings, in levels
Z = NormalDist().inv_cdf(0.975)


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
    truncated: bool | None = None  # This and the next two are what else it takes to mark the reply again.
    messages: list[dict[str, Any]] | None = None  # With tools, every turn
    answer_length: int | None = None  # How many of its text's last characters follow any thought
    options: int | None = None  # How many answers its question allows
    offered: Sequence[str] = ()  # For a choice, which those are
    unscored: bool = False  # Whether the verifier that says what is right failed on it
    # For a plain row, whether it passes each check that pays it. A scale or a rubric gives a score from 0 to 1.
    approvals: dict[str, float | None] = field(default_factory=dict)
    f1: float | None = None  # For free text with a label. `right` is then its exact match.
    reviewed: dict[str, Any] = field(default_factory=dict)  # For free text: its row, "reply" and "keeps_rules"
    preferred: int | None = None  # Whether the judge puts it above (1) or below (-1) the reply from before training
    unseen: bool = False  # Whether training never asked its question

    def truth(self, source: str) -> Value | None:
        """`source` is as `source_of` gives it."""
        return self.label if source == "accuracy" else self.judged

    def error(self, answer: Value | None, source: str) -> int | None:
        """For a rating, how many levels that answer is from the truth. No answer is as far off as one could be."""
        if self.kind != "score" or not self.options or (truth := self.truth(source)) is None:
            return None
        levels = (0, self.options - 1) if answer is None else (int(answer),)
        return max(abs(level - int(truth)) for level in levels)


def outcome_of(problem: Problem, generated: Generated | None, judged: Value | None, fields: Sequence[str]) -> Outcome:
    generated = generated or Generated("", False)  # A request that failed
    question, reply = problem.question, parse_reply(generated.text, problem.question, generated.truncated, fields)
    answers = str(generated.text), reply.answer, reply.failure, problem.label, judged
    about = question.type, problem.task, as_text(problem.state)[:SHOWN_STATE]
    probability = None if fields else generated.probability  # That of a reason says nothing about the answer.
    asked: dict[str, Any] = {"question": _shortened(as_text(question.instructions)), "options": len(question.options())}
    offered = list(question.options()) if question.type == "choice" else []
    return Outcome(problem.id, *answers, *about, probability, tokens=generated.tokens, offered=offered, **asked)


def _shortened(question: str) -> str:
    """Long questions often share their guidelines, so a hash keeps them apart."""
    if len(question) <= SHOWN_STATE:
        return question
    return f"[{hashlib.sha256(question.encode(errors='replace')).hexdigest()[:6]}] {both_ends(question, SHOWN_STATE)}"


def both_ends(text: str, width: int) -> str:
    """A long prompt often begins with a passage, and ends with what is asked."""
    return text if len(text) <= width else f"{text[: width // 3]} ... {text[5 + width // 3 - width :]}"


def set_hash(problems: Sequence[Item]) -> str:
    return hashlib.sha256(repr(sorted((problem.id, repr(problem.label)) for problem in problems)).encode()).hexdigest()


Measure = Callable[[Outcome], float | None]  # One problem's mark, or None if it has none


def _accuracy(outcome: Outcome) -> bool | None:
    return outcome.right if outcome.kind == "plain" or outcome.label is None else outcome.answer == outcome.label


# A malformed reply has no answer, so it is wrong and disagrees.
MEASURES: dict[str, Measure] = {
    "accuracy": _accuracy,
    "agreement": lambda outcome: None if outcome.judged is None else outcome.answer == outcome.judged,
    "malformed_rate": lambda outcome: outcome.failure is not None,
}


def measures(outcomes: Sequence[Outcome]) -> dict[str, Measure]:
    """Those above, a rating's error, the violation of each gate and other verifier, and the passing of checks."""

    def violation(name: str) -> Measure:
        return lambda outcome: None if outcome.checks.get(name) is None else not outcome.checks[name]

    def approval(name: str) -> Measure:
        return lambda outcome: outcome.approvals.get(name)

    violations = {f"violates/{name}": violation(name) for outcome in outcomes for name in outcome.checks}
    approvals = {f"checks/{name}": approval(name) for outcome in outcomes for name in outcome.approvals}
    overlap: dict[str, Measure] = {"f1": lambda row: row.f1} if any(row.f1 is not None for row in outcomes) else {}
    source = source_of(outcomes)
    has_ratings = any(outcome.error(None, source) is not None for outcome in outcomes)
    error: dict[str, Measure] = {ERROR: lambda row: row.error(row.answer, source)} if has_ratings else {}
    return overlap | error | MEASURES | violations | ({"checks": _passes_every_check} if approvals else {}) | approvals


def _passes_every_check(outcome: Outcome) -> bool | None:
    marks = {None if mark is None else mark > 0.5 for mark in outcome.approvals.values()}
    return False if False in marks else True if marks == {True} else None


def is_fault(measure: str) -> bool:
    """Whether less of it is better."""
    return measure in ("malformed_rate", ERROR) or measure.startswith("violates/")


def unscored(outcome: Outcome) -> list[str]:
    """The measures that apply to it, and whose verifier or judge failed on its reply."""
    names = ["accuracy"] * outcome.unscored
    names += [f"violates/{name}" for name, passed in outcome.checks.items() if passed is None]
    unanswered = [f"checks/{name}" for name, passed in outcome.approvals.items() if passed is None]
    return names + unanswered + ["checks"] * (bool(unanswered) and _passes_every_check(outcome) is None)


def summarise(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Each measure's rate. A reply that could not be scored is wrong, or a violation."""
    failures = Counter(name for outcome in outcomes for name in unscored(outcome))
    summary: dict[str, Any] = {"n": len(outcomes), "unscored": dict(failures)}
    for name, measure in measures(outcomes).items():
        marks = [mark for mark in map(measure, outcomes) if mark is not None]
        summary |= mean_of(name, marks) if name == ERROR else rate(name, marks + [is_fault(name)] * failures[name])
    if ERROR in summary:
        summary["spearman"] = spearman(outcomes)
    lengths = [outcome.tokens for outcome in outcomes if outcome.tokens is not None]
    summary["reply_tokens"] = fmean(lengths) if lengths else None
    return summary | {"malformed": dict(Counter(outcome.failure for outcome in outcomes if outcome.failure))}


def spearman(outcomes: Sequence[Outcome]) -> float | None:
    """The rank correlation of valid ratings with the truth. Questions have their own scales, so each has its own.

    A question that always gets the same answer counts as 0. If all do, there is no correlation to give.
    """
    from scipy.stats import spearmanr  # It is slow to import.

    source, weighted, weight = source_of(outcomes), [], 0
    rated = [row for row in outcomes if row.answer is not None and row.error(row.answer, source) is not None]
    for rows in grouped(rated, lambda row: row.question).values():
        answers, truths = [row.answer for row in rows], [row.truth(source) for row in rows]
        if len(set(truths)) > 1:
            weight += len(rows)
            if len(set(answers)) > 1:
                weighted.append(len(rows) * spearmanr(answers, truths).statistic)
    return sum(weighted) / weight if weighted else None


def goal_of(summary: Mapping[str, Any]) -> str:
    """The measure that a verdict goes by. A near miss is no failure if every answer is a rating."""
    if summary.get("f1_n"):
        return "f1"
    if summary.get("checks_n") and not (summary["accuracy_n"] or summary["agreement_n"]):
        return "checks"
    source = source_in(summary)
    return ERROR if summary.get(f"{ERROR}_n") == summary[f"{source}_n"] else source


def is_by_agreement(goal: str, outcomes: Sequence[Outcome]) -> bool:
    """Whether that measure takes the judge's answers for the truth."""
    return goal in ("agreement", ERROR) and source_of(outcomes) == "agreement"


def source_in(summary: Mapping[str, Any]) -> str:
    """Where the truth comes from: "accuracy" for the labels, or "agreement" for the judge's answers.

    A handful of labels among many of a judge's answers would show nothing.
    """
    return "agreement" if summary["accuracy_n"] < min(FEW_LABELS, max(1, summary["agreement_n"] / 2)) else "accuracy"


def source_of(outcomes: Sequence[Outcome]) -> str:
    """`source_in` their summary. They may be those of several models."""
    marked = {name: {row.id for row in outcomes if measure(row) is not None} for name, measure in MEASURES.items()}
    return source_in({f"{name}_n": len(ids) for name, ids in marked.items()})


def word_for(goal: str, interval: Sequence[float], *beyond: Sequence[float]) -> str:
    """The verdict on a change, from its interval, and those of what is left `beyond` each thing that takes no skill."""
    (low, high), *left = ((-end, -start) if is_fault(goal) else (start, end) for start, end in (interval, *beyond))
    if low > 0 and goal == "checks":  # The student was trained to please this judge, and may only flatter it.
        return PREFERRED
    if low > 0:
        return "improved" if all(least > 0 for least, _ in left) else FORMAT_ONLY
    return "worse" if high < 0 else "within noise"


def rate(name: str, marks: Sequence[float]) -> dict[str, Any]:
    """A share, its interval and its count, under the three keys that stored results have for it.

    Marks between 0 and 1 vary less than yeses and noes of the same mean, so their interval errs on the wide side.
    """
    share, interval = (sum(marks) / len(marks), wilson(sum(marks), len(marks))) if marks else (None, None)
    return {name: share, f"{name}_interval": interval, f"{name}_n": len(marks)}


def mean_of(name: str, errors: Sequence[float]) -> dict[str, Any]:
    """Like `rate`. Their spread allows for one level more and one less, so that a few equal ones prove little."""
    mean, spread = fmean(errors), Z * stdev([*errors, min(errors) - 1, max(errors) + 1]) / math.sqrt(len(errors))
    return {name: mean, f"{name}_interval": (max(0.0, mean - spread), mean + spread), f"{name}_n": len(errors)}


def wilson(hits: float, n: int) -> tuple[float, float]:
    """Wilson's score interval, which stays sensible at 0 and at n."""
    centre, spread = hits + Z**2 / 2, Z * math.sqrt(hits * (n - hits) / n + Z**2 / 4)
    return max(0.0, (centre - spread) / (n + Z**2)), min(1.0, (centre + spread) / (n + Z**2))


def paired_interval(changes: Sequence[float], rows: Sequence[Hashable] = (), claims: int = 1) -> tuple[float, float]:
    """For the mean of each problem's change, by Bonett and Price's adjusted Wald interval.

    Only problems that changed carry information. One row is added for each direction of change, so that a few that all
    went the same way do not give an interval of no width. Problems that share one of `rows` share their luck, so they
    are one cluster. So many `claims` hold together 95% of the time (Bonferroni).
    """
    by_row = defaultdict(list)
    for row, change in zip(rows or range(len(changes)), changes, strict=True):
        by_row[row].append(change)
    clusters: list[tuple[float, float]] = [(sum(cluster), len(cluster)) for cluster in by_row.values()]
    largest = max(1, *(abs(change) for change, _ in clusters))
    clusters += [(largest, largest), (-largest, largest)]
    n = sum(size for _, size in clusters)
    centre = sum(change for change, _ in clusters) / n
    error = math.sqrt(sum((change - centre * size) ** 2 for change, size in clusters)) / n
    spread = NormalDist().inv_cdf(1 - 0.025 / claims) * error
    limit = max(1.0, *map(abs, changes))  # More than 1 only for a rating's error
    return max(-limit, centre - spread), min(limit, centre + spread)


def rows_of(outcomes: Sequence[Outcome]) -> list[Hashable]:
    """The same for all the questions about one state. States that only begin alike are told apart by their order."""
    seen, rows = Counter[Hashable](), list[Hashable]()
    for outcome in outcomes:
        asked = outcome.state, outcome.task, outcome.question
        seen[asked] += 1
        rows.append((outcome.state, seen[asked]))
    return rows
