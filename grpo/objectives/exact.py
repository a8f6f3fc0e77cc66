"""Exact groups: GRPO for a prompt whose replies can be listed, so that none need be sampled.

The group is every listed reply a, and one more member, "anything else", which holds the rest of the probability.

    q(a) = exp(r(a)) / sum exp(r)        the target: 0 for a reply that violates a gate, and for anything else
    A(a) = q(a) - p_old(a)               sums to 0 within the group, as q and p_old each sum to 1

These advantages go through `grpo_loss`, with each member as one token. While p is still p_old, the gradient is
-sum (q - p) grad log p. As sum p grad log p = 0, that is the gradient of the cross-entropy -sum q log p. So an answer
that has become unlikely can still come back, which under a policy gradient it cannot, and whatever is not listed, such
as broken JSON, loses its probability.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from grpo.config import Config
from grpo.errors import SetupError
from grpo.interfaces import Figures, Objective, OnSampled, Sampler
from grpo.model.policy import Policy
from grpo.objectives.dpo import with_reference
from grpo.records import Batch, Group, Row, Sample
from grpo.sampling.decoder import Decoder
from grpo.sampling.given import demonstrations
from grpo.trainer import grpo_loss

# Only the likeliest replies are scored: as few as hold this much of the target, and at most so many. The others become
# part of "anything else". So a step costs about the same with 255 replies as with a few.
COVERED, MAX_SCORED = 0.99, 16


class Candidates(Sampler):
    """No sampling at all: each row lists the replies that could be given, and they are its group."""

    draws = False

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    def check(self, row: Row, where: str) -> None:
        replies = row.get("candidates")
        if not isinstance(replies, list | tuple) or set(map(type, replies)) != {str}:
            raise SetupError(f'{where}: the objective exact needs "candidates", a list of the replies to choose among')
        if len(set(replies)) < len(replies):
            raise SetupError(f'{where}: "candidates" lists a reply twice')
        if not self._decoder.text.surely_fits(row["prompt"], max(map(len, map(str.encode, replies))) + 1):
            self._samples(row, where)

    def fill(self, policy: Policy, groups: Sequence[Group], on_sampled: OnSampled) -> list[Group]:
        listed = [replace(group, samples=self._samples(group.row, f"row {group.index}")) for group in groups]
        for group in listed:
            on_sampled(group)
        return listed

    def _samples(self, row: Row, where: str) -> list[Sample]:
        """Each ends with the stop token, so that no reply is the opening of another and their probabilities add up."""
        return demonstrations({**row, "candidates": list(row["candidates"])}, "candidates", where, self._decoder)


class Exact(Objective):
    compares_within_groups = False
    needs_whole_groups = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.needs_reference = config.beta > 0

    def sampler(self, usual: Sampler, decoder: Decoder, rewarded: bool) -> Sampler:
        if usual is not decoder or decoder.dialect:
            raise SetupError("the objective exact samples nothing, so it has no use for tools or a rollout_func")
        return Candidates(decoder)

    def advantages(self, groups: list[Group]) -> list[Group]:
        """Only q is known before the forward pass, so a sample holds that, and `loss` subtracts p_old."""
        return [replace(group, samples=with_targets(group.passing) or group.samples) for group in groups]

    def select(self, groups: list[Group]) -> list[Group]:
        return list(filter(self.teaches, groups))

    def micro_batches(self, groups: list[Group], policy: Policy) -> list[Batch]:
        batches = super().micro_batches(groups, policy)
        return [with_reference(batch, policy, self.config) for batch in batches] if self.needs_reference else batches

    def denominator(self, groups: list[Group]) -> float:
        return max(1, len(groups))

    def loss(self, logprobs: Tensor, batch: Batch) -> tuple[Tensor, Figures]:
        new, old = _members(logprobs, batch), _members(batch.old_logprobs, batch)  # [B + P, 1]
        target = torch.cat([batch.advantages, new.new_zeros(len(batch.sizes), 1)])  # [B + P, 1]
        members = Batch([], torch.ones_like(new, dtype=torch.bool), advantages=target - old.exp(), old_logprobs=old)
        losses, figures = grpo_loss(new, members, self.config)
        # Advantages sum to 0, so the loss's value says nothing. The log gets the cross-entropy, with no gradient.
        loss = (losses - losses.detach()).sum() - (target * new.detach()).sum()

        listed = len(batch.samples)
        figures = {name: figure[:listed] for name, figure in figures.items()}
        if batch.ref_logprobs is not None:  # With every member at hand, the KL is a sum and needs no estimate.
            terms = new.exp() * (new - _members(batch.ref_logprobs, batch))  # [B + P, 1]
            loss = loss + self.config.beta * terms.sum()
            figures["kl"] = (terms.sum() / len(batch.sizes)).expand(listed, 1)
        return loss, figures


def with_targets(samples: list[Sample]) -> list[Sample]:
    """Those that are worth scoring, each with its q as its advantage."""
    # The first reward sets the target and the others only tilt it, so alone they would teach a guess.
    scored = [sample for sample in samples if next(iter(sample.rewards.values())) is not None]
    rewards = torch.tensor([sample.reward for sample in scored], dtype=torch.float64)
    shares, order = rewards.softmax(0).sort(descending=True, stable=True)
    count = min(MAX_SCORED, int((shares.cumsum(0) - shares < COVERED).sum()))
    numbers, kept = order[:count].tolist(), shares[:count].tolist()
    total = math.fsum(kept)
    return [replace(scored[number], advantage=share / total) for number, share in zip(numbers, kept, strict=True)]


def _members(logprobs: Tensor, batch: Batch) -> Tensor:
    """From tokens [B, T] to log p of each reply, and then of each group's "anything else": [B + P, 1]."""
    replies = logprobs.where(batch.mask, 0).sum(dim=1).double()  # [B]
    listed = torch.stack([group.exp().sum() for group in replies.split(batch.sizes)])  # [P]
    rest = (1 - listed).clamp(min=1e-7)  # Below that, it is the rounding of fp32 log-probabilities.
    return torch.cat([replies, rest.log()])[:, None]
