"""One optimiser step over a list of micro-batches, for any objective and any number of tasks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo.batch import Batch
from grpo.config import Config
from grpo.policy import Policy
from grpo.processes import Processes

# From log-probabilities [B, T] to the micro-batch's part of the loss, and figures for the log, [B, T] or [B, 1].
Objective = Callable[[Tensor, Batch], tuple[Tensor, dict[str, Tensor]]]


@dataclass(frozen=True)
class Lesson:
    """This process's share of what one task teaches in one step."""

    batches: Sequence[Batch]
    objective: Objective
    temperature: float
    weight: float = 1.0


@dataclass(frozen=True)
class Update:
    """What happened in one step, over all processes. Lists have an entry for each lesson."""

    losses: list[float]  # With their weights
    grad_norm: float  # Before clipping. If it is not finite, the step was skipped.
    learning_rate: float
    rows: list[list[dict[str, float]]]  # For each completion, its "tokens" and the mean over them of each figure


class Updater:
    def __init__(self, policy: Policy, config: Config, processes: Processes, max_steps: int) -> None:
        self._policy, self._config, self._processes, self._max_steps = policy, config, processes, max_steps
        weights = policy.weights()
        self._weights = list(weights.values())
        # Biases and norms' scales do not decay.
        norms = {name for name, module in policy.model.named_modules() if "Norm" in type(module).__name__}
        exempt = {name for name in weights if name.endswith("bias") or name.rpartition(".")[0] in norms}
        decays = [
            {"params": [w for name, w in weights.items() if name not in exempt], "weight_decay": config.weight_decay},
            {"params": [w for name, w in weights.items() if name in exempt], "weight_decay": 0.0},
        ]
        self.optimizer: torch.optim.Optimizer
        if config.optim == "sgd":
            self.optimizer = torch.optim.SGD(decays)
        else:
            betas = config.adam_beta1, config.adam_beta2
            self.optimizer = torch.optim.AdamW(decays, betas=betas, eps=config.adam_epsilon, fused=True)

    def update(self, lessons: Sequence[Lesson], step: int) -> Update:
        """Every process must call this, even with no batches. `step` counts from 0."""
        for weight in self._weights:
            # Zeros rather than None: a step on flat groups alone still moves Adam's momentum, as it does in TRL.
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.zero_()
        taught = [self._backward(lesson) for lesson in lessons]

        # Each part is already divided by the whole step's denominator, so the gradients are summed, not averaged.
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        self._processes.sum_in_place(gradients)
        norm = torch.nn.utils.get_total_norm(gradients)
        rate = learning_rate(self._config, step, self._max_steps)
        if norm.isfinite():
            if 0 < self._config.max_grad_norm < norm:
                torch.nn.utils.clip_grads_with_norm_(self._weights, self._config.max_grad_norm, norm)
            for group in self.optimizer.param_groups:
                group["lr"] = rate
            self.optimizer.step()
        by_lesson = list(zip(*self._processes.gather(taught), strict=True))
        losses = [sum(loss for loss, _ in shares) for shares in by_lesson]
        return Update(losses, norm.item(), rate, [[row for _, rows in shares for row in rows] for shares in by_lesson])

    def _backward(self, lesson: Lesson) -> tuple[float, list[dict[str, float]]]:
        loss, rows = 0.0, []
        for batch in lesson.batches:
            with torch.set_grad_enabled(batch.teaches):
                logprobs, entropy = self._policy.logprobs(batch.samples, lesson.temperature)  # [B, T]
                if not hasattr(batch, "old_logprobs"):
                    batch.old_logprobs = logprobs.detach()
                part, figures = lesson.objective(logprobs, batch)
            if batch.teaches:
                (lesson.weight * part).backward()
            loss += lesson.weight * part.item()
            if batch.sampler_logprobs is not None:
                figures["sampler_gap"] = (batch.old_logprobs - batch.sampler_logprobs).abs()
            rows += _row_means({**figures, "entropy": entropy}, batch.mask)
        return loss, rows


def learning_rate(config: Config, step: int, max_steps: int) -> float:
    """The schedule as a function of the step, so that it has no state to save, or to tick twice."""
    kind = config.lr_scheduler_type
    if kind != "constant" and step < config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    done = (step - config.warmup_steps) / max(1, max_steps - config.warmup_steps)
    return config.learning_rate * {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}.get(kind, 1)


def _row_means(figures: dict[str, Tensor], mask: Tensor) -> list[dict[str, float]]:
    tokens = mask.sum(dim=1)  # [B]
    columns = {"tokens": tokens} | {
        name: figure.detach().float().where(mask, 0).sum(dim=1) / tokens.clamp(min=1)
        for name, figure in figures.items()
    }
    table = torch.stack(list(columns.values()), dim=1).tolist()
    return [dict(zip(columns, row, strict=True)) for row in table]
