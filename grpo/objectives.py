"""The objectives besides GRPO's: imitation, DPO, and the three of "The Perfect Blend" (CGPO, arXiv:2409.20370).

Each turns a step's groups into a Lesson, which is micro-batches and a loss. For a reply a to the prompt s:

    r(a)     the weighted sum of its rewards
    c(a)     1 if it passes every gate, else 0
    R(a)     sigmoid(r(a) - r(baseline)): its calibrated reward, which is comparable between prompts
    rho(a)   log p(a | s) - log p_ref(a | s): how far the policy has drifted on this reply

Shapes:  B completions in a micro-batch,  T tokens in a completion.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from grpo.batch import Batch, micro_batches, pack_groups
from grpo.config import Config
from grpo.group import Group, Sample
from grpo.policy import Policy
from grpo.processes import Processes
from grpo.rollout import add_logprobs
from grpo.update import Lesson

Figures = dict[str, Tensor]


def crpg(groups: list[Group], config: Config, policy: Policy, _: Policy | None, processes: Processes) -> Lesson:
    """Policy gradient on  max(1 - rho / kl_max, 0) * c * R,  less its mean over the task's whole batch."""
    limit = config.kl_max or math.inf
    scored = [
        (sample, max(1 - drift(sample) / limit, 0) * calibrated(sample, group) if sample.passes else 0.0)
        for group in filter(_has_baseline, groups)
        for sample in group.samples
        if sample.reward is not None or sample.violates
    ]
    mean = fmean(value for _, value in scored) if scored else 0.0
    for sample, value in scored:
        sample.advantage = value - mean
    return _weighted(groups, len(scored), config, policy, processes)


def crraft(groups: list[Group], config: Config, policy: Policy, _: Policy | None, processes: Processes) -> Lesson:
    """Imitate each group's best reply that passes and is within `kl_max`, weighted by its R. Else, the baseline."""
    kept = []
    for group in filter(_has_baseline, groups):
        allowed = [sample for sample in group.passing if drift(sample) <= (config.kl_max or math.inf)]
        if (best := max(allowed, key=_reward, default=group.baseline)) and best.passes:
            best.advantage = calibrated(best, group)
            kept.append(replace(group, samples=[best]))
    return _weighted(kept, len(kept), config, policy, processes)


def dpo(groups: list[Group], config: Config, policy: Policy, reference: Policy | None, processes: Processes) -> Lesson:
    """DPO on the pairs that came with the data, or DPO or CODPO on each sampled group's best and worst."""
    assert reference
    pairs = [replace(group, samples=pair) for group in groups if (pair := preference(group))]
    own = processes.share(pairs)
    add_logprobs(reference, own, config, "ref_logprobs")
    batches = [Batch.of(packed, policy.device) for packed in pack_groups(own, policy.token_budget)]
    nll_weight = config.codpo_nll_weight if config.objective == "codpo" else 0.0
    loss = partial(dpo_loss, beta=config.beta or 0.1, nll_weight=nll_weight, pairs=len(pairs))
    return Lesson(batches, loss, config.temperature)


def imitation(groups: list[Group], config: Config, policy: Policy, _: Policy | None, processes: Processes) -> Lesson:
    """Supervised learning: the mean of -log p over the demonstrated tokens."""
    samples = [sample for group in groups for sample in group.samples]
    for sample in samples:
        sample.advantage = 1.0
    return _weighted(groups, sum(sum(sample.mask) for sample in samples), config, policy, processes)


OBJECTIVES: dict[str, Callable[[list[Group], Config, Policy, Policy | None, Processes], Lesson]] = {
    "crpg": crpg,
    "crraft": crraft,
    "codpo": dpo,
    "dpo": dpo,
    "sft": imitation,
}


def weighted_likelihood_loss(logprobs: Tensor, batch: Batch, denominator: int) -> tuple[Tensor, Figures]:
    """loss = -weight * log p(a), with each reply's weight held as its advantage."""
    return -(batch.advantages * logprobs.where(batch.mask, 0)).sum() / denominator, {}


def dpo_loss(logprobs: Tensor, batch: Batch, beta: float, nll_weight: float, pairs: int) -> tuple[Tensor, Figures]:
    """Rows alternate between chosen (a+) and rejected (a-). DPO (arXiv:2305.18290) has no second term.

    loss = -log sigmoid(beta * (rho(a+) - rho(a-))) - nll_weight * log p(a+) / |a+|
    """
    assert batch.ref_logprobs is not None
    logps = logprobs.where(batch.mask, 0).sum(dim=1)  # [B]
    rewards = beta * (logps - batch.ref_logprobs.where(batch.mask, 0).sum(dim=1))  # [B]
    margins = rewards[0::2] - rewards[1::2]  # [B / 2]
    lengths = batch.mask[0::2].sum(dim=1).clamp(min=1)  # [B / 2]
    loss = -torch.nn.functional.logsigmoid(margins) - nll_weight * logps[0::2] / lengths

    figures = {"rewards/margins": margins, "rewards/accuracies": margins > 0}
    for name, values in (("rewards", rewards), ("logps", logps)):
        figures |= {f"{name}/chosen": values[0::2], f"{name}/rejected": values[1::2]}
    return loss.sum() / pairs, {name: values.repeat_interleave(2)[:, None] for name, values in figures.items()}


def preference(group: Group) -> list[Sample] | None:
    """The best reply that passes, and the worst that violates or else the worst of all. None if nothing parts them."""
    if group.given:
        return group.samples
    passing, violating = group.passing, [sample for sample in group.samples if sample.violates]
    if not passing or group.flat:
        return None
    return [max(passing, key=_reward), min(violating or passing, key=_reward)]


def calibrated(sample: Sample, group: Group) -> float:
    assert group.baseline
    return (1 + math.tanh((_reward(sample) - _reward(group.baseline)) / 2)) / 2  # A sigmoid that cannot overflow


def drift(sample: Sample) -> float:
    """Rho. It is measured only where there is a `kl_max`, and is 0 otherwise."""
    tokens = zip(sample.logprobs or (), sample.ref_logprobs or (), sample.mask, strict=False)
    return math.fsum(own - reference for own, reference, kept in tokens if kept)


def _weighted(groups: list[Group], denominator: int, config: Config, policy: Policy, processes: Processes) -> Lesson:
    loss = partial(weighted_likelihood_loss, denominator=max(1, denominator))
    return Lesson(micro_batches(processes.share(groups), 0.0, policy), loss, config.temperature)


def _has_baseline(group: Group) -> bool:
    return group.baseline is not None and group.baseline.reward is not None


def _reward(sample: Sample) -> float:
    return math.inf if sample.reward is None else sample.reward  # Only a violator, which is then never the worst
