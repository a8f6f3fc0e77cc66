"""Whose answer a typed reply should imitate: a problem's label, or the judge's with its bias taken out."""

import math
from dataclasses import dataclass, field

from judge.types import Judge, Probabilities, Question, Value, key_of
from problems.record import Problem

FLOOR = 1e-4  # Added to a judge's probabilities before their logarithm is taken

Offsets = dict[str, float]  # By option, what is added to the logarithm of its probability


@dataclass
class Teacher:
    judge: Judge | None = None
    uses_labels: bool = False  # Where a problem has one
    offsets: dict[str, Offsets] = field(default_factory=dict)  # By `Problem.question_id`

    def knows(self, problem: Problem) -> bool:
        """Whether its label is the answer, so that no judge is asked."""
        return self.uses_labels and problem.label is not None

    async def answer(self, problem: Problem) -> Probabilities | None:
        if self.uses_labels and problem.label is not None:
            return certain(problem.question, problem.label)
        return self.corrected(problem, await reference_answer(self.judge, problem)) if self.judge else None

    def corrected(self, problem: Problem, judged: Probabilities) -> Probabilities:
        offsets = self.offsets.get(problem.question_id)
        if not offsets:
            return judged
        weights = {key: (p + FLOOR) * math.exp(offsets[key]) for key, p in judged.items()}
        total = math.fsum(weights.values())
        return {key: weight / total for key, weight in weights.items()}


async def reference_answer(judge: Judge, problem: Problem) -> Probabilities:
    """The judge's own answer. It is shown the state and the question: no label, and nothing that the student wrote."""
    return (await judge.ask(problem.state, {"answer": problem.question})).answers["answer"]


def certain(question: Question, answer: Value) -> Probabilities:
    return dict.fromkeys(question.options(), 0.0) | {key_of(answer): 1.0}
