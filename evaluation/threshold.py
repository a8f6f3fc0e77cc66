"""How sure a student must be to answer by itself, so that it and its judge together agree with that judge often enough.

A row counts against agreement only if the student answers it and differs. Raising the threshold can only remove such
rows, so thresholds are tested from the highest down, each by an exact binomial test, until one fails. That spends the
5% only once (fixed-sequence testing, as in Learn then Test, arXiv:2110.01052).
"""

import math
from collections.abc import Sequence

RISK = 0.05  # The chance, over the draw of the sample, that the target is missed


def rows_needed(target: float) -> int:
    """With fewer, even a sample with no disagreement at all would prove nothing."""
    return math.ceil(math.log(RISK) / math.log(target))


def threshold_for(sample: Sequence[tuple[float, bool]], target: float) -> float:
    """From (the student's probability, does it agree). The student answers where it is above the result."""
    from scipy.stats import binom

    tolerated = int((binom.cdf(range(len(sample)), len(sample), 1 - target) <= RISK).sum()) - 1  # Disagreements
    if tolerated < 0:
        return 1.0
    differing = sorted((probability for probability, agrees in sample if not agrees), reverse=True)
    return differing[tolerated] if tolerated < len(differing) else 0.0
