"""DPO (arXiv:2305.18290), and its variant CODPO (arXiv:2409.20370). For a chosen reply a+ and a rejected one a-:

    rho(a) = log p(a) - log p_ref(a)
    loss   = -log sigmoid(beta * (rho(a+) - rho(a-))) - nll_weight * log p(a+) / |a+|

Only CODPO has the second term, and it always samples its pairs.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from grpo.config import Config
from grpo.interfaces import Figures, Objective, Sampler
from grpo.model.policy import Policy
from grpo.records import Batch, Group, Sample
from grpo.sampling.decoder import Decoder
from grpo.sampling.given import Pairs


class DPO(Objective):
    """On the pairs that came with the data; or if there is a reward, on each sampled group's best and worst."""

    needs_reference = True
    needs_whole_groups = True

    def sampler(self, usual: Sampler, decoder: Decoder, rewarded: bool) -> Sampler:
        return usual if rewarded or self.config.objective == "codpo" else Pairs(lambda _: decoder)

    def advantages(self, groups: list[Group]) -> list[Group]:
        return groups  # It learns from pairs instead.

    def select(self, groups: list[Group]) -> list[Group]:
        pairs = [replace(group, samples=preference(group)) for group in groups]
        return [group for group in pairs if group.samples]

    def teaches(self, group: Group) -> bool:
        return True

    def micro_batches(self, groups: list[Group], policy: Policy) -> list[Batch]:
        return [with_reference(batch, policy, self.config) for batch in super().micro_batches(groups, policy)]

    def denominator(self, groups: list[Group]) -> float:
        return len(groups)

    def loss(self, logprobs: Tensor, batch: Batch) -> tuple[Tensor, Figures]:
        """Rows alternate between chosen and rejected."""
        assert batch.ref_logprobs is not None
        beta = self.config.beta or 0.1
        nll_weight = self.config.codpo_nll_weight if self.config.objective == "codpo" else 0.0
        logps = logprobs.where(batch.mask, 0).sum(dim=1)  # [B]
        rewards = beta * (logps - batch.ref_logprobs.where(batch.mask, 0).sum(dim=1))  # [B]
        margins = rewards[0::2] - rewards[1::2]  # [B / 2]
        lengths = batch.mask[0::2].sum(dim=1).clamp(min=1)  # [B / 2]
        loss = -torch.nn.functional.logsigmoid(margins) - nll_weight * logps[0::2] / lengths

        figures = {"rewards/margins": margins, "rewards/accuracies": margins > 0}
        for name, values in (("rewards", rewards), ("logps", logps)):
            figures |= {f"{name}/chosen": values[0::2], f"{name}/rejected": values[1::2]}
        return loss.sum(), {name: values.repeat_interleave(2)[:, None] for name, values in figures.items()}


@torch.no_grad()
def with_reference(batch: Batch, policy: Policy, config: Config) -> Batch:
    """For objectives that select a few samples, so that the reference need read no others."""
    ref_logprobs, _ = policy.reference.logprobs(batch.samples, config.temperature)
    return replace(batch, ref_logprobs=ref_logprobs)


def preference(group: Group) -> list[Sample]:
    """The best reply that passes, and the worst that violates or else the worst of all. Empty if none is worse."""
    if group.given:
        return group.samples
    passing, violating = group.passing, [sample for sample in group.samples if sample.violates]
    if not passing or group.flat:
        return []
    return [max(passing, key=reward_of), min(violating or passing, key=reward_of)]


def reward_of(sample: Sample) -> float:
    return math.inf if sample.reward is None else sample.reward  # Only a violator, which is then never the worst
