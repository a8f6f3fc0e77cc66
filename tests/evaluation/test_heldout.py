import random
from dataclasses import replace

import pytest

from evaluation.baselines import judge_summary
from evaluation.compare import change
from evaluation.outcomes import Generated, outcome_of, paired_interval, summarise, wilson
from evaluation.render.summary import closing_summary
from evaluation.render.verdict import standing_table, verdict
from problems import Problem

YES, NO = '{"decision": true}', '{"decision": false}'
RIGHT, WRONG = [YES, NO], [NO, YES]  # On two rows that are labelled true and false


def outcomes(replies, labels, judged):
    problems = [
        Problem(state=f"s{n}\x1b[2J", question={"type": "decision", "instructions": "Q?"}, label=label)
        for n, label in enumerate(labels)
    ]
    return problems, [
        outcome_of(p, Generated(text, False), verdict, ())
        for p, text, verdict in zip(problems, replies, judged, strict=True)
    ]


def test_wilson_matches_a_worked_value():
    assert wilson(45, 50) == pytest.approx((0.786, 0.957), abs=1e-3)


@pytest.mark.parametrize(("gain", "loss"), [(0.4, 0.1), (0.1, 0.1), (0.03, 0.01)])
def test_the_paired_interval_covers_the_truth(gain, loss):
    rng, covered = random.Random(0), 0
    for _ in range(2000):
        low, high = paired_interval(rng.choices([1, -1, 0], [gain, loss, 1 - gain - loss], k=100))
        covered += low <= gain - loss <= high
    assert 0.935 <= covered / 2000 <= (0.965 if gain > 0.05 else 0.995)


def test_a_malformed_reply_is_wrong_and_a_missing_label_or_verdict_is_left_out():
    _, rows = outcomes([YES, NO, "no", NO], [True, True, False, None], [False, None, False, False])
    summary = summarise(rows)
    assert (summary["n"], summary["accuracy"], summary["agreement"], summary["malformed_rate"]) == (
        4,
        1 / 3,
        1 / 3,
        0.25,
    )
    assert summary["malformed"] == {"not_json": 1}
    assert (judge_summary(rows)["accuracy"], judge_summary(rows)["failed"]) == (1 / 2, 1)


@pytest.mark.parametrize(
    ("before", "after", "labels", "words"),
    [
        (
            WRONG * 10,
            RIGHT * 10,
            [True, False],
            "Improved: the student ends at 100.0% held-out accuracy.\nIt began at 0.0%",
        ),
        (WRONG * 10, RIGHT * 10, [False, True], "Worse"),  # Although agreement with the judge rose
        (WRONG * 10, RIGHT + WRONG * 9, [True, False], "Within noise"),
        (WRONG, RIGHT, [True, False], "Within noise"),
        (WRONG * 10, RIGHT * 10, [None, None], "whether the answers are right is unknown"),
    ],
)
def test_the_verdict_goes_by_labels_and_the_interval(before, after, labels, words):
    twos = len(before) // 2
    (_, old), (_, new) = (outcomes(side, labels * twos, [True, False] * twos) for side in (before, after))
    result = change(old, new) | {"judge": judge_summary(new) | {"corrections": []}, "probabilities": None}
    text = closing_summary(result | {"warnings": [], "verdict": verdict(result)}, {"before": old, "after": new})
    assert words in text and "\x1b" not in text


def test_a_gain_hides_neither_a_worse_task_nor_more_violations():
    def side(small, large, kept):
        rows = outcomes(small * 10 + large * 40, [True, False] * 50, [None] * 100)[1]
        return [replace(row, task="ab"[n >= 20], checks={"safety": kept}) for n, row in enumerate(rows)]

    said = verdict(result := change(side(RIGHT, WRONG, True), side(WRONG, RIGHT, False)))
    assert said.startswith("Worse on a: the student ends at 80.0% held-out accuracy over 2 tasks.") and "+60.0" in said
    assert standing_table(result)[1:] == [("a", "20", "0.0%", "worse"), ("b", "80", "100.0%", "improved")]
    assert "violates safety rose by 100.0 points" in said
