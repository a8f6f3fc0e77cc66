"""A verdict or a lead holds on the rows that it speaks of, in a run and in `grpo compare` alike."""

import random
from dataclasses import replace
from itertools import combinations

import pytest

from evaluation import baselines
from evaluation.compare import change, compare
from evaluation.outcomes import FORMAT_ONLY, Generated, Outcome, outcome_of
from evaluation.render.comparison import comparison_summary
from evaluation.render.summary import evaluation_summary
from evaluation.render.verdict import rivals_table, verdict
from evaluation.result import stored
from problems import Problem
from problems.prompt import reply_text


def problem(row, task, label, options="xyz"):
    question = {"type": "choice", "instructions": f"{task}?", "criteria": dict.fromkeys(options)}
    return Problem(state=f"Note {row}", question=question, label=label, task=task)


def replies(problems, answers):
    texts = [reply_text(p.question, answer) if answer else "Hm" for p, answer in zip(problems, answers, strict=True)]
    return [outcome_of(p, Generated(text, False), None, ()) for p, text in zip(problems, texts, strict=True)]


def plain(marks, side):
    return [
        Outcome(
            str(n), side, None, None, None, None, "plain", None, f"Row {n}", None, right=mark, unscored=mark is None
        )
        for n, mark in enumerate(marks)
    ]


def compared(before, after):
    return compare(stored("old", [], before, {}), [stored("new", [], after, {})], 0.05)


def word(before, after):
    said = verdict(change(before, after)).partition(":")[0].lower()
    assert compared(before, after)["verdict"].removesuffix(" but not replicated") == said
    return said


@pytest.mark.parametrize(("tasks", "malformed"), [(1, 0.45), (3, 1), (8, 0.7)])
def test_learning_the_format_alone_is_no_improvement(tasks, malformed):
    rng = random.Random(3)
    problems = [problem(row, f"t{task}", rng.choice("xyz")) for row in range(200) for task in range(tasks)]
    before = replies(problems, [None if rng.random() < malformed else "x" for _ in problems])
    assert word(before, replies(problems, "x" * len(problems))) == FORMAT_ONLY
    assert word(before, replies(problems, [p.label for p in problems])) == "improved"


def test_nor_is_a_guess_among_options_that_differ_in_every_row():
    problems = [problem(row, "t", f"a{row}", (f"a{row}", f"b{row}")) for row in range(100)]
    before, guesses = replies(problems, [None] * 100), [f"{'ab'[row % 2]}{row}" for row in range(100)]
    assert word(before, replies(problems, guesses)) == FORMAT_ONLY
    assert word(before, replies(problems, [p.label for p in problems])) == "improved"


def test_nor_is_preferring_the_options_that_are_common():
    """Each row offers two of ten teams, and the earlier one is mostly right. No single answer is right on most rows."""
    offers = list(combinations("abcdefghij", 2)) * 5
    problems = [problem(row, "t", offer[row >= 180], offer) for row, offer in enumerate(offers)]
    before, after = replies(problems, [None] * 225), replies(problems, [offer[0] for offer in offers])
    assert word(before, after) == FORMAT_ONLY
    assert change(before, after)["difference"]["beyond_format"] == pytest.approx(0, abs=0.02)
    assert word(before, replies(problems, [p.label for p in problems])) == "improved"


@pytest.mark.parametrize("own_options", [False, True])
def test_nor_is_rising_to_a_blind_answer_from_valid_replies(own_options):
    offers = [(f"a{row}", f"b{row}") if own_options else "ab" for row in range(100)]
    problems = [problem(row, "t", offer[0 if own_options else row < 30], offer) for row, offer in enumerate(offers)]
    before = replies(problems, [offer[1] for offer in offers])
    after = replies(problems, [offer[own_options and row % 2] for row, offer in enumerate(offers)])
    found = change(before, after)["difference"]
    assert (found["beyond_format"], found["beyond_blind"]) == pytest.approx((0.5 if own_options else 0.4, 0))
    assert word(before, after) == FORMAT_ONLY
    assert f"The best blind guess would give {50 if own_options else 70}.0%." in verdict(change(before, after))
    assert word(before, replies(problems, [p.label for p in problems])) == "improved"


def blind_score(problems):
    difference = change(replies(problems, [None] * len(problems)), replies(problems, [p.label for p in problems]))
    return 1 - difference["difference"]["beyond_blind"]


@pytest.mark.parametrize(("askings", "classes", "options"), [(3, 2, 2), (9, 2, 2), (900, 400, 4), (900, 450, 2)])
def test_on_random_labels_the_best_blind_answer_is_chance(askings, classes, options):
    rng = random.Random(0)
    offers = [list(map(str, rng.sample(range(classes), options))) for _ in range(900)]
    problems = [problem(row, f"t{row // askings}", rng.choice(offer), offer) for row, offer in enumerate(offers)]
    assert blind_score([p.model_copy(update={"task": "t"}) for p in problems]) == pytest.approx(1 / options, abs=0.04)


