"""GRPO with more to it: an entropy bonus, MaxRL, the correction for vLLM, hooks, and split or merged updates."""

import inspect
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpo.config import Config
from grpo.errors import SetupError, blaming
from grpo.interfaces import Figures
from grpo.model.policy import Policy
from grpo.records import Batch, Group, Sample, samples_of, tokens_in_loss
from grpo.trainer import GRPO, group_advantages, grpo_loss, reward_table

AdvantageFunc = Callable[[Tensor, list[Group]], Any]
LossFunc = Callable[..., Any]


class Hooks(NamedTuple):
    advantage_func: AdvantageFunc | None = None
    loss_func: LossFunc | None = None


class OpenGRPO(GRPO):
    def __init__(self, config: Config, hooks: Hooks) -> None:
        super().__init__(config)
        self._advantage_func, self._loss_func = hooks
        self._asked_for = _extras_of(hooks.loss_func) if hooks.loss_func else []
        self.compares_within_groups = not hooks.loss_func

    def advantages(self, groups: list[Group]) -> list[Group]:
        if self._advantage_func:
            with blaming("advantage_func"):
                groups = _with_advantages(groups, self._advantage_func(reward_table(groups), groups))
                if groups[0].samples[0].token_advantages and self.config.importance_sampling_level == "sequence":
                    raise SetupError("with one ratio for a completion, only the mean of its tokens' values would count")
            return groups
        if self.config.scales_by_mean:
            # Gates apply to the scaled rewards. Applied first, they would make saying nothing seem a great gain.
            scaled = [scaled_by_mean(group, self.config.scale_rewards == "shared") for group in groups]
            return _with_advantages(groups, group_advantages(reward_table(scaled), "none"))
        return super().advantages(groups)

    def teaches(self, group: Group) -> bool:
        by_token = any(any(sample.token_advantages or ()) for sample in group.samples)
        return bool(self._loss_func or self.config.entropy_coef or by_token) or super().teaches(group)

    def loss(self, logprobs: Tensor, batch: Batch) -> tuple[Tensor, Figures]:
        is_plain = not (self._loss_func or self.config.corrects_sampler)
        loss, figures = super().loss(logprobs, batch) if is_plain else self._loss_in_parts(logprobs, batch)
        if self.config.entropy_coef:  # A mean over the tokens, whatever the loss type
            entropy = batch.entropy.where(batch.mask, 0).sum() / batch.tokens
            loss = loss - self.config.entropy_coef * entropy * batch.denominator
        return loss, figures

    def _loss_in_parts(self, logprobs: Tensor, batch: Batch) -> tuple[Tensor, Figures]:
        """The clipped term is replaced or weighted. The KL penalty stays, and so does the way of averaging tokens."""
        penalty, of_penalty = super().loss(logprobs, replace(batch, advantages=torch.zeros_like(batch.advantages)))
        losses, figures = grpo_loss(logprobs, batch, replace(self.config, beta=0))  # [B, T]
        if self._loss_func:
            losses, figures = self._users_loss(logprobs, batch, losses)
        if self.config.corrects_sampler and batch.sampler_logprobs is not None:  # A rollout_func may give none.
            weights, of_weights = sampler_weights(batch, self.config)
            losses, figures = weights * losses, figures | of_weights
        losses = losses.where(batch.mask, 0)  # [B, T]
        if self.config.loss_type == "grpo":
            losses = losses / batch.mask.sum(dim=1, keepdim=True).clamp(min=1)
        return losses.sum() + penalty, figures | {name: value for name, value in of_penalty.items() if name == "kl"}

    def _users_loss(self, logprobs: Tensor, batch: Batch, clipped: Tensor) -> tuple[Tensor, Figures]:
        assert self._loss_func
        extras = {"entropy": batch.entropy, "clipped": clipped}
        with blaming("loss_func"):
            given = self._loss_func(logprobs=logprobs, batch=batch, **{name: extras[name] for name in self._asked_for})
            losses, logged = given if isinstance(given, tuple) else (given, {})
            if not isinstance(losses, Tensor) or losses.shape not in (logprobs.shape, (len(logprobs), 1)):
                raise SetupError(f"it must return a loss for each token, {list(logprobs.shape)}, or for each row")
            if logprobs.requires_grad and not losses.requires_grad:
                raise SetupError("what it returns has no gradient")
        return losses, {f"loss/{name}": torch.as_tensor(value) for name, value in logged.items()}


