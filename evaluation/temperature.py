"""One number that makes a model's probabilities mean what they say (temperature scaling, arXiv:1706.04599)."""

import math
from collections.abc import Sequence
from statistics import fmean

from judge.types import Probabilities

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
