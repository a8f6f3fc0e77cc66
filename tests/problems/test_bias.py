"""Correcting a simulated judge, whose bias is known."""

import numpy as np
import pytest

from problems.prepare import bias

WORDS = [["parcel", "courier", "late"], ["invoice", "charged", "refund"], ["password", "login", "locked"]]
LIKING = np.array([0.0, 3.0, -3.0])
EVEN, UNEVEN = [1 / 3] * 3, [0.7, 0.15, 0.15]


def simulated(shares, liking, seed=0, telling=True):
    """Texts, true answers and the judge's log-probabilities."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, 300, p=shares)
    topics = labels if telling else rng.choice(3, 300)
    texts = [" ".join([*rng.choice(WORDS[topic], 3), str(rng.integers(1000))]) for topic in topics]
    return texts, labels, 3 * np.eye(3)[labels] + rng.normal(0, 0.7, (300, 3)) + liking


def accuracy(logits, labels):
    return (logits.argmax(axis=1) == labels).mean()


@pytest.mark.parametrize("shares", [EVEN, UNEVEN])
def test_each_way_takes_a_liking_out_whatever_the_shares(shares):
    texts, labels, logits = simulated(shares, LIKING)
    assert accuracy(logits, labels) < 0.6
    found = bias.to_shares(logits, np.array(shares)), bias.to_labels(logits[:30], labels[:30])
    for offsets in (*found, bias.to_neighbours(logits, texts)):
        assert accuracy(logits + offsets, labels) > 0.9


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shares", [EVEN, UNEVEN, [0.9, 0.05, 0.05], [0.5, 0.5, 0]])
def test_neighbours_leave_a_right_judge_alone(shares, seed):
    texts, labels, logits = simulated(shares, 0, seed)
    assert accuracy(logits + bias.to_neighbours(logits, texts), labels) >= accuracy(logits, labels) - 0.01


def test_texts_that_say_nothing_correct_nothing_and_false_shares_do_harm():
    texts, labels, logits = simulated(UNEVEN, 0, telling=False)
    assert not bias.to_neighbours(logits + LIKING, texts).any()
    assert accuracy(logits + bias.to_shares(logits, np.array(EVEN)), labels) < accuracy(logits, labels) - 0.2


@pytest.mark.parametrize("counts", [(160, 120, 120), (300, 60, 40), (240, 160)])
def test_stated_shares_do_not_flatten_a_judge_that_only_votes(counts):
    logits = np.log(np.eye(len(counts)).repeat(counts, axis=0) + 1e-4)
    assert not bias.to_stated_shares(logits, np.full(len(counts), 1 / len(counts))).any()


def test_a_few_labels_do_not_spoil_a_judge_that_is_nearly_always_right():
    rng = np.random.default_rng(5)
    labels = rng.choice(4, 2000, p=[0.6, 0.2, 0.1, 0.1])
    logits = 0.5 * (2.6 * np.eye(4)[labels] + rng.normal(size=(2000, 4)))
    for start in range(0, 600, 20):
        offsets = bias.to_labels(logits[start : start + 20], labels[start : start + 20])
        assert accuracy(logits + offsets, labels) >= accuracy(logits, labels) - 0.01
