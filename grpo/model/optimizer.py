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
    kind, warm_up = config.lr_scheduler_type, config.warmup_steps
    warm_up = math.ceil(warm_up * max_steps) if warm_up < 1 else warm_up
    if config.lr_scheduler_kwargs or kind not in ("linear", "cosine", "constant", "constant_with_warmup"):
        stand_in = torch.optim.SGD([torch.zeros(1)], lr=config.learning_rate)
        schedule = get_scheduler(kind, stand_in, warm_up, max_steps, dict(config.lr_scheduler_kwargs))
        return float(config.learning_rate * schedule.lr_lambdas[0](step))
    if kind != "constant" and step < warm_up:
        return config.learning_rate * step / warm_up
    done = (step - warm_up) / max(1, max_steps - warm_up)
    return config.learning_rate * {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}.get(kind, 1)
