"""Scores for a model's probabilities and for its repeated samples."""

import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean

from judge.types import Probabilities

BINS = 10


def brier(probabilities: Probabilities, truth: str) -> float:
    """From 0, certain and right, to 2."""
    return sum((p - (key == truth)) ** 2 for key, p in probabilities.items())


def ranked_probability_score(probabilities: Probabilities, truth: int) -> float:
    """Brier's score for ordered levels, from 0 to 1: a near miss costs less than a far one."""
    below = accumulate(probabilities[str(level)] for level in range(len(probabilities) - 1))
    return fmean((p - (truth <= level)) ** 2 for level, p in enumerate(below))


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def calibration(pairs: Sequence[tuple[float, bool]]) -> tuple[float, list[dict[str, float]]]:
    """From (confidence, was it right), the expected calibration error and the bins that are not empty."""
    binned: dict[int, list[tuple[float, bool]]] = {}
    for confidence, right in sorted(pairs):
        binned.setdefault(min(int(confidence * BINS), BINS - 1), []).append((confidence, right))
    bins = []
    for own in binned.values():
        bins.append({"confidence": fmean(c for c, _ in own), "accuracy": fmean(r for _, r in own), "n": len(own)})
    return sum(bin_["n"] * abs(bin_["accuracy"] - bin_["confidence"]) for bin_ in bins) / len(pairs), bins


def coverage(pairs: Sequence[tuple[float, bool]]) -> list[dict[str, float]]:
    """From (confidence, was it right): the accuracy on the surest tenth, fifth and so on, and where each ends."""
    ranked = sorted(pairs, key=lambda pair: -pair[0])
    points = []
    for count in sorted({math.ceil(len(ranked) * tenths / 10) for tenths in range(1, 11)} - {0}):
        accuracy = fmean(right for _, right in ranked[:count])
        points.append({"coverage": count / len(ranked), "accuracy": accuracy, "threshold": ranked[count - 1][0]})
    return points


# One number that makes a model's probabilities mean what they say (temperature scaling, arXiv:1706.04599).

LOWEST, HIGHEST = 0.25, 8.0
MIN_ROWS = 20
TINY = 1e-30


def tempered(probabilities: Probabilities, temperature: float) -> Probabilities:
    """Above 1 it makes the model less sure. The answers keep their order."""
    weights = {key: max(p, TINY) ** (1 / temperature) for key, p in probabilities.items()}
    total = math.fsum(weights.values())
    return {key: weight / total for key, weight in weights.items()}


def fit_temperature(rows: Sequence[tuple[Probabilities, str]]) -> float:
    """The one under which each row's true key is likeliest."""
    from scipy.optimize import minimize_scalar

    # As in Platt's scaling, each row counts as slightly wrong. Otherwise a few rows that are all right mean certainty.
    doubt = 1 / (len(rows) + 2)

    def surprise(probabilities: Probabilities, truth: str) -> float:
        others = math.fsum(p for key, p in probabilities.items() if key != truth)
        return -(1 - doubt) * math.log(probabilities[truth]) - doubt * math.log(others)

    def loss(temperature: float) -> float:
        return fmean(surprise(tempered(probabilities, temperature), truth) for probabilities, truth in rows)

    return float(minimize_scalar(loss, bounds=(LOWEST, HIGHEST), method="bounded").x)


# How sure a student must be to answer by itself, so that it and its judge together agree with that judge often enough.
#
# A row counts against agreement only if the student answers it, and the judge differs or fails. Raising the threshold can
# only remove such rows, so thresholds are tested from the highest down, each by an exact binomial test, until one fails.
# That spends the 5% only once (fixed-sequence testing, as in Learn then Test, arXiv:2110.01052).

RISK = 0.05  # The chance, over the draw of the sample, that the target is missed


def rows_needed(target: float) -> int:
    """With fewer, even a sample with no disagreement at all would prove nothing."""
    return math.ceil(math.log(RISK) / math.log(target))


def threshold_for(sample: Sequence[tuple[float, bool | None]], target: float) -> float:
    """From (the student's probability, does it agree), with None where the judge failed.

    The student answers where it is above the result.
    """
    from scipy.stats import binom

    # Where the judge fails, a row has an answer only if the student gives one. Until then it is no evidence.
    answered = sum(agrees is not None for _, agrees in sample)
    if answered < rows_needed(target):
        return 1.0
    doubtful = sorted((row for row in sample if not row[1]), key=lambda row: row[0], reverse=True)
    for differing, (probability, agrees) in enumerate(doubtful, 1):
        answered += agrees is None
        if binom.cdf(differing, answered, 1 - target) > RISK:
            return probability
    return 0.0
