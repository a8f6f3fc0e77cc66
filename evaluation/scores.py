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
