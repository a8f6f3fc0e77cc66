"""CRPG and CRRAFT, from "The Perfect Blend" (CGPO, arXiv:2409.20370). For a reply a:

r(a)     the weighted sum of its rewards
c(a)     1 if it passes every gate, else 0
R(a)     sigmoid(r(a) - r(baseline)): its calibrated reward, which is comparable between prompts
rho(a)   log p(a) - log p_ref(a): how far the policy has drifted on this reply
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from grpo.interfaces import OnSampled, Sampler
from grpo.model.policy import Policy
from grpo.objectives.dpo import reward_of
from grpo.objectives.imitation import WeightedLikelihood
from grpo.records import Group, Row, Sample, samples_of
from grpo.sampling.decoder import Decoder
from grpo.sampling.given import demonstrations


class WithBaselines(Sampler):
    """Adds the reply that a group's others are measured against: the row's own, or else the reference's likeliest."""

    def __init__(self, usual: Sampler, decoder: Decoder) -> None:
        self._usual, self._decoder = usual, decoder
        self._baselines: dict[int, Sample] = {}  # By row

    def check(self, row: Row, where: str) -> None:
        self._usual.check(row, where)
        # A baseline that we decoded would not be comparable with the replies of the user's own sampler.
        if row.get("baseline") is not None or self._usual is not self._decoder:
            demonstrations(row, "baseline", where, self._decoder)

    def fill(self, policy: Policy, groups: Sequence[Group], on_sampled: OnSampled) -> list[Group]:
        baselines = self._baselines if policy.frozen else {}  # Until training begins, the reference may change.
        for group in groups:
            if group.index not in baselines and group.row.get("baseline") is not None:
                baselines[group.index] = demonstrations(group.row, "baseline", "", self._decoder)[0]
        new = {group.index: group.prompt for group in groups if group.index not in baselines}
        baselines |= zip(new, self._decoder.greedy(policy.reference, list(new.values())), strict=True)
        groups = [replace(group, baseline=baselines[group.index]) for group in groups]
        return self._usual.fill(policy, groups, on_sampled)


class Calibrated(WeightedLikelihood):
    needs_reference = True
    compares_within_groups = False

    def sampler(self, usual: Sampler, decoder: Decoder, rewarded: bool) -> Sampler:
        return WithBaselines(usual, decoder)

    def measure(self, groups: list[Group], policy: Policy) -> list[Group]:
        if self.config.kl_max:
            groups = policy.reference.with_logprobs(groups, self.config.temperature, "ref_logprobs")
            if self.config.use_vllm or any(sample.logprobs is None for sample in samples_of(groups)):
                groups = policy.with_logprobs(groups, self.config.temperature, "logprobs")
        return groups

    def denominator(self, groups: list[Group]) -> float:
        return max(1, sum(sample.has_score for group in groups if _has_baseline(group) for sample in group.samples))


class CRPG(Calibrated):
    """Policy gradient on  max(1 - rho / kl_max, 0) * c * R,  less its mean over the task's whole batch."""

    def advantages(self, groups: list[Group]) -> list[Group]:
        values = [[self._value(sample, group) for sample in group.samples] for group in groups]
        mean = fmean([value for row in values for value in row if value is not None] or [0.0])
        centred = [[0.0 if value is None else value - mean for value in row] for row in values]
        return [group.with_advantages(row) for group, row in zip(groups, centred, strict=True)]

    def _value(self, sample: Sample, group: Group) -> float | None:
        if not (_has_baseline(group) and sample.has_score):
            return None
        nearness = max(1 - sample.drift / (self.config.kl_max or math.inf), 0)
        return nearness * calibrated(sample, group) if sample.passes else 0.0


class CRRAFT(Calibrated):
    """Imitate each group's best reply that passes and is within `kl_max`, weighted by its R. Else, the baseline."""

    def advantages(self, groups: list[Group]) -> list[Group]:
        def weighted(group: Group) -> Group:
            best = self._best(group)
            return group.with_advantages([calibrated(each, group) if each is best else 0.0 for each in group.samples])

        return list(map(weighted, groups))

    def select(self, groups: list[Group]) -> list[Group]:
        chosen = [(group, best) for group in groups if (best := self._best(group))]
        return [replace(group, samples=[replace(best, advantage=calibrated(best, group))]) for group, best in chosen]

    def _best(self, group: Group) -> Sample | None:
        allowed = [sample for sample in group.passing if sample.drift <= (self.config.kl_max or math.inf)]
        best = max(allowed, key=reward_of, default=group.baseline)
        return best if _has_baseline(group) and best and best.passes else None


def calibrated(sample: Sample, group: Group) -> float:
    assert group.baseline
    return (1 + math.tanh((reward_of(sample) - reward_of(group.baseline)) / 2)) / 2  # A sigmoid that cannot overflow


def _has_baseline(group: Group) -> bool:
    return group.baseline is not None and group.baseline.reward is not None
