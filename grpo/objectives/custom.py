"""GRPO with more to it: an entropy bonus, MaxRL's advantages, the correction for vLLM, and the user's hooks."""

import inspect
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpo.config import Config
from grpo.errors import SetupError, blaming
from grpo.interfaces import Figures
from grpo.objectives.correction import sampler_weights
from grpo.objectives.maxrl import mean_scaled_advantages
from grpo.records import Batch, Group, samples_of
from grpo.trainer import GRPO, grpo_loss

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

    def compare(self, rewards: Tensor, groups: list[Group]) -> Tensor:
        if not self._advantage_func:
            by_mean = self.config.scale_rewards == "mean"
            return mean_scaled_advantages(groups) if by_mean else super().compare(rewards, groups)
        with blaming("advantage_func"):
            advantages = _advantages(self._advantage_func(rewards, groups), groups)
            if groups[0].samples[0].token_advantages and self.config.importance_sampling_level == "sequence":
                raise SetupError("with one ratio for a completion, only the mean of its tokens' values would count")
            return advantages

    def teaches(self, group: Group) -> bool:
        by_token = any(any(sample.token_advantages or ()) for sample in group.samples)
        return bool(self._loss_func or self.config.entropy_coef or by_token) or super().teaches(group)

    def denominator(self, groups: list[Group]) -> float:
        denominator = super().denominator(groups)
        self._per_token = denominator / max(1, sum(sum(sample.mask) for sample in samples_of(groups)))
        return denominator

    def loss(self, logprobs: Tensor, batch: Batch) -> tuple[Tensor, Figures]:
        is_plain = not (self._loss_func or self.config.corrects_sampler)
        loss, figures = super().loss(logprobs, batch) if is_plain else self._loss_in_parts(logprobs, batch)
        if self.config.entropy_coef:  # A mean over the tokens, whatever the loss type
            loss = loss - self.config.entropy_coef * self._per_token * batch.entropy.where(batch.mask, 0).sum()
        return loss * batch.scale, figures

    def _loss_in_parts(self, logprobs: Tensor, batch: Batch) -> tuple[Tensor, Figures]:
        """The clipped term is replaced or weighted. The KL penalty stays, and so does the way of averaging tokens."""
        unmoved = copy(batch)
        unmoved.advantages = torch.zeros_like(batch.advantages)
        penalty, of_penalty = super().loss(logprobs, unmoved)
        losses, figures = grpo_loss(logprobs, batch, replace(self.config, beta=0))  # [B, T]
        if self._loss_func:
            losses, figures = self._users_loss(logprobs, batch, losses)
        if self.config.corrects_sampler and batch.sampler_logprobs is not None:  # A rollout_func may give none.
            weights, of_weights = sampler_weights(batch, self.config)
            losses, figures = weights * losses, figures | of_weights
        losses = losses.where(batch.mask, 0)  # [B, T]
        if self.config.loss_type == "grpo":
            losses = losses / batch.mask.sum(dim=1, keepdim=True).clamp(min=1)
        return losses.sum() + penalty, figures | {name: own for name, own in of_penalty.items() if name == "kl"}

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
        return losses, {f"loss/{name}": torch.as_tensor(own) for name, own in logged.items()}


def _extras_of(func: LossFunc) -> list[str]:
    parameters = inspect.signature(func).parameters
    extras = [name for name in ("entropy", "clipped") if name in parameters]
    try:
        inspect.signature(func).bind(**dict.fromkeys(["logprobs", "batch", *extras]))
    except TypeError as error:
        raise SetupError(f"loss_func takes logprobs and batch, and may take entropy and clipped: {error}") from error
    return extras


def _advantages(given: Any, groups: list[Group]) -> Tensor:
    """[P, G], from that shape or from a value for each token, which it leaves on the samples."""
    shape = [len(groups), len(groups[0].samples)]
    wanted = f"it must return finite numbers in the shape of its rewards, {shape}, or a row of them for each completion"
    if not hasattr(given, "__len__") or [len(own) for own in given if hasattr(own, "__len__")] != shape[1:] * shape[0]:
        raise SetupError(wanted)
    values = [torch.as_tensor(own, dtype=torch.float64) for group in given for own in group]
    if len({own.dim() for own in values}) > 1 or not all(own.dim() < 2 and own.isfinite().all() for own in values):
        raise SetupError(wanted)
    if not values[0].dim():
        return torch.stack(values).view(shape)
    for sample, row in zip(samples_of(groups), values, strict=True):
        if len(row) < len(sample.ids):
            raise SetupError(f"it gave {len(row)} values to a completion of {len(sample.ids)} tokens")
        sample.token_advantages = row[: len(sample.ids)].tolist()
    return torch.tensor([fmean(sample.token_advantages or [0]) for sample in samples_of(groups)]).view(shape)
