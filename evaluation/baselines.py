"""The student beside what could be had without it: its judge, the commonest answer, and a plain classifier."""

import math
import random
import warnings
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from statistics import median_low
from typing import Any, NamedTuple

from evaluation.outcomes import ERROR, Outcome, mean_of, paired_interval, rate, rows_of, source_of
from judge.types import Value, as_text, key_of, likeliest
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


class Guess(NamedTuple):
    """An option that is taken at random. Its mark is its chance of being right."""

    chance: float


Taught = Sequence[tuple[Problem, Value]]  # Training problems, each with its teacher's answer
Answers = Mapping[str, Value | Guess | None]  # By the id of a held-out outcome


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


def blind_answers(outcomes: Sequence[Outcome], source: str) -> dict[str, Answers]:
    """The best that can be done without reading a state, going by the truths of these very rows."""
    commonest, medians = dict[str, Value | Guess](), dict[str, Value]()
    for rows in pools(outcomes, source):
        ids, truths = [row.id for row in rows], list[Any](row.truth(source) for row in rows)
        commonest |= zip(ids, _commonest_or_chance(rows, truths), strict=True)
        if rows[0].kind == "score":
            medians |= dict.fromkeys(ids, median_low(truths))
    return {"commonest": commonest, f"commonest{MEDIAN}": medians}


def pools(outcomes: Sequence[Outcome], source: str) -> Collection[list[Outcome]]:
    """The typed rows that have a truth, by question. Those that are seldom asked are taken together, by kind, as the
    commonest of a few truths is little but the truth itself."""

    def question(row: Outcome) -> tuple[object, ...]:
        return row.task, row.kind, row.question, row.unseen

    marked = [row for row in outcomes if row.kind != "plain" and row.truth(source) is not None]
    askings = Counter(map(question, marked))
    return grouped(marked, lambda row: question(row) if askings[question(row)] >= MIN_ROWS else row.kind).values()


def _commonest_or_chance(rows: Sequence[Outcome], truths: Sequence[Value]) -> list[Value | Guess]:
    """Whichever does best: always the commonest truth, a random option, or the commonest in a question's other rows."""
    counts, guesses, by_others = Counter(truths), list[Value | Guess](), list[Value | Guess]()
    by_question = Counter((row.question, truth) for row, truth in zip(rows, truths, strict=True))
    askings = Counter(row.question for row in rows)
    # An earlier release did not record a row's options. If most truths differ, rows have their own, and maybe just two.
    unrecorded = 2 if len(counts) > len(rows) / 2 else math.inf
    for row, truth in zip(rows, truths, strict=True):
        recorded = (row.offered or row.probabilities or ()) if row.kind == "choice" else ()
        guesses.append(guess := Guess(1 / (row.options or len(recorded) or unrecorded)))
        offered: Collection[Value] = recorded if row.kind == "choice" else counts
        seen = {key: by_question[row.question, key] if askings[row.question] > 1 else counts[key] for key in offered}
        others = {key: count - (key == truth) for key, count in seen.items()}  # Its own truth would give it away.
        by_others.append(_commonest_of(others, truth) if any(others.values()) else guess)
    ways: list[list[Value | Guess]] = [[counts.most_common(1)[0][0]] * len(rows), guesses, by_others]
    return max(ways, key=lambda answers: round(sum(map(_hit, answers, truths)), 6))


def _commonest_of(counts: Mapping[Value, int], truth: Value) -> Value | Guess:
    most = max(counts.values())
    tied = [key for key, count in counts.items() if count == most]
    return Guess((truth in tied) / len(tied)) if tied[1:] else tied[0]


def _hit(answer: Value | Guess | None, truth: Value | None) -> float:
    return answer.chance if isinstance(answer, Guess) else answer == truth


def mark(row: Outcome, answer: Any, source: str, by_error: bool) -> float:
    """What that answer to its problem would get."""
    return (row.error(answer, source) or 0) if by_error else _hit(answer, row.truth(source))


def beside(outcomes: Sequence[Outcome], rivals: Mapping[str, Answers], source: str | None = None) -> dict[str, Any]:
    """Each rival's score, and the student's lead on it. By the labels, or with none, by the judge's answers.

    A problem that a rival did not answer is no mistake of its own, so the two meet only on those that it answered.
    """
    source, found = source or source_of(outcomes), {}
    marked = [outcome for outcome in outcomes if outcome.truth(source) is not None]
    by_error = bool(marked) and all(outcome.error(None, source) is not None for outcome in marked)
    score, sign = (mean_of, -1) if by_error else (rate, 1)
    own = {row.id: mark(row, row.answer, source, by_error) for row in marked}
    for name in (name for name in rivals if not name.endswith(MEDIAN)):
        answers = rivals.get(name + MEDIAN, rivals[name]) if by_error else rivals[name]
        met = [outcome for outcome in marked if answers.get(outcome.id) is not None]
        if met and (name, source) != ("judge", "agreement"):
            theirs = [mark(row, answers[row.id], source, by_error) for row in met]
            leads = [sign * (own[row.id] - other) for row, other in zip(met, theirs, strict=True)]
            lead = {"lead": sum(leads) / len(met), "lead_interval": paired_interval(leads, rows_of(met))}
            guessed = sum(isinstance(answers[row.id], Guess) for row in met)
            found[name] = score("score", theirs) | lead | {"unanswered": len(marked) - len(met), "guessed": guessed}
    return {"measure": ERROR if by_error else source, "student": score("score", list(own.values())), "rivals": found}


def apart(outcomes: Sequence[Outcome], trained: Mapping[str, Answers] | None = None) -> dict[str, Any] | None:
    """The student beside its judge and the commonest answer: on `seen` questions, `unseen` ones, and each of those.

    `trained` are a run's cheap rivals. Without them, the commonest answer to a seen question is from these rows too.
    """
    typed = [outcome for outcome in outcomes if outcome.kind != "plain"]
    seen, unseen = ([outcome for outcome in typed if outcome.unseen == side] for side in (False, True))
    if not unseen:
        return None
    source = source_of(unseen)  # Labels on other questions say nothing of these.
    rivals = {name: (trained or {}).get(name, blind) for name, blind in blind_answers(typed, source).items()}
    rivals["judge"] = {outcome.id: outcome.judged for outcome in typed}
    questions = grouped(unseen, lambda outcome: outcome.question).items()
    by_question = {question: beside(rows, rivals, source) for question, rows in questions if len(rows) >= MIN_ROWS}
    found = {"seen": beside(seen, rivals, source), "unseen": beside(unseen, rivals, source)}
    return found | {"source": source, "by_question": by_question}


def ties_with_commonest(standing: Mapping[str, Any], rows: int) -> bool:
    """Whether training's commonest answer was met on all the `rows` of a verdict, and was not surely beaten."""
    commonest = standing["rivals"].get("commonest")
    return commonest is not None and commonest["score_n"] == rows and commonest["lead_interval"][0] <= 0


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


def _best_offered(problem: Problem, weights: Mapping[str, float]) -> Value | Guess:
    offered = {key: weights.get(key, 0) for key in problem.question.options()}
    return problem.question.value(likeliest(offered)) if any(offered.values()) else Guess(1 / len(offered))


def _median(problem: Problem, weights: Mapping[str, float]) -> int:
    totals = list(accumulate(weights.get(key, 0) for key in problem.question.options()))
    return bisect_left(totals, totals[-1] / 2)