def test_the_usual_answer_of_each_rare_question_is_a_blind_one():
    problems = [problem(row, f"t{row // 3}", "xyz"[row // 3 % 3]) for row in range(90)]
    assert blind_score([p.model_copy(update={"task": "t"}) for p in problems]) == 1


@pytest.mark.parametrize(("has_probabilities", "chance"), [(True, 0.25), (False, 0.5)])
def test_chance_is_allowed_for_in_files_that_do_not_record_their_options(has_probabilities, chance):
    def released(row):
        probabilities = dict.fromkeys(row.offered, 0.25) if has_probabilities else None
        return replace(row, offered=(), options=None, probabilities=probabilities)

    problems = [problem(row, "t", f"a{row}", [f"{letter}{row}" for letter in "abcd"]) for row in range(100)]
    guesses = [f"{'abcd'[row % 4]}{row}" for row in range(100)]
    before, after = (list(map(released, replies(problems, answers))) for answers in ([None] * 100, guesses))
    assert word(before, after) == FORMAT_ONLY and change(before, after)["difference"]["beyond_blind"] == 0.25 - chance


@pytest.mark.parametrize("alike", [False, True])
def test_many_questions_about_each_row_make_no_more_false_claims_than_one(alike):
    rng, overall, by_task = random.Random(0), 0, 0
    problems = [problem(row, f"t{task}", "x") for row in range(30) for task in range(8)]
    answered = {answer: replies(problems, answer * 240) for answer in "xy"}

    def guesses():
        draws = rng.choices("xy", k=240)
        return [answered[draws[n // 8 if alike else n]][n] for n in range(240)]

    def claims(found):
        low, high = found["difference"]["accuracy_interval"]
        return low > 0 or high < 0

    for _ in range(100):
        found = change(guesses(), guesses())
        overall += claims(found)
        by_task += any(map(claims, found["by_task"].values()))
    assert overall <= 9 and by_task <= 9


@pytest.mark.parametrize(
    ("before", "after", "expected", "accuracy"),
    [
        ([True, False] * 40, [True, None] * 40, "within noise", 0.5),  # It fails on every wrong reply.
        ([None, True] * 40, [True, True] * 40, "within noise", 1),  # Those before may have been right.
        ([True] * 60 + [False] * 20, [None] * 60 + [True] * 20, "within noise", 0.25),
        ([None] * 20 + [False] * 60, [None] * 20 + [True] * 60, "improved", 0.75),
    ],
)
def test_a_reply_that_a_verifier_fails_on_is_shown_and_proves_nothing(before, after, expected, accuracy):
    old, new = plain(before, "old"), plain(after, "new")
    found = change(old, new)
    assert word(old, new) == expected and (found["after"]["accuracy"], found["after"]["accuracy_n"]) == (accuracy, 80)
    assert found["difference"]["accuracy"] <= accuracy - found["before"]["accuracy"]
    assert f"{before.count(None)} replies before training and {after.count(None)} after could not" in verdict(found)
    assert f"{(before + after).count(None)} replies could not be scored" in comparison_summary(compared(old, new))


def test_a_gate_that_could_not_be_checked_was_not_kept():
    before = [replace(row, checks={"safe": n % 2 == 0}) for n, row in enumerate(plain([True] * 40, "old"))]
    after = [replace(row, checks={"safe": row.checks["safe"] or None}) for row in before]
    found = change(before, after)
    assert (found["after"]["violates/safe"], found["difference"]["violates/safe"]) == (0.5, 0)
    assert "20 for violates safe" in evaluation_summary(stored("new", [], after, {}))


def test_a_rival_is_met_on_the_rows_that_it_answered():
    problems = [problem(row, "t", "xy"[row % 2]) for row in range(60)]
    student = replies(problems, [p.label if row >= 10 else "z" for row, p in enumerate(problems)])
    measured = baselines.beside(student, {"judge": {p.id: p.label for p in problems[:40]}})
    judge = measured["rivals"]["judge"]
    assert (judge["score"], judge["lead"], judge["unanswered"]) == (1, -0.25, 20)
    assert "on the 40 that it answered" in rivals_table(measured)[-1][0]
    said = verdict(change(student, student), measured)
    assert "83.3% held-out accuracy, worse than its judge (100.0% against 75.0% on the 40 that it answered)." in said


def test_a_handful_of_labels_does_not_decide_a_comparison():
    problems = [problem(row, "t", "y" if row < 8 else None) for row in range(80)]
    before, after = ([replace(row, judged="x") for row in replies(problems, answer * 80)] for answer in "xy")
    assert word(before, after) == "worse"


def test_the_classifier_reads_to_the_end_of_a_row():
    def long(row):
        ending = ("a parcel", "an invoice")[row % 2]
        question = problem(row, "t", None).question
        return Problem(state=f"{row // 2} {'Dear all, ' * 500}{ending}", question=question, label="xy"[row % 2])

    taught, asked = [(long(row), long(row).label) for row in range(20)], {row: long(row) for row in range(20, 30)}
    assert baselines.cheap_answers(taught, asked)["tfidf"] == {row: p.label for row, p in asked.items()}


def test_pleasing_the_judge_is_never_called_an_improvement():
    def checked(marks):
        rows = zip(plain([None] * len(marks), "x"), marks, strict=True)
        return [replace(row, unscored=False, approvals={"kind": mark, "brief": True}) for row, mark in rows]

    before = checked([False] * 30 + [True] * 10)
    found = change(before, checked([True] * 36 + [None] * 4))
    assert (found["before"]["checks/kind"], found["after"]["checks/kind"], found["after"]["checks"]) == (0.25, 0.9, 0.9)
    said = verdict(found)
    assert said.startswith("Preferred by the judge: the student ends at 90.0% held-out approval by every check.")
    assert "truly better is unknown" in said and "4 after could not be scored" in said
    assert verdict(change(before, checked([None] * 40))).split(":")[0] in ("Worse", "Within noise")
    assert verdict(change(checked([True] * 40), before)).startswith("Worse")


def test_a_student_that_never_learnt_the_format_has_not_fallen():
    problems = [problem(row, "team", "xy"[row % 2]) for row in range(40)]
    junk = replies(problems, [None] * 40)
    assert "It began at 0.0%, and this one run changed it by +0.0 points" in verdict(change(junk, junk))
