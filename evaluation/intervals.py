"""95% intervals: for a rate, a paired difference, and a rate that is seen through a judge."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

Z = NormalDist().inv_cdf(0.975)


def wilson(hits: int, n: int) -> tuple[float, float]:
    """Wilson's score interval, which stays sensible at 0 and at n."""
    centre, spread = hits + Z**2 / 2, Z * math.sqrt(hits * (n - hits) / n + Z**2 / 4)
    return max(0.0, (centre - spread) / (n + Z**2)), min(1.0, (centre + spread) / (n + Z**2))


def paired_interval(before: Sequence[float], after: Sequence[float]) -> tuple[float, float]:
    """For mean(after) - mean(before), by Bonett and Price's adjusted Wald interval.

    Only problems that changed carry information. One is added to the count of each direction of change, so that a few
    problems that all went the same way do not give an interval of no width. A mark may be a mean of several.
    """
    changes, n = [new - old for old, new in zip(before, after, strict=True)], len(before) + 2
    centre, square = sum(changes) / n, (sum(change**2 for change in changes) + 2) / n
    spread = Z * math.sqrt((square - centre**2) / n)
    return max(-1.0, centre - spread), min(1.0, centre + spread)


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """By the normal approximation, which wants a few dozen values."""
    centre, spread = fmean(values), Z * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.inf
    return centre - spread, centre + spread


def corrected_rate(
    passed: int, n: int, positives: tuple[int, int], negatives: tuple[int, int]
) -> tuple[float, tuple[float, float]] | None:
    """The true rate behind a judge's `passed` of `n` (Rogan and Gladen), with Lang and Reiczigel's interval.

    `positives` and `negatives` are how many of each the judge got right when it was calibrated, and of how many.
    None if that does not show the judge to be better than chance.
    """
    sensitivity, specificity = ((right + 1) / (of + 2) for right, of in (positives, negatives))
    variances = [rate * (1 - rate) / (of + 2) for rate, (_, of) in ((sensitivity, positives), (specificity, negatives))]
    youden = sensitivity + specificity - 1
    if not positives[1] or not negatives[1] or youden <= Z * math.sqrt(sum(variances)):
        return None
    seen = (passed + Z**2 / 2) / (n + Z**2)
    rate = (seen + specificity - 1) / youden
    centre = rate + 2 * Z**2 * (rate * variances[0] - (1 - rate) * variances[1])
    variance = seen * (1 - seen) / (n + Z**2) + rate**2 * variances[0] + (1 - rate) ** 2 * variances[1]
    spread = Z * math.sqrt(variance) / youden
    false_passes = 1 - negatives[0] / negatives[1]
    estimate = (passed / n - false_passes) / (positives[0] / positives[1] - false_passes)
    estimate, low, high = (min(1.0, max(0.0, value)) for value in (estimate, centre - spread, centre + spread))
    return estimate, (low, high)
