"""The objectives, by the name that `Config.objective` gives. GRPO's own is in `trainer.py`."""

from grpo.interfaces import Objective
from grpo.objectives.cgpo import CRPG, CRRAFT
from grpo.objectives.dpo import CODPO, DPO
from grpo.objectives.exact import Exact
from grpo.objectives.imitation import Imitation
from grpo.trainer import GRPO

OBJECTIVES: dict[str, type[Objective]] = {
    "grpo": GRPO,
    "exact": Exact,
    "crpg": CRPG,
    "crraft": CRRAFT,
    "codpo": CODPO,
    "dpo": DPO,
    "sft": Imitation,
}
