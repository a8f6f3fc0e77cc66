"""Measuring a judge's liking for some options, as an offset to add to each option's log-probability.

Each way takes `logits` [N, K], the judge's log-probabilities of K options on N problems, and returns offsets [K].
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

Array = NDArray[Any]

NEIGHBOURS = 10
MARGIN = 2.0  # Standard errors by which the answers that offsets mend must outnumber those that they break
MIN_GAIN = 0.05  # Nats of information, below which offsets that were found without labels are taken for noise
MIN_KAPPA = 0.6  # How well neighbours must agree, beyond chance, for their agreement to be worth following
PENALTY = 0.02  # Nats of information that an offset of 1 must earn


def to_shares(logits: Array, shares: Array) -> Array:
    """So that each option is the likeliest on its share of the problems. If the shares are wrong, so is the result."""
    temperature, offsets = 0.1, np.zeros(len(shares))  # Nearly a count of winners, but smooth enough to iterate on
    for _ in range(300):
        given = softmax((logits + offsets) / temperature, axis=1).mean(axis=0)
        offsets += temperature * np.log(shares / (given + 1e-9)).clip(-2, 2)
    return offsets


def to_stated_shares(logits: Array, shares: Array) -> Array:
    """0 unless the answers come nearer to the shares. A judge that only votes leaves no close cases to move."""

    def distance(offsets: Array) -> float:
        counts = np.bincount((logits + offsets).argmax(axis=1), minlength=len(shares))
        return float(np.abs(counts / len(logits) - shares).sum())

    offsets, none = to_shares(logits, shares), np.zeros(len(shares))
    return offsets if distance(offsets) < distance(none) / 2 else none


def to_labels(logits: Array, labels: Array, margin: float = MARGIN) -> Array:
    """Those that make the labels likeliest, drawn a little towards 0. They are 0 unless they pass McNemar's test."""
    truth, offsets = np.eye(logits.shape[1])[labels], np.zeros(logits.shape[1])
    for _ in range(1000):
        gradient = (truth - softmax(logits + offsets, axis=1)).sum(axis=0) - 0.25 * offsets
        offsets += gradient / len(labels)
    was_right, is_right = logits.argmax(axis=1) == labels, (logits + offsets).argmax(axis=1) == labels
    mended, broken = (is_right & ~was_right).sum(), (was_right & ~is_right).sum()
    return offsets if mended - broken > margin * np.sqrt(mended + broken) else np.zeros_like(offsets)


def to_neighbours(logits: Array, texts: Sequence[str]) -> Array:
    """Those under which a problem's answer says most about the answers to the texts that are most like it.

    A judge that folds one option into another loses that information, and one that splits a class at random gains
    none. So this assumes nothing about how common each option is. The offsets are 0 unless the evidence is strong.
    But where the truth does not follow the wording, they move a right judge's answers to follow it.
    """
    count, neighbours = logits.shape[1], _nearest(texts)
    none = np.zeros(count)

    def pairs(offsets: Array) -> Array:
        """[K, K]: how often a problem has one answer and its neighbour another."""
        answers = (logits + offsets).argmax(axis=1)
        table = np.bincount((answers[:, None] * count + answers[neighbours]).ravel(), minlength=count**2)
        table = table.reshape(count, count)
        table = table + table.T + 0.5
        return np.asarray(table / table.sum())

    def merit(offsets: Array) -> float:
        return _information(pairs(offsets)) - PENALTY * float(np.abs(offsets - np.median(offsets)).mean())

    # From somewhere between no correction and equal shares, move one option at a time.
    even = to_shares(logits, np.full(count, 1 / count))
    best = max((part * even for part in np.linspace(0, 1, 11)), key=merit)
    moves = sorted(np.linspace(-3, 3, 25), key=abs)
    for _ in range(3):
        for option in np.eye(count):
            best = max((best + move * option for move in moves), key=merit)
    gain = _information(pairs(best)) - _information(pairs(none))
    return best if gain >= MIN_GAIN and _kappa(pairs(best)) >= MIN_KAPPA else none


def character_features(**options: Any) -> Any:
    """scikit-learn's TF-IDF of runs of 2 to 5 characters, which needs no knowledge of the language."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True, dtype=np.float32, **options)


def _nearest(texts: Sequence[str]) -> Array:
    """[N, NEIGHBOURS]"""
    features = character_features().fit_transform(texts)
    likeness = (features @ features.T).toarray()
    np.fill_diagonal(likeness, -1)
    return np.argsort(-likeness, axis=1, kind="stable")[:, :NEIGHBOURS]


def _information(pairs: Array) -> float:
    shares = pairs.sum(axis=0)
    return float((pairs * np.log(pairs / np.outer(shares, shares))).sum())


def _kappa(pairs: Array) -> float:
    chance = (pairs.sum(axis=0) ** 2).sum()
    return float((pairs.trace() - chance) / (1 - chance))
