"""A GRPO trainer: prompts and reward functions in, weights out. Start reading at `grpo/trainer.py`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from grpo.api import Trainer
    from grpo.as_trl.config import GRPOConfig
    from grpo.as_trl.trainer import GRPOTrainer
    from grpo.config import Config
    from grpo.errors import RewardError, TrainingError
    from grpo.records import Group, Sample
    from grpo.tasks import Task

__all__ = ["Config", "GRPOConfig", "GRPOTrainer", "Group", "RewardError", "Sample", "Task", "Trainer", "TrainingError"]

_HOMES = {"Config": "config", "Group": "records", "Sample": "records", "Task": "tasks", "Trainer": "api"}
_HOMES |= {"RewardError": "errors", "TrainingError": "errors"}
_HOMES |= {"GRPOConfig": "as_trl.config", "GRPOTrainer": "as_trl.trainer"}


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `grpo --help` and the data commands should not pay.
    if name not in _HOMES:
        raise AttributeError(f"module 'grpo' has no attribute {name!r}")
    return getattr(import_module(f"grpo.{_HOMES[name]}"), name)
