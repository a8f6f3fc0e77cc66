"""The judge's trial by itself. tests/launch/test_free_text.py has it inside a run."""

import asyncio
import random

import pytest

from evaluation.trust.trial import Tried, trial
from judge import Verdict
from judge.letters import lettered_prompt, rotations
from problems.rewards.settings import RewardSettings
from problems.rewards.text import TextRewards


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_judge_of_pure_noise_cannot_agree_with_itself_by_being_asked_the_same_again(count):
    class Noise:
        name = "noise"

        async def ask(self, state, questions):
            (order,) = rotations(state, questions["best"], 1)
            draw = random.Random(lettered_prompt(state, questions["best"], order))  # All that a model would read
            weights = {key: draw.random() for key in order}
            return Verdict({"best": {key: weight / sum(weights.values()) for key, weight in weights.items()}}, "v1")

    rows = [{"prompt": f"Capital {n}?", "judge_reference": None} for n in range(48)]
    groups = [Tried(row, [f"Town {n}.{k}" for k in range(count)], None) for n, row in enumerate(rows)]
    rewards = TextRewards(Noise(), RewardSettings(compare="Best?"))
    assert asyncio.run(trial(rewards, groups, has_label=False, is_last=True))["status"] == "failed"
