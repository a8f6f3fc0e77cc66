"""Ratings go by how far they miss, and not by whether they hit."""

from dataclasses import replace

import pytest

from evaluation import baselines
from evaluation.compare import change, compare
from evaluation.outcomes import FORMAT_ONLY, Generated, outcome_of, summarise
from evaluation.render import laid_out
from evaluation.render.comparison import comparison_summary
from evaluation.render.summary import evaluation_summary
from evaluation.render.verdict import before_and_after, rivals_table, verdict
from evaluation.result import stored
from problems import Problem

STARS = {"type": "score", "instructions": "Stars?", "criteria": list("abcde")}
TRUTHS = [0, 1, 2, 3, 4] * 20


def rated(answers, truths=TRUTHS):
    problems = [Problem(state=f"Review {row}", question=STARS, label=truth) for row, truth in enumerate(truths)]
    texts = ["Hm" if answer is None else f'{{"score": {answer}}}' for answer in answers]
    return [outcome_of(p, Generated(text, False), None, ()) for p, text in zip(problems, texts, strict=True)]


def test_the_error_and_the_correlation_have_their_values():
    found = summarise(rated([0, 2, 1, 4, None], [0, 1, 2, 2, 1]))
    assert found["mean_absolute_error"] == pytest.approx((0 + 1 + 1 + 2 + 3) / 5)
    assert found["spearman"] == pytest.approx(0.632456)  # Ranks 1 3 2 4 against 1 2 3.5 3.5
    assert summarise(rated([2] * 100))["spearman"] is None


def test_a_question_that_always_gets_one_answer_lowers_the_correlation():
    stuck = [replace(row, question="Mood?") for row in rated([2] * 300, TRUTHS * 3)]
    assert summarise(rated(TRUTHS) + stuck)["spearman"] == pytest.approx(0.25)


def test_without_labels_the_error_is_from_the_judges_ratings():
    outcomes = [replace(row, label=None, judged=row.label) for row in rated([2] * 100)]
    assert summarise(outcomes)["mean_absolute_error"] == pytest.approx(1.2)


def test_nearer_ratings_are_an_improvement_though_fewer_are_exact():
    wild = rated([truth if row < 40 else 4 * (truth < 2) for row, truth in enumerate(TRUTHS)])
    near = rated([truth - 1 if truth else 1 for truth in TRUTHS])
    found = change(wild, near)
    assert found["difference"]["accuracy"] == pytest.approx(-0.4)
    assert verdict(found).startswith("Improved: the student ends at 1.00 held-out mean absolute error.")
    assert "changed it by -0.92 levels" in verdict(found) and verdict(change(near, wild)).startswith("Worse")
    assert "Spearman" in laid_out(before_and_after(found))

    old, new = (stored("m", [], outcomes, {}) for outcomes in (wild, near))
    compared = compare(old, [new], 0.05)
    assert (compared["measure"], compared["verdict"]) == ("mean_absolute_error", "improved but not replicated")
    assert "1.92" in comparison_summary(compared) and "1.00 [0.97, 1.03]" in evaluation_summary(new)


def test_always_giving_the_middle_level_is_no_improvement():
    assert verdict(change(rated([None] * 100), rated([2] * 100))).lower().startswith(FORMAT_ONLY)


def test_a_rival_is_beaten_by_a_smaller_error():
    student = rated([truth - 1 if truth else 1 for truth in TRUTHS])
    standing = baselines.beside(student, {"commonest": {row.id: 0 for row in student}})
    assert standing["rivals"]["commonest"]["lead"] == pytest.approx(1.0)
    assert "better than the best cheap rival (the median answer, 2.00)" in verdict(change(student, student), standing)
    assert rivals_table(standing)[0][2] == "the student's lead, in levels"


def test_ratings_among_other_questions_leave_the_verdict_to_accuracy():
    decided = [replace(row, kind="decision", id=f"{row.id}d") for row in rated(TRUTHS)]
    found = change(rated([2] * 100) + decided, rated(TRUTHS) + decided)
    assert "held-out accuracy" in verdict(found) and found["after"]["mean_absolute_error_n"] == 100


def test_the_cheap_rival_gives_the_median_where_the_error_counts():
    truths = [0, 0, 0, 2, 2, 4, 4] * 10
    problems = [Problem(state=f"Review {row}", question=STARS, label=truth) for row, truth in enumerate(truths)]
    rivals = baselines.cheap_answers([(p, p.label) for p in problems], {p.id: p for p in problems})
    assert set(rivals["commonest"].values()) == {0}
    assert baselines.beside(rated([2] * 70, truths), rivals)["rivals"]["commonest"]["lead"] == 0
