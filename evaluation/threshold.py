"""How sure a student must be to answer by itself, so that it and its judge together agree with that judge often enough.

A row counts against agreement only if the student answers it, and the judge differs or fails. Raising the threshold can
only remove such rows, so thresholds are tested from the highest down, each by an exact binomial test, until one fails.
That spends the 5% only once (fixed-sequence testing, as in Learn then Test, arXiv:2110.01052).
"""

import math
from collections.abc import Sequence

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
