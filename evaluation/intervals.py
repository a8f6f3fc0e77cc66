"""95% intervals for a rate, and for the difference between two rates measured on the same problems."""

import math
from collections.abc import Sequence
from statistics import NormalDist

Z = NormalDist().inv_cdf(0.975)


def wilson(hits: int, n: int) -> tuple[float, float]:
    """Wilson's score interval, which stays sensible at 0 and at n."""
    centre, spread = hits + Z**2 / 2, Z * math.sqrt(hits * (n - hits) / n + Z**2 / 4)
    return max(0.0, (centre - spread) / (n + Z**2)), min(1.0, (centre + spread) / (n + Z**2))


def paired_interval(before: Sequence[bool], after: Sequence[bool]) -> tuple[float, float]:
    """For mean(after) - mean(before), by Bonett and Price's adjusted Wald interval.

    Only problems that changed carry information. One is added to the count of each direction of change, so that a few
    problems that all went the same way do not give an interval of no width.
    """
    pairs, n = list(zip(before, after, strict=True)), len(before) + 2
    gained, lost = (pairs.count((False, True)) + 1) / n, (pairs.count((True, False)) + 1) / n
    spread = Z * math.sqrt((gained + lost - (gained - lost) ** 2) / n)
    return max(-1.0, gained - lost - spread), min(1.0, gained - lost + spread)
