"""Advantages that are scaled by the group's mean, so that a good reply teaches the more the rarer it is.

`scale_rewards="mean"` is MaxRL (arXiv:2602.02710):

    A = r / mean(r) - 1

If a reward is 1 for success and 0 for failure, mean(r) estimates p, the chance of success on this prompt. GRPO's
gradient is about that of p, which fades as success gets rare. This is the gradient of log p, as in supervised learning:
every prompt with a success pulls equally hard, so an answer that has become rare comes back.

With "shared", the copies of a reply first divide its reward among them. If q is a reply's part of all that the group's
distinct replies earn, and p its part of the group's samples, that makes

    A = q / p - 1

which is the gradient of the cross-entropy from q. So a reply gains nothing by being common, and the policy keeps the
variety that it needs to find a better one.
"""

from collections import Counter
from dataclasses import replace
from statistics import fmean

from torch import Tensor

from grpo.records import Group, Sample
from grpo.trainer import group_advantages, reward_table


def mean_scaled_advantages(groups: list[Group], shared: bool) -> Tensor:  # [P, G]
    """Gates are applied to the scaled rewards. Applied first, they would make saying nothing seem a great gain."""
    return group_advantages(reward_table([_scaled(group, shared) for group in groups]), "none")


def _scaled(group: Group, shared: bool) -> Group:
    """With each reward divided by the mean, in which a reply that breaks a gate counts as a failure."""
    rewards = [sample.reward or 0.0 for sample in group.passing]
    failure = min([0.0, *rewards])  # A mean that could be 0 or negative would be no scale.
    if group.flat or max(rewards, default=failure) == failure:
        return group
    copies = Counter(map(_said, group.passing)) if shared else {}

    def earned(sample: Sample) -> float:
        return ((sample.reward or 0.0) - failure) / copies.get(_said(sample), 1)

    mean = fmean([*map(earned, group.passing), *(0.0 for sample in group.samples if sample.violates)])
    samples = [each if each.reward is None else replace(each, reward=earned(each) / mean) for each in group.samples]
    return replace(group, samples=samples)


def _said(sample: Sample) -> str:
    """What makes two replies the same. Thoughts, and spaces at either end, do not set them apart."""
    return repr(sample.messages) if sample.messages else sample.answer.strip()
