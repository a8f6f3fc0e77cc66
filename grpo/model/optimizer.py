"""The optimiser, and the schedule of its learning rate."""

import math
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from transformers import get_scheduler

from grpo.config import Config
from grpo.errors import SetupError
from grpo.model.policy import Policy
from grpo.model.sharded import splits_optimizer
from grpo.model.sharded.optimizer import Groups, split_optimizer


def make_optimizer(policy: Policy, config: Config) -> torch.optim.Optimizer:
    norms = {name for name, module in policy.model.named_modules() if "Norm" in type(module).__name__}
    decaying, exempt = list[Tensor](), list[Tensor]()
    for name, weight in policy.weights().items():
        is_bias_or_scale = name.endswith("bias") or name.rpartition(".")[0] in norms
        (exempt if is_bias_or_scale else decaying).append(weight)
    groups = [{"params": decaying, "weight_decay": config.weight_decay}, {"params": exempt, "weight_decay": 0.0}]
    build = partial(_build, policy, config)
    return split_optimizer(build, groups) if splits_optimizer(config) else build(groups)


def _build(policy: Policy, config: Config, groups: Groups) -> torch.optim.Optimizer:
    if config.optim == "sgd":
        return torch.optim.SGD(groups)
    adam: dict[str, Any] = {"betas": (config.adam_beta1, config.adam_beta2), "eps": config.adam_epsilon}
    if config.optim == "adamw":
        return torch.optim.AdamW(groups, fused=True, **adam)
    from bitsandbytes import optim

    paged, bits = config.optim.startswith("paged") and policy.device.type == "cuda", 8 if "8" in config.optim else 32
    for embedding in policy.model.modules():
        if isinstance(embedding, torch.nn.Embedding):  # As in transformers, as most of its rows are rarely updated
            optim.GlobalOptimManager.get_instance().register_module_override(embedding, "weight", {"optim_bits": 32})
    optimizer: torch.optim.Optimizer = (optim.PagedAdamW if paged else optim.AdamW)(groups, optim_bits=bits, **adam)
    return optimizer


def check_optimizer(config: Config) -> None:
    if "bit" in config.optim and not find_spec("bitsandbytes"):
        raise SetupError(f'{config.optim} needs bitsandbytes: install the "peft" extra')
    try:
        learning_rate(config, 0, max(1000, config.max_steps))
    except (TypeError, ValueError) as error:
        raise SetupError(f"lr_scheduler_kwargs do not suit {config.lr_scheduler_type}: {error}") from error


def learning_rate(config: Config, step: int, max_steps: int) -> float:
    """The schedule as a function of the step, so that it has no state to save, or to tick twice."""
    warm_up = math.ceil(config.warmup_steps * max_steps) if config.warmup_steps < 1 else config.warmup_steps
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=config.learning_rate)
    schedule = get_scheduler(config.lr_scheduler_type, stand_in, warm_up, max_steps, dict(config.lr_scheduler_kwargs))
    return float(config.learning_rate * schedule.lr_lambdas[0](step))
