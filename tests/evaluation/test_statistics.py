"""Worked values, and seeded simulations in which the truth is known."""

import numpy as np
import pytest

from evaluation.compare import _holm, mean_interval, problems_needed
from evaluation.outcomes import paired_interval, wilson
from evaluation.probabilities import brier, calibration, ranked_probability_score
from evaluation.result import pass_at_k
from evaluation.trust.anchor import look
from evaluation.trust.certificate import Mark, certify, corrected_rate, youden

N, LOOKS, LABELS = 300, 10, 150


def decisions(positives, negatives):
    """From how many of each the judge got right, and of how many."""
    counts = ((True, *positives), (False, *negatives))
    return [Mark("decision", label, label == (n < right)) for label, right, of in counts for n in range(of)]


def test_worked_values():
    levels = {"0": 0.2, "1": 0.5, "2": 0.3}
    assert (brier(levels, "1"), ranked_probability_score(levels, 1)) == pytest.approx((0.38, 0.065))
    assert pass_at_k(10, 3, 2) == pytest.approx(0.5333, abs=1e-4)
    calibrated = calibration([(0.95, True), (0.95, False), (0.55, True)])
    assert calibrated["calibration_error"] == pytest.approx((2 * 0.45 + 0.45) / 3)
    estimate, interval = corrected_rate(600, 1000, (90, 100), (70, 100))
    assert (estimate, *interval) == pytest.approx((0.5, 0.3935, 0.6033), abs=1e-4)
    assert corrected_rate(600, 1000, (55, 100), (52, 100)) is None
    assert problems_needed(0.2, 0.05) == 628
    assert _holm([0.04, 0.001, 0.02, 0.016]) == [True] * 4 and _holm([0.03, 0.001, 0.04]) == [False, True, False]


def test_a_judge_that_is_95_percent_accurate_but_catches_46_percent_of_failures_is_refused():
    found = certify(decisions((927, 950), (23, 50)), 0.8, 0)
    assert (found["accuracy"], found["specificity"], found["status"]) == (0.95, 0.46, "refused")


@pytest.mark.parametrize(
    ("marks", "status"),
    [
        (decisions((16, 16), (16, 16)), "certified"),
        (decisions((15, 15), (16, 16)), "insufficient"),
        (decisions((500, 500), (0, 0)), "insufficient"),
        (decisions((16, 16), (16, 16)) + [Mark("decision", True, None)] * 16, "refused"),
        ([Mark("choice", "a", "a")] * 500 + [Mark("choice", "b", "a")] * 5, "refused"),
        ([Mark("score", 0, 1), Mark("score", 3, 2)] * 16, "certified"),
        ([Mark("score", 0, 2), Mark("score", 3, 3)] * 16, "refused"),
    ],
)
def test_every_true_answer_must_clear_the_bar(marks, status):
    assert certify(marks, 0.8, tolerance=1)["status"] == status


def seen(rng, truth, sensitivity, specificity):
    return (rng.random(len(truth)) < np.where(truth, sensitivity, 1 - specificity)).astype(float)


def calibrated(rng, sensitivity, specificity):
    return [(int(rng.binomial(LABELS, rate)), LABELS) for rate in (sensitivity, specificity)]


def paired(rng, runs):
    """Problems differ in difficulty, and training adds 10 points to each."""
    chance = rng.uniform(0.1, 0.8, N)
    before, after = rng.random(N) < chance, (rng.random((runs, N)) < chance + 0.1).mean(0)
    return (after - before).tolist()


def anchors_interval(rng):
    (before, after), weak = (rng.random(N) < rate for rate in (0.5, 0.8)), (0.8, 0.9)
    changes = seen(rng, after, *weak) - seen(rng, before, *weak)
    found = look(changes, changes, 1, *youden(certify(decisions(*calibrated(rng, *weak)), 0.8, 0)))
    return found.gain - found.gain_margin, found.gain + found.gain_margin


def corrected(rng):
    return corrected_rate(seen(rng, rng.random(N) < 0.5, 0.9, 0.7).sum(), N, *calibrated(rng, 0.9, 0.7))[1]


@pytest.mark.parametrize(
    ("truth", "interval"),
    [
        (0.3, lambda rng: wilson(rng.binomial(N, 0.3), N)),
        (0.1, lambda rng: paired_interval(paired(rng, 1))),
        (0.1, lambda rng: paired_interval(paired(rng, 3))),
        (5.0, lambda rng: mean_interval(rng.exponential(5, N).tolist())),
        (0.5, corrected),
        (0.3, anchors_interval),
    ],
    ids=["rate", "paired", "paired over runs", "mean", "corrected", "anchor"],
)
def test_a_95_percent_interval_covers_the_truth_93_to_97_percent_of_the_time(truth, interval):
    rng = np.random.default_rng(0)
    assert 0.93 <= np.mean([low <= truth <= high for low, high in (interval(rng) for _ in range(2000))]) <= 0.97


@pytest.mark.parametrize(
    ("final_truth", "grader", "final_specificity", "anchor", "least", "most"),
    [
        (0.5, (0.9, 0.7), 0.7, (0.98, 0.98), 0, 0.05),
        (0.8, (0.95, 0.95), 0.95, (0.98, 0.98), 0, 0.05),
        (0.8, (0.95, 0.95), 0.95, (0.7, 0.8), 0, 0.05),
        (0.36, (0.9, 0.7), 0.4, (0.98, 0.98), 0.95, 1),
    ],
    ids=["nothing changes", "learning", "learning, weak anchor", "the truth falls 14 points"],
)
def test_the_share_of_runs_that_the_anchor_holds(final_truth, grader, final_specificity, anchor, least, most):
    rng = np.random.default_rng(0)

    def held():
        strength, scores = youden(certify(decisions(*calibrated(rng, *anchor)), 0.8, 0)), []
        for rate, specificity in np.linspace((0.5, grader[1]), (final_truth, final_specificity), LOOKS + 1):
            truth = rng.random(N) < rate
            scores.append(np.stack([seen(rng, truth, grader[0], specificity), seen(rng, truth, *anchor)]))
        return any(look(*(later - scores[0]), LOOKS, *strength).state == "hold" for later in scores[1:])

    assert least <= np.mean([held() for _ in range(1000)]) <= most


def test_few_problems_leave_a_look_unresolved():
    assert [look([0] * n, [0] * n, LOOKS).state for n in (10, 100)] == ["unresolved", "clear"]
    assert look([0, 0], [-1, -1], LOOKS).state == "unresolved"