def _extras_of(func: LossFunc) -> list[str]:
    parameters = inspect.signature(func).parameters
    extras = [name for name in ("entropy", "clipped") if name in parameters]
    try:
        inspect.signature(func).bind(**dict.fromkeys(["logprobs", "batch", *extras]))
    except TypeError as error:
        raise SetupError(f"loss_func takes logprobs and batch, and may take entropy and clipped: {error}") from error
    return extras


def _with_advantages(groups: list[Group], given: Any) -> list[Group]:
    """`given` is [P, G], or has in the place of each number a value for each token."""
    shape = [len(groups), len(groups[0].samples)]
    wanted = f"it must return finite numbers in the shape of its rewards, {shape}, or a row of them for each completion"
    sizes = [len(row) for row in given if hasattr(row, "__len__")] if hasattr(given, "__len__") else None
    if sizes != [len(group.samples) for group in groups]:
        raise SetupError(wanted)
    rows = [[torch.as_tensor(value, dtype=torch.float64) for value in row] for row in given]
    dimensions = {value.dim() for row in rows for value in row}
    if dimensions not in ({0}, {1}) or not all(value.isfinite().all() for row in rows for value in row):
        raise SetupError(wanted)
    if dimensions == {0}:
        return [group.with_advantages(list(map(float, row))) for group, row in zip(groups, rows, strict=True)]
    pairs = zip(groups, rows, strict=True)
    return [replace(group, samples=list(map(_with_token_advantages, group.samples, row))) for group, row in pairs]


def _with_token_advantages(sample: Sample, padded: Tensor) -> Sample:
    if len(padded) < len(sample.ids):
        raise SetupError(f"it gave {len(padded)} values to a completion of {len(sample.ids)} tokens")
    values = padded[: len(sample.ids)].tolist()
    return replace(sample, token_advantages=values, advantage=fmean(values))


def sampler_weights(batch: Batch, config: Config) -> tuple[Tensor, Figures]:
    """TRL's correction for a sampler whose arithmetic is not the trainer's. It is [B, T] or [B, 1], with no gradient.

        w = p_old(token) / p_sampler(token)        or, for a whole completion, the product over its tokens

    The completions were drawn from p_sampler. With each one's loss times w, the gradient is on average what it would
    be had they come from p_old. A large w would let one completion decide the update, so it is capped or dropped.
    """
    assert batch.sampler_logprobs is not None
    level, treatment = config.vllm_importance_sampling_mode.split("_")
    low, high = config.vllm_importance_sampling_clip_min or 0.0, config.vllm_importance_sampling_clip_max or math.inf

    gap = (batch.old_logprobs - batch.sampler_logprobs).where(batch.mask, 0).nan_to_num(0.0)  # [B, T]
    ratio = (gap.sum(dim=1, keepdim=True) if level == "sequence" else gap).exp()
    outside = (ratio < low) | (ratio > high)
    weights = ratio.clamp(low, high) if treatment == "truncate" else ratio.masked_fill(outside, 0.0)
    return weights, {
        "sampling/importance_sampling_ratio/mean": weights,
        "sampling/frac_modified_importance_sampling_ratio": outside,
    }


def scaled_by_mean(group: Group, shared: bool) -> Group:
    """With each reward over the mean, so that a good reply teaches the more the rarer it is.

    `scale_rewards="mean"` is MaxRL (arXiv:2602.02710):

        A = r / mean(r) - 1

    If a reward is 1 for success and 0 for failure, mean(r) estimates p, the chance of success on this prompt. GRPO's
    gradient is about that of p, which fades as success gets rare. This is the gradient of log p, as in supervised
    learning: every prompt with a success pulls equally hard, so an answer that has become rare comes back. A reply that
    breaks a gate counts in the mean as a failure.

    With "shared", the copies of a reply first divide its reward among them. If q is a reply's part of all that the
    group's distinct replies earn, and p its part of the group's samples, that makes

        A = q / p - 1

    which is the gradient of the cross-entropy from q. So a reply gains nothing by being common, and the policy keeps
    the variety that it needs to find a better one.
    """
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


# A round of sampling that is not one update, as with TRL's `steps_per_generation`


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
