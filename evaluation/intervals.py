"""95% intervals: for a rate, a paired difference, and a rate that is seen through a judge."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import NormalDist, fmean, stdev

Z = NormalDist().inv_cdf(0.975)


def wilson(hits: int, n: int) -> tuple[float, float]:
    """Wilson's score interval, which stays sensible at 0 and at n."""
    centre, spread = hits + Z**2 / 2, Z * math.sqrt(hits * (n - hits) / n + Z**2 / 4)
    return max(0.0, (centre - spread) / (n + Z**2)), min(1.0, (centre + spread) / (n + Z**2))


def paired_interval(
    before: Sequence[float], after: Sequence[float], rows: Sequence[Hashable] = (), claims: int = 1
) -> tuple[float, float]:
    """For mean(after) - mean(before), by Bonett and Price's adjusted Wald interval. A mark may be a mean of several.

    Only problems that changed carry information. One row is added for each direction of change, so that a few that all
    went the same way do not give an interval of no width. Problems that share one of `rows` share their luck, so they
    are one cluster. So many `claims` hold together 95% of the time (Bonferroni).
    """
    by_row = defaultdict(list)
    for row, old, new in zip(rows or range(len(before)), before, after, strict=True):
        by_row[row].append(new - old)
    clusters: list[tuple[float, float]] = [(sum(changes), len(changes)) for changes in by_row.values()]
    largest = max(1, *(abs(change) for change, _ in clusters))
    clusters += [(largest, largest), (-largest, largest)]
    n = sum(size for _, size in clusters)
    centre = sum(change for change, _ in clusters) / n
    error = math.sqrt(sum((change - centre * size) ** 2 for change, size in clusters)) / n
    spread = NormalDist().inv_cdf(1 - 0.025 / claims) * error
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
