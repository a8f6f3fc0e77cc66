"""The objectives, by the name that `Config.objective` gives. GRPO's own is in `trainer.py`."""

from collections.abc import Sequence

from grpo.config import Config
from grpo.errors import SetupError
from grpo.interfaces import Objective
from grpo.objectives.cgpo import CRPG, CRRAFT
from grpo.objectives.custom import Hooks, MergedUpdates, OpenGRPO, SplitUpdates
from grpo.objectives.dpo import DPO
from grpo.objectives.exact import Exact
from grpo.objectives.imitation import Imitation
from grpo.trainer import GRPO

OBJECTIVES: dict[str, type[Objective]] = {
    "grpo": GRPO,
    "exact": Exact,
    "crpg": CRPG,
    "crraft": CRRAFT,
    "codpo": DPO,
    "dpo": DPO,
    "sft": Imitation,
}


def objectives_for(configs: Sequence[Config], hooks: Hooks) -> list[Objective]:
    for name, func in hooks._asdict().items():
        if func and not any(config.objective == "grpo" for config in configs):
            raise SetupError(f"{name} does nothing unless the objective is grpo")
    return [objective_for(config, hooks) for config in configs]


def objective_for(config: Config, hooks: Hooks) -> Objective:
    if config.updates_per_generation != 1:
        return (SplitUpdates if config.updates_per_generation > 1 else MergedUpdates)(config, hooks)
    has_more = any(hooks) or config.entropy_coef or config.scales_by_mean or config.corrects_sampler
    if config.objective == "grpo" and has_more:
        return OpenGRPO(config, hooks)
    return OBJECTIVES[config.objective](config)
