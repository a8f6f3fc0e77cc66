"""`mock`: arbitrary answers that never change, for dry runs. Training on them shows nothing about learning."""

import json
import random

from judge.batcher import without_stalling
from judge.types import Question, Questions, State, Verdict


class MockJudge:
    name = "mock"
    remote = False

    async def ask(self, state: State, questions: Questions) -> Verdict:
        def verdict() -> Verdict:
            return Verdict({name: _answer(state, question) for name, question in questions.items()}, "mock")

        return await without_stalling(verdict, state, questions)

    async def close(self) -> None:
        pass


def _answer(state: State, question: Question) -> dict[str, float]:
    seed = json.dumps([state, question.instructions], sort_keys=True)
    weights = {key: random.Random(f"{seed} {key}").random() ** 4 + 1e-6 for key in question.options()}
    return {key: weight / sum(weights.values()) for key, weight in weights.items()}
