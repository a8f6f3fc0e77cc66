"""GRPO in which a round of sampling is not one update, as TRL's `steps_per_generation` has it."""

from dataclasses import replace

import torch
from torch import Tensor

from grpo.model.policy import Policy
from grpo.objectives.custom import OpenGRPO
from grpo.records import Batch, Group, Sample, samples_of
from grpo.trainer import GRPO


class SplitUpdates(OpenGRPO):
    """The completions are dealt at random among several updates. All but the first are off-policy, and may clip."""

    def denominator(self, groups: list[Group]) -> float:
        samples, parts = samples_of(groups), self.config.parts
        self._samples, self._size, self._part_of = samples, len(samples) // parts, dict[int, int]()
        return super().denominator(groups) / parts

    def micro_batches(self, groups: list[Group], policy: Policy) -> list[Batch]:
        if not self._part_of:
            # From the global generator, as in TRL. Checkpoints hold its state.
            order = policy.processes.on_main(lambda: torch.randperm(len(self._samples)).tolist())
            self._part_of = {id(self._samples[number]): place // self._size for place, number in enumerate(order)}
        batches = []
        for part in range(self.config.parts):
            shares = (replace(group, samples=self._in_part(group, part)) for group in groups)
            for batch in policy.micro_batches([share for share in shares if share.samples]):
                batch.part = part
                if part:  # By its turn, the weights that sampled will be gone.
                    with torch.no_grad():
                        batch.old_logprobs, _ = policy.logprobs(batch.samples, self.config.temperature)
                batches.append(batch)
        return batches

    def _in_part(self, group: Group, part: int) -> list[Sample]:
        return [sample for sample in group.samples if self._part_of[id(sample)] == part]


class MergedUpdates(OpenGRPO):
    """One update is the mean of several rounds' losses, each with its own denominator and spread of rewards."""

    def compare(self, rewards: Tensor, groups: list[Group]) -> Tensor:
        rounds = self._rounds(groups)
        compared = map(super().compare, rewards.split(len(rounds[0])), rounds)
        return torch.cat(list(compared))

    def denominator(self, groups: list[Group]) -> float:
        own = [(GRPO.denominator(self, one), one) for one in self._rounds(groups)]
        whole = super().denominator(groups)
        self._scale_of = {id(group): whole / len(own) / denominator for denominator, one in own for group in one}
        return whole

    def micro_batches(self, groups: list[Group], policy: Policy) -> list[Batch]:
        batches = []
        for scale in sorted({self._scale_of[id(group)] for group in groups}):
            for batch in policy.micro_batches([group for group in groups if self._scale_of[id(group)] == scale]):
                batch.scale = scale
                batches.append(batch)
        return batches

    def _rounds(self, groups: list[Group]) -> list[list[Group]]:
        size = round(self.config.prompts_per_step * self.config.updates_per_generation)
        return [groups[start : start + size] for start in range(0, len(groups), size)]
