"""The reward for an exact group, whose target is the softmax of its replies' rewards."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from judge.types import Probabilities, Question, key_of
from problems.parse import Reply
from problems.rewards.typed import Scored, TypedRewards

NEVER = 1e-12  # Stands for a probability of 0, whose logarithm is no reward


class ExactRewards(TypedRewards):
    """Imitation is the logarithm of the teacher's probability, so that alone it makes that probability the target."""

    def _against(
        self, question: Question, replies: Sequence[Reply], reference: Probabilities
    ) -> dict[str, Sequence[float | None]]:
        chances = [0.0 if reply.answer is None else reference[key_of(reply.answer)] for reply in replies]
        logarithms = [math.log(max(chance, NEVER)) for chance in chances]
        return super()._against(question, replies, reference) | {"imitation": logarithms}

    def _log(self, groups: Sequence[Scored], columns: Mapping[str, Any]) -> None:
        for group in groups:
            columns["log_metric"]("judge/failed", group.failed)
