"""GRPO with the user's `advantage_func`."""

from collections.abc import Callable

import torch
from torch import Tensor

from grpo.config import Config
from grpo.errors import SetupError, blaming
from grpo.interfaces import Objective
from grpo.records import Group
from grpo.trainer import GRPO

AdvantageFunc = Callable[[Tensor, list[Group]], Tensor]


class CustomAdvantages(GRPO):
    def __init__(self, config: Config, func: AdvantageFunc) -> None:
        super().__init__(config)
        self._func = func

    @blaming("advantage_func")
    def compare(self, rewards: Tensor, groups: list[Group]) -> Tensor:
        advantages = torch.as_tensor(self._func(rewards, groups))
        if advantages.shape != rewards.shape or not advantages.isfinite().all():
            raise SetupError(f"it must return finite numbers in the shape of its rewards, {list(rewards.shape)}")
        return advantages


def with_advantage_func(objectives: list[Objective], func: AdvantageFunc) -> list[Objective]:
    if not any(type(own) is GRPO for own in objectives):
        raise SetupError("advantage_func does nothing unless the objective is grpo")
    return [CustomAdvantages(own.config, func) if type(own) is GRPO else own for own in objectives]
