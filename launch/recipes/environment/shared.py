"""The exported settings, and the copy of typed-grpo's scoring code that came with them."""

import json
import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path.append(str(HERE / "library"))

from problems.io import code  # noqa: E402
from problems.plain import PlainRow  # noqa: E402
from problems.record import Problem  # noqa: E402
from problems.rewards.settings import RewardSettings  # noqa: E402
from problems.rewards.verifiers import Verifiers, reply_scores  # noqa: E402

__all__ = ["HERE", "SETTINGS", "PlainRow", "Problem", "RewardSettings", "Verifiers", "code", "reply_scores"]

_TEXT = (HERE / "environment.json").read_text(encoding="utf-8")
SETTINGS = json.loads(_TEXT.replace("<environment>", json.dumps(str(HERE))[1:-1]))
