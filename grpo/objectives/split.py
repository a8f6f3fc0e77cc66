"""GRPO in which a round of sampling is not one update, as TRL's `steps_per_generation` has it."""

from dataclasses import replace

import torch

from grpo.model.policy import Policy
from grpo.objectives.custom import OpenGRPO
from grpo.records import Batch, Group, samples_of, tokens_in_loss


class SplitUpdates(OpenGRPO):
    """The completions are split at random among several updates. All but the first are off-policy, and may clip."""

    @torch.no_grad()
    def micro_batches(self, groups: list[Group], policy: Policy) -> list[Batch]:
        parts, count = self.config.parts, len(samples_of(groups))
        # From the global generator, as in TRL. Checkpoints hold its state.
        places = policy.processes.on_main(lambda: torch.randperm(count).argsort().tolist())
        denominator, tokens = self.denominator(groups) / parts, tokens_in_loss(groups) / parts
        batches = []
        for part in range(parts):
            is_in_part = [place // (count // parts) == part for place in places]
            for batch in super().micro_batches(_only(groups, is_in_part), policy):
                old = batch.old_logprobs
                if part and old is None:  # By the turn of a later part, the weights that sampled will be gone.
                    old, _ = policy.logprobs(batch.samples, self.config.temperature)
                batches.append(replace(batch, part=part, old_logprobs=old, denominator=denominator, tokens=tokens))
        return batches


def _only(groups: list[Group], wanted: list[bool]) -> list[Group]:
    """`wanted` has an entry for each sample of each group."""
    entries = iter(wanted)
    thinned = [replace(group, samples=[sample for sample in group.samples if next(entries)]) for group in groups]
    return [group for group in thinned if group.samples]


class MergedUpdates(OpenGRPO):
    """One update is the mean of several rounds' losses, each with its own denominator and spread of rewards."""

    def advantages(self, groups: list[Group]) -> list[Group]:
        return [group for one in self._rounds(groups) for group in OpenGRPO.advantages(self, one)]

    def micro_batches(self, groups: list[Group], policy: Policy) -> list[Batch]:
        rounds = self._rounds(groups)
        return [
            replace(batch, denominator=batch.denominator * len(rounds), tokens=batch.tokens * len(rounds))
            for one in rounds
            for batch in OpenGRPO.micro_batches(self, one, policy)
        ]

    def _rounds(self, groups: list[Group]) -> list[list[Group]]:
        size = round(self.config.prompts_per_step * self.config.updates_per_generation)
        return [groups[start : start + size] for start in range(0, len(groups), size)]
