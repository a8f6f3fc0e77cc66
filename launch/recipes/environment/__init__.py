"""An environment for the package `verifiers`, written by `grpo problems export`. It scores with typed-grpo's code."""

import asyncio
import json
from typing import Any

import verifiers.v1 as vf

from .shared import HERE, SETTINGS, PlainRow, Problem, RewardSettings, Verifiers, reply_scores
from .tools import Tools

REWARD = RewardSettings.model_validate(SETTINGS["reward"])
VERIFIERS = Verifiers(REWARD.verifiers)


class Row(vf.TaskData):
    record: dict[str, Any]


class ExerciseConfig(vf.TaskConfig):
    tools: vf.ToolsetConfig = vf.ToolsetConfig()


class Exercise(vf.Task[Row, vf.State, ExerciseConfig]):
    @classmethod
    def toolsets(cls, config: ExerciseConfig) -> list[vf.Toolset]:
        return [Tools(config.tools)] if SETTINGS["tools"] else []

    @vf.reward(weight=1.0)
    async def reward(self, trace: vf.Trace) -> float:
        item = (Problem.model_validate if SETTINGS["typed"] else PlainRow.of)(self.data.record)
        turns = [_plain(message) for message in trace.messages]
        total, parts = await asyncio.to_thread(reply_scores, REWARD, VERIFIERS, item, turns)
        if total is None:
            raise ValueError("a verifier could not check this reply")
        trace.metrics.update({name: score for name, score in parts.items() if score is not None})
        return total


class ExercisesConfig(vf.TasksetConfig):
    split: str = "train"  # Or "test"
    task: ExerciseConfig = ExerciseConfig()


class Exercises(vf.Taskset[Exercise, ExercisesConfig]):
    def load(self) -> list[Exercise]:
        with (HERE / f"{self.config.split}.jsonl").open(encoding="utf-8") as lines:
            return [Exercise(Row(**json.loads(line)), self.config.task) for line in lines]


def _plain(message: Any) -> dict[str, Any]:
    turn = {"role": message.role, "content": message.content or ""}
    if message.role == "tool":
        turn["name"] = message.name
    for call in getattr(message, "tool_calls", None) or ():
        try:
            function = {"name": call.name, "arguments": dict(json.loads(call.arguments))}
        except (ValueError, TypeError):  # As in training, what cannot be read is no call.
            continue
        turn.setdefault("tool_calls", []).append({"type": "function", "function": function})
    return turn


__all__ = ["Exercises"]
