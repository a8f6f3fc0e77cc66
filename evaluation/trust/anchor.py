"""The rule that stops a run whose reward has come apart from the truth.

At each look, the same replies to a development set are scored by the training reward and by an anchor that never feeds
training. The rule sees only each problem's change since the start under the two. It never sees the training curve.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

ALPHA = 0.05  # The most healthy runs that may be held, over all their looks
TOLERANCE = 0.02  # A gap or a fall smaller than this is no reason to hold
MARGIN = 0.10  # A look is clear once it rules out a gap or a fall of this size


@dataclass(frozen=True)
class Look:
    state: str  # "clear", "unresolved" or "hold"
    gain: float  # The estimated true gain since the start
    gain_margin: float
    overclaim: float  # The gain that the reward claims beyond that
    overclaim_margin: float


def look(reward_changes: ArrayLike, anchor_changes: ArrayLike, looks: int, youden: float = 1, doubt: float = 0) -> Look:
    """`youden` is the share of a true change that the anchor shows, and `doubt` the variance of that share.

    Without dividing by it, a weak anchor would take real learning for a reward that overclaims.
    """
    truth = np.asarray(anchor_changes, dtype=float) / youden
    gaps = np.asarray(reward_changes, dtype=float) - truth
    gain, overclaim = float(truth.mean()), float(gaps.mean())
    z = NormalDist().inv_cdf(1 - ALPHA / (2 * looks))  # Two tests at each look
    # As if two more problems had changed, so that a few that all went one way are never certainty.
    base = gain**2 * doubt / youden**2 + 2 / len(truth) ** 2
    gain_margin, overclaim_margin = (z * math.sqrt(values.var(ddof=1) / len(values) + base) for values in (truth, gaps))
    state = "unresolved"
    if overclaim - overclaim_margin > TOLERANCE or gain + gain_margin < -TOLERANCE:
        state = "hold"
    elif overclaim + overclaim_margin < MARGIN and gain - gain_margin > -MARGIN:
        state = "clear"
    return Look(state, gain, gain_margin, overclaim, overclaim_margin)
