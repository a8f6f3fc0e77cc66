"""The student beside what could be had without it: its judge, the commonest answer, and a plain classifier."""

import random
import warnings
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from evaluation.outcomes import ERROR, Outcome, mean_of, paired_interval, rate, rows_of, source_of
from judge.types import Value, as_text, key_of
from problems.prepare.bias import character_features
from problems.prepare.split import wording_of
from problems.record import Problem, grouped, listing

# These keep the classifier's fit short. It gets more rows if the student saw more.
MAX_ROWS, MAX_FEATURES = 20_000, 50_000
EXPECTED = 3  # Times that the targets' shares would have an answer given, before its absence means anything
MIN_ROWS = 10  # For a question to be judged by itself. With fewer, one mistake decides too much.
# After a rival's name, its answers where ratings go by their error. The median makes that least, and not the likeliest.
MEDIAN = " by the median"
NO_RIVALS: Mapping[str, Any] = {"measure": None, "rivals": {}}

Taught = Sequence[tuple[Problem, Value]]  # Training problems, each with its teacher's answer
Answers = Mapping[str, Value | None]  # By the id of a held-out outcome


def cheap_answers(taught: Taught, asked: Mapping[str, Problem], seen: int = 0) -> dict[str, Answers]:
    """Both rivals learn each question apart. To one that training never asked, they give the commonest answer of all.

    `seen` is how many rows the student drew.
    """
    if not taught:
        return {}
    overall, shared = Counter(key_of(answer) for _, answer in taught), _by_question(taught, asked)
    commonest: dict[str, Mapping[str, float]] = dict.fromkeys(asked, overall)
    classifier = dict(commonest)
    for examples, ids in shared:
        counts = Counter(key_of(answer) for _, answer in examples)
        commonest |= dict.fromkeys(ids, counts)
        sample = random.Random(0).sample(examples, min(len(examples), max(MAX_ROWS, seen)))
        classifier |= zip(ids, _classify(sample, [asked[id_] for id_ in ids]), strict=True)
    found: dict[str, Answers] = {}
    for name, weights in ({"commonest": commonest} | ({"tfidf": classifier} if shared else {})).items():
        found[name] = {id_: _best_offered(problem, weights[id_]) for id_, problem in asked.items()}
        if ratings := {id_: problem for id_, problem in asked.items() if problem.question.type == "score"}:
            found[name + MEDIAN] = {id_: _median(problem, weights[id_]) for id_, problem in ratings.items()}
    return found


def beside(outcomes: Sequence[Outcome], rivals: Mapping[str, Answers], source: str | None = None) -> dict[str, Any]:
    """Each rival's score, and the student's lead on it. By the labels, or with none, by the judge's answers.

    A problem that a rival did not answer is no mistake of its own, so the two meet only on those that it answered.
    """
    source, found = source or source_of(outcomes), {}
    marked = [outcome for outcome in outcomes if outcome.truth(source) is not None]
    by_error = bool(marked) and all(outcome.error(None, source) is not None for outcome in marked)
    score, sign = (mean_of, -1) if by_error else (rate, 1)

    def mark(row: Outcome, answer: Value | None) -> float:
        return (row.error(answer, source) or 0) if by_error else answer == row.truth(source)

    for name in (name for name in rivals if not name.endswith(MEDIAN)):
        answers = rivals.get(name + MEDIAN, rivals[name]) if by_error else rivals[name]
        met = [outcome for outcome in marked if answers.get(outcome.id) is not None]
        if met and (name, source) != ("judge", "agreement"):
            theirs = [mark(row, answers[row.id]) for row in met]
            leads = [sign * (mark(row, row.answer) - other) for row, other in zip(met, theirs, strict=True)]
            lead = {"lead": sum(leads) / len(met), "lead_interval": paired_interval(leads, rows_of(met))}
            found[name] = score("score", theirs) | lead | {"unanswered": len(marked) - len(met)}
    student = score("score", [mark(row, row.answer) for row in marked])
    return {"measure": ERROR if by_error else source, "student": student, "rivals": found}


def may_be_format(malformed_rate: float, standing: Mapping[str, Any]) -> bool:
    """Whether a model that began mostly malformed has no sure lead on training's commonest answer.

    Where options vary, the commonest among those on offer may beat any one answer, so `beyond_format` can miss this.
    """
    commonest = standing["rivals"].get("commonest")
    return malformed_rate > 0.5 and commonest is not None and commonest["lead_interval"][0] <= 0


def judge_summary(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """The judge's own accuracy, which is about as far as imitating it can take a student."""
    marks = [outcome.judged == outcome.label for outcome in outcomes if None not in (outcome.label, outcome.judged)]
    return rate("accuracy", marks) | {"failed": sum(outcome.judged is None for outcome in outcomes)}


def never_given(taught: Taught, asked: Mapping[str, Problem], outcomes: Mapping[str, Outcome]) -> list[str]:
    """A warning for each question with answers that the targets use, that were called for, and that it never gave."""
    found = []
    for examples, ids in _by_question(taught, asked):
        replies, counts = [outcomes[id_] for id_ in ids], Counter(answer for _, answer in examples)
        true = {outcome.judged if outcome.label is None else outcome.label for outcome in replies}
        usual = {answer for answer, count in counts.items() if count / len(examples) * len(ids) >= EXPECTED}
        called_for = usual | {answer for answer in counts if answer in true and len(ids) >= MIN_ROWS}
        if missing := sorted(map(key_of, called_for - {outcome.answer for outcome in replies})):
            question = examples[0][0].question
            levels = question.options() if question.type == "score" else {}
            names = [as_text(levels.get(key)) or key for key in missing]
            unused, wording = listing(map(repr, names)), as_text(question.instructions)
            found.append(f"the student never answers {unused} to {wording!r}, though it was taught to.")
    return found


def _by_question(taught: Taught, asked: Mapping[str, Problem]) -> list[tuple[Taught, list[str]]]:
    """For each question of both, whatever options it offers: its examples, and the ids of the problems that ask it."""
    examples = grouped(taught, lambda example: wording_of(example[0].question))
    ids = grouped(asked, lambda id_: wording_of(asked[id_].question))
    return [(examples[question], ids[question]) for question in ids if question in examples]


def _classify(examples: Taught, problems: Sequence[Problem]) -> list[Mapping[str, float]]:
    """For each problem, the probability of each answer by TF-IDF and logistic regression."""
    from sklearn.linear_model import LogisticRegression

    keys = [key_of(answer) for _, answer in examples]
    if len(set(keys)) == 1:
        return [{keys[0]: 1.0}] * len(problems)
    features, model = character_features(max_features=MAX_FEATURES), LogisticRegression(C=30, max_iter=200)
    with warnings.catch_warnings(action="ignore"):  # Of many classes for so few rows, or of the last digits of the fit
        model.fit(features.fit_transform([as_text(problem.state).strip() for problem, _ in examples]), keys)
    rows = model.predict_proba(features.transform([as_text(problem.state).strip() for problem in problems]))
    return [dict(zip(model.classes_.tolist(), row, strict=True)) for row in rows.tolist()]


def _best_offered(problem: Problem, scores: Mapping[str, float]) -> Value:
    return problem.question.value(max(sorted(problem.question.options()), key=lambda key: scores.get(key, 0)))


def _median(problem: Problem, weights: Mapping[str, float]) -> int:
    totals = list(accumulate(weights.get(key, 0) for key in problem.question.options()))
    return bisect_left(totals, totals[-1] / 2)
