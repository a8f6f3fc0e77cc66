"""Splitting the optimiser's state, or the whole model, among the processes. See docs/scaling.md."""

from collections.abc import Sequence

import torch.distributed as dist

from grpo.config import Config
from grpo.errors import SetupError

# What `Config.sharding` comes to on these processes, and what it cannot be combined with.


def splits_optimizer(config: Config) -> bool:
    """A process that was started alone has nobody to share with, and trains as usual."""
    return config.sharding != "none" and dist.is_initialized()


def splits_model(config: Config) -> bool:
    return config.sharding == "full" and dist.is_initialized()


def check_sharding(config: Config, is_loaded: bool) -> None:
    """On any number of processes, so that a dry run on one finds what would stop several."""
    if config.sharding != "none" and config.optim not in ("adamw", "sgd"):
        raise SetupError(f'sharding cannot split the state of {config.optim}. Set optim to "adamw".')
    if config.sharding == "full" and config.load_in_4bit:
        raise SetupError('sharding "full" cannot split 4-bit weights. Use "optimizer", or turn load_in_4bit off.')
    if config.sharding == "full" and is_loaded:
        raise SetupError('sharding "full" loads the model itself. Set model and lora_r in the Config instead.')


def check_sampling(config: Config, tasks: Sequence[str]) -> None:
    """`tasks` are those whose completions our own decoder would write."""
    if config.sharding == "full" and tasks:
        who = f"the task {tasks[0]}" if tasks[0] else "this run"
        raise SetupError(
            f'with sharding "full", {who} would gather the whole model for each token that it samples. '
            'Set use_vllm, give a rollout_func, or set sharding to "optimizer".'
        )
