"""`scale_rewards="mean"`: advantages as in MaxRL (arXiv:2602.02710).

    A = r / mean(r) - 1

If a reward is 1 for success and 0 for failure, mean(r) estimates p, the chance of success on this prompt. GRPO's
gradient is about that of p, which fades as success gets rare. This is the gradient of log p, as in supervised
learning: every prompt with a success pulls equally hard, so an answer that has become rare comes back.

Gates are applied to the scaled rewards. Applied first, they would make saying nothing seem a great gain.
"""

from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from grpo.records import Group, Sample
from grpo.trainer import group_advantages


def mean_scaled_advantages(groups: list[Group]) -> Tensor:  # [P, G]
    rewards = torch.tensor([_scaled(group).gated_rewards for group in groups], dtype=torch.float64)
    return group_advantages(rewards, "none")


def _scaled(group: Group) -> Group:
    """With each reward divided by the mean, in which a reply that breaks a gate counts as a failure."""
    earned = [sample.reward or 0.0 for sample in group.passing]
    failure = min([0.0, *earned])  # A mean that could be 0 or negative would be no scale.
    if group.flat or max(earned, default=failure) == failure:
        return group
    mean = fmean([reward - failure for reward in earned] + [0.0 for sample in group.samples if sample.violates])

    def scaled(sample: Sample) -> Sample:
        return sample if sample.reward is None else replace(sample, reward=(sample.reward - failure) / mean)

    return replace(group, samples=list(map(scaled, group.samples)))
