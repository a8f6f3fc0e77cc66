"""A model's probabilities: how good they are, the temperature that mends them, and when they are high enough to use."""

import math
from collections.abc import Sequence
from itertools import accumulate, groupby
from statistics import fmean
from typing import Any

from judge.types import Probabilities

BINS = 10
TEMPERATURES = 0.25, 8.0  # The lowest and the highest that are tried
TINY = 1e-30
RISK = 0.05  # The chance, over the draw of the sample, that a threshold misses its target


def brier(probabilities: Probabilities, truth: str) -> float:
    """From 0, certain and right, to 2."""
    return sum((p - (key == truth)) ** 2 for key, p in probabilities.items())


def ranked_probability_score(probabilities: Probabilities, truth: int) -> float:
    """Brier's score for ordered levels, from 0 to 1: a near miss costs less than a far one."""
    below = accumulate(probabilities[str(level)] for level in range(len(probabilities) - 1))
    return fmean((p - (truth <= level)) ** 2 for level, p in enumerate(below))


def calibration(pairs: Sequence[tuple[float, bool]]) -> dict[str, Any]:
    """From (confidence, was it right): the expected calibration error, its bins, and accuracy against coverage."""
    ranked, bins, coverage = sorted(pairs, key=lambda pair: -pair[0]), [], []
    for _, members in groupby(reversed(ranked), key=lambda pair: min(int(pair[0] * BINS), BINS - 1)):
        confidences, rights = zip(*members, strict=True)
        bins.append({"confidence": fmean(confidences), "accuracy": fmean(rights), "n": len(rights)})
    for count in sorted({math.ceil(len(ranked) * tenths / 10) for tenths in range(1, 11)} - {0}):
        accuracy = fmean(right for _, right in ranked[:count])
        coverage.append({"coverage": count / len(ranked), "accuracy": accuracy, "threshold": ranked[count - 1][0]})
    gaps = sum(bin_["n"] * abs(bin_["accuracy"] - bin_["confidence"]) for bin_ in bins)
    return {"calibration_error": gaps / len(pairs) if pairs else None, "calibration": bins, "coverage": coverage}


def tempered(probabilities: Probabilities, temperature: float) -> Probabilities:
    """Above 1 it makes the model less sure. The answers keep their order (temperature scaling, arXiv:1706.04599)."""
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

    return float(minimize_scalar(loss, bounds=TEMPERATURES, method="bounded").x)


def rows_needed(target: float) -> int:
    """With fewer, even a sample with no disagreement at all would prove nothing."""
    return math.ceil(math.log(RISK) / math.log(target))


def threshold_for(sample: Sequence[tuple[float, bool | None]], target: float) -> float:
    """The probability above which a student may answer in its judge's place, and the answers still agree that often.

    `sample` holds (the student's probability, does it agree), with None where the judge failed. A row counts against
    agreement only if the student answers it, and the judge differs or fails. Raising the threshold can only remove such
    rows, so thresholds are tested from the highest down, each by an exact binomial test, until one fails. That spends
    the risk only once (fixed-sequence testing, as in Learn then Test, arXiv:2110.01052).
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
