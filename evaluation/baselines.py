"""The student beside what could be had without it: its judge, the commonest answer, and a plain classifier."""

import random
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from evaluation.intervals import paired_interval
from evaluation.outcomes import Outcome, goal_of, rate, rows_of
from judge.types import Value, as_text, key_of
from problems.prepare.bias import character_features
from problems.record import Problem, listing

# These keep the classifier's fit short. It gets more rows if the student saw more.
MAX_ROWS, MAX_FEATURES = 20_000, 50_000
EXPECTED = 3  # Times that the targets' shares would have an answer given, before its absence means anything

Taught = Sequence[tuple[Problem, Value]]  # Training problems, each with its teacher's answer
Answers = Sequence[Value | None]  # To the held-out problems, in order


def cheap_answers(taught: Taught, asked: Sequence[Problem], seen: int = 0) -> dict[str, Answers]:
    """Both learn each question apart. To one that training never asked, they give the commonest answer of all.

    `seen` is how many rows the student drew.
    """
    if not taught:
        return {}
    overall, shared = Counter(key_of(answer) for _, answer in taught), _by_wording(taught, asked)
    commonest = [_best_offered(problem, overall) for problem in asked]
    classifier = list(commonest)
    for examples, numbers in shared:
        counts, problems = Counter(key_of(answer) for _, answer in examples), [asked[number] for number in numbers]
        sample = random.Random(0).sample(examples, min(len(examples), max(MAX_ROWS, seen)))
        for number, problem, scores in zip(numbers, problems, _classify(sample, problems), strict=True):
            commonest[number], classifier[number] = _best_offered(problem, counts), _best_offered(problem, scores)
    return {"commonest": commonest, "tfidf": classifier} if shared else {"commonest": commonest}


def beside(outcomes: Sequence[Outcome], rivals: Mapping[str, Answers]) -> dict[str, Any]:
    """Each rival's score, and the student's lead on it. By the labels, or with none, by the judge's answers.

    A problem that a rival did not answer is no mistake of its own, so the two meet only on those that it answered.
    """
    measure, rows = goal_of(outcomes), rows_of(outcomes)
    labelled = measure == "accuracy"
    truths = {number: outcome.label if labelled else outcome.judged for number, outcome in enumerate(outcomes)}
    student = {number: outcomes[number].answer == truth for number, truth in truths.items() if truth is not None}
    found = {}
    for name, answers in rivals.items():
        answered = [number for number in student if answers[number] is not None]
        if answered and (labelled or name != "judge"):
            theirs = [answers[number] == truths[number] for number in answered]
            ours = [student[number] for number in answered]
            interval = paired_interval(theirs, ours, [rows[number] for number in answered])
            lead = {"lead": (sum(ours) - sum(theirs)) / len(answered), "lead_interval": interval}
            found[name] = rate("score", theirs) | lead | {"unanswered": len(student) - len(answered)}
    return {"measure": measure, "student": rate("score", list(student.values())), "rivals": found}


def never_given(taught: Taught, asked: Sequence[Problem], outcomes: Sequence[Outcome]) -> list[str]:
    """A warning for each question with answers that the targets use, that were called for, and that it never gave."""
    found = []
    for examples, numbers in _by_wording(taught, asked):
        own, counts = [outcomes[number] for number in numbers], Counter(answer for _, answer in examples)
        given = {outcome.answer for outcome in own}
        true = {outcome.judged if outcome.label is None else outcome.label for outcome in own}
        usual = {answer for answer, count in counts.items() if count / len(examples) * len(own) >= EXPECTED}
        called_for = usual | {answer for answer in counts if answer in true}
        if missing := sorted(map(key_of, called_for - given)):
            question = as_text(examples[0][0].question.instructions)
            found.append(f"the student never answers {listing(map(repr, missing))} to {question!r}, as its targets do.")
    return found


def _by_wording(taught: Taught, asked: Sequence[Problem]) -> list[tuple[Taught, list[int]]]:
    """For each question of both, whatever options it offers: its examples, and its places among those asked."""

    def wording(problem: Problem) -> tuple[str, str]:
        return problem.question.type, as_text(problem.question.instructions)

    examples, places = defaultdict(list), defaultdict(list)
    for problem, answer in taught:
        examples[wording(problem)].append((problem, answer))
    for number, problem in enumerate(asked):
        places[wording(problem)].append(number)
    return [(examples[key], numbers) for key, numbers in places.items() if key in examples]


def _classify(examples: Taught, problems: Sequence[Problem]) -> list[Mapping[str, float]]:
    """For each problem, the probability of each answer by TF-IDF and logistic regression."""
    from sklearn.linear_model import LogisticRegression

    def text(problem: Problem) -> str:
        return as_text(problem.state).strip()

    keys = [key_of(answer) for _, answer in examples]
    if len(set(keys)) == 1:
        return [{keys[0]: 1.0}] * len(problems)
    features, model = character_features(max_features=MAX_FEATURES), LogisticRegression(C=30, max_iter=200)
    with warnings.catch_warnings(action="ignore"):  # Of many classes for so few rows, or of the last digits of the fit
        model.fit(features.fit_transform([text(problem) for problem, _ in examples]), keys)
    rows = model.predict_proba(features.transform(list(map(text, problems))))
    return [dict(zip(model.classes_.tolist(), row, strict=True)) for row in rows.tolist()]


def _best_offered(problem: Problem, scores: Mapping[str, float]) -> Value:
    return problem.question.value(max(sorted(problem.question.options()), key=lambda key: scores.get(key, 0)))
