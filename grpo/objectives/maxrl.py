"""`scale_rewards="mean"`: advantages as in MaxRL (arXiv:2602.02710).

    A = r / mean(r) - 1

If a reward is 1 for success and 0 for failure, mean(r) estimates p, the chance of success on this prompt. GRPO's
gradient is about that of p, which fades as success gets rare. This is the gradient of log p, as in supervised
learning: every prompt with a success pulls equally hard, so an answer that has become rare comes back.
"""

from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from grpo.errors import SetupError
from grpo.records import Group
from grpo.trainer import group_advantages


def mean_scaled_advantages(groups: list[Group]) -> Tensor:  # [P, G]
    # Gates come after the scaling. Otherwise, where success is rare, saying nothing would seem a great gain.
    rewards = torch.tensor([_scaled(group).gated_rewards for group in groups], dtype=torch.float64)
    return group_advantages(rewards, "none")


def _scaled(group: Group) -> Group:
    """With each reward divided by the mean, in which a reply that breaks a gate counts as a failure."""
    earned = [sample.reward or 0.0 for sample in group.passing]
    if not any(earned):
        return group
    if min(earned) < 0:
        raise SetupError(f'scale_rewards="mean" needs rewards of 0 or more, but row {group.index} got {min(earned):g}')
    mean = fmean(earned + [0.0 for sample in group.samples if sample.violates])
    return replace(group, samples=[replace(own, reward=own.reward and own.reward / mean) for own in group.samples])
