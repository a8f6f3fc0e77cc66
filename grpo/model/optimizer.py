"""The optimiser, and the schedule of its learning rate."""

import math

import torch
from torch import Tensor

from grpo.config import Config
from grpo.model.policy import Policy


def make_optimizer(policy: Policy, config: Config) -> torch.optim.Optimizer:
    norms = {name for name, module in policy.model.named_modules() if "Norm" in type(module).__name__}
    decaying, exempt = list[Tensor](), list[Tensor]()
    for name, weight in policy.weights().items():
        is_bias_or_scale = name.endswith("bias") or name.rpartition(".")[0] in norms
        (exempt if is_bias_or_scale else decaying).append(weight)
    groups = [{"params": decaying, "weight_decay": config.weight_decay}, {"params": exempt, "weight_decay": 0.0}]
    if config.optim == "sgd":
        return torch.optim.SGD(groups)
    return torch.optim.AdamW(groups, betas=(config.adam_beta1, config.adam_beta2), eps=config.adam_epsilon, fused=True)


def learning_rate(config: Config, step: int, max_steps: int) -> float:
    """The schedule as a function of the step, so that it has no state to save, or to tick twice."""
    kind = config.lr_scheduler_type
    if kind != "constant" and step < config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    done = (step - config.warmup_steps) / max(1, max_steps - config.warmup_steps)
    return config.learning_rate * {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}.get(kind, 1)
