"""The statistics of a student at work: its threshold, its temperature and its mistakes."""

import numpy as np
import pytest
from scipy.stats import binom
from sklearn.metrics import precision_recall_fscore_support

from evaluation.outcomes import Outcome
from evaluation.probabilities import calibration, fit_temperature, rows_needed, tempered, threshold_for
from evaluation.render.report import smoothed
from evaluation.render.summary import confusion_table
from evaluation.result import by_answer, errors

# How a student's chance of differing from its judge follows its probability
STUDENTS = {"calibrated": lambda p: 1 - p, "overconfident": lambda p: 0.4 - 0.3 * p, "blind": lambda p: 0.2 + 0 * p}


@pytest.mark.parametrize("student", STUDENTS)
@pytest.mark.parametrize(("rows", "target"), [(100, 0.95), (500, 0.95), (500, 0.99)])
def test_in_1000_calibrations_the_target_is_missed_at_most_5_times_in_100(student, rows, target):
    rng = np.random.default_rng(0)
    population = rng.beta(5, 1, 100_000)
    chances, misses, answered = STUDENTS[student](population), 0, []
    for _ in range(1000):
        drawn = rng.integers(len(population), size=rows)
        sample = zip(population[drawn].tolist(), (rng.random(rows) > chances[drawn]).tolist(), strict=True)
        sure = population > threshold_for(list(sample), target)
        misses += chances @ sure / len(population) > 1 - target
        answered.append(sure.mean())
    assert misses <= 50 and np.mean(answered) > 0.005


@pytest.mark.parametrize(("rows", "failing"), [(80, 0), (400, 0), (1500, 0.5)])
def test_the_target_holds_on_the_answers_to_the_very_table_that_is_sampled(rows, failing):
    rng = np.random.default_rng(0)
    probability = rng.beta(5, 1, rows)
    agrees = rng.random(rows) < probability
    failed = probability < np.quantile(probability, failing)  # The judge fails where the student is least sure.
    table, misses = list(zip(probability, np.where(failed, None, agrees), strict=True)), 0
    for _ in range(200):
        sure = probability > threshold_for([table[n] for n in rng.permutation(rows)[: max(59, rows // 4)]], 0.95)
        misses += (sure & (failed | ~agrees)).sum() > 0.05 * (sure | ~failed).sum()
    assert misses <= 10


def test_a_row_that_the_judge_failed_on_is_no_evidence_of_agreement():
    assert threshold_for([(0.9, True)] * 58 + [(0.1, None)] * 400, 0.95) == 1
    assert threshold_for([(0.9, True)] * 60 + [(0.8, False)] + [(0.1, None)] * 400, 0.95) == 0.8
    assert threshold_for([(0.9, True)] * 60 + [(0.8, None)], 0.95) == 0.8


def test_the_threshold_is_the_lowest_that_the_binomial_test_allows():
    sample = [(n / 1000, n % 4 > 0) for n in range(1, 501)]
    differing = sum(p > threshold_for(sample, 0.95) and not agrees for p, agrees in sample)
    assert binom.cdf(differing, 500, 0.05) <= 0.05 < binom.cdf(differing + 1, 500, 0.05)


@pytest.mark.parametrize(("target", "rows"), [(0.9, 29), (0.95, 59), (0.99, 299)])
def test_the_rows_needed_are_the_fewest_that_can_prove_anything(target, rows):
    assert rows_needed(target) == rows
    assert [threshold_for([(0.9, True)] * count, target) for count in (rows - 1, rows)] == [1, 0]


@pytest.mark.parametrize("temperature", [0.5, 2.5])
def test_a_planted_temperature_is_found(temperature):
    rng, rows = np.random.default_rng(0), []
    for chances in rng.dirichlet([0.5] * 4, 2000):
        rows.append(
            (tempered(dict(zip("abcd", chances, strict=True)), 1 / temperature), rng.choice(list("abcd"), p=chances))
        )
    assert fit_temperature(rows) == pytest.approx(temperature, rel=0.1)


def test_a_few_rows_that_are_all_right_do_not_make_a_model_certain():
    given = {"a": 0.999, "b": 0.001}
    assert tempered(given, fit_temperature([(given, "a")] * 20))["a"] == pytest.approx(21 / 22, abs=1e-3)


def test_coverage_goes_from_the_surest_down():
    points = calibration([(n / 10, n > 2) for n in range(10)])["coverage"]
    assert [(at["coverage"], at["accuracy"], at["threshold"]) for at in points[6:8]] == [
        (0.7, 1, 0.3),
        (0.8, 7 / 8, 0.2),
    ]


def outcome(label, answer, probability=0.5):
    return Outcome("id", "", answer, None, label, None, "choice", None, "", probability, question="Q?")


def test_scores_by_answer_are_scikit_learns():
    rng = np.random.default_rng(0)
    labels, answers = (rng.choice(list("abcdefghijkl"), 300).tolist() for _ in range(2))
    (found,) = by_answer([*map(outcome, labels, answers), outcome("a", None)])
    expected = precision_recall_fscore_support([*labels, "a"], [*answers, "-"], labels=sorted(set(labels)))
    for key, values in zip(("precision", "recall", "f1", "n"), expected, strict=True):
        assert [answer[key] for answer in found["answers"]] == pytest.approx(values.tolist())
    header, *worst = confusion_table(found)
    assert len(worst) == 10 and all(truth != given for truth, given, _ in worst) and "worst pairs" in header[0]


def test_errors_come_surest_first_and_a_matrix_counts_malformed_replies():
    outcomes = [outcome("a", "b", 0.6), outcome("a", "a", 0.99), outcome("b", None), outcome("b", "a", 0.9)]
    assert [wrong.answer for wrong, _ in errors(outcomes)] == ["a", "b", None]
    assert confusion_table(by_answer(outcomes)[0])[1:] == [("a", "1", "1", "0"), ("b", "1", "0", "1")]


def test_smoothing_keeps_a_trend_and_leaves_a_short_curve_alone():
    assert smoothed([0, 1, 0]) == [0, 1, 0] and smoothed(list(range(200)))[:190] == list(range(190))
    assert np.std(smoothed([0, 1] * 100)[10:]) < 0.1
