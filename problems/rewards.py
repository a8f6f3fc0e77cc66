"""The rewards for typed problems, and the rows that they are given. A row never carries the label."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from judge.types import Judge, JudgeError, Probabilities, Question, Value, key_of
from problems.parse import FAILURES, Reply, parse_reply
from problems.prompt import reply_text, student_prompt
from problems.record import Problem

Weight = Annotated[float, Field(ge=0)]


class RewardSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    imitation: Weight = 1.0
    exploration: Weight = 0.25
    malformed_penalty: Weight = 0.5  # How far below the worst valid reply a malformed one is on imitation's scale


def training_rows(problems: Sequence[Problem], seed: int) -> list[dict[str, Any]]:
    return [{"prompt": student_prompt(problem, seed), "problem_id": problem.id} for problem in problems]


def format_rows(problems: Sequence[Problem], seed: int) -> list[dict[str, Any]]:
    """For the warm-up: every option as a target, which teaches the format and nothing about the answer."""
    return [_demonstration(p, [p.question.value(key) for key in p.question.options()], seed) for p in problems]


def answer_rows(problems: Sequence[Problem], seed: int) -> list[dict[str, Any]]:
    """For a warm-up on given answers: each problem's label as its target."""
    return [_demonstration(problem, [problem.label], seed) for problem in problems if problem.label is not None]


def _demonstration(problem: Problem, answers: list[Value], seed: int) -> dict[str, Any]:
    return {"prompt": student_prompt(problem, seed), "completion": [reply_text(problem.question, a) for a in answers]}


async def reference_answer(judge: Judge, problem: Problem) -> Probabilities:
    """The judge's own answer. It is shown the state and the question: no label, and nothing that the student wrote."""
    return (await judge.ask(problem.state, {"answer": problem.question})).answers["answer"]


def closeness(question: Question, answer: Value, reference: Probabilities) -> float:
    """From 0 to 1: how well an answer matches the judge's, on average over the judge's probabilities."""
    if question.type != "score":
        return reference[key_of(answer)]
    return 1 - sum(p * abs(int(level) - int(answer)) for level, p in reference.items()) / (len(reference) - 1)


def rarities(replies: Sequence[Reply]) -> list[float]:
    """For each of a group's replies, -log of its answer's share among the valid ones; 0 if it is malformed.

    Their mean is the entropy of the group's answers, so adding them to the reward is maximum-entropy RL. A student
    that cannot yet tell problems apart then does best by spreading its answers, instead of settling on one and leaving
    every group flat. Counting answers, not texts, means that odd spacing or junk earns nothing.
    """
    counts = Counter(reply.answer for reply in replies if not reply.failure)
    return [0.0 if reply.failure else math.log(counts.total() / counts[reply.answer]) for reply in replies]


class TypedRewards:
    """Reward functions by TRL's convention, for the rows of `training_rows`."""

    def __init__(self, problems: Sequence[Problem], judge: Judge, settings: RewardSettings, group_size: int) -> None:
        self._problems = {problem.id: problem for problem in problems}
        self._judge, self._settings, self._group_size = judge, settings, group_size

    def functions(self) -> dict[Callable[..., Any], float]:
        """Each function with its weight."""
        weighted = {self.imitation: self._settings.imitation, self.exploration: self._settings.exploration}
        return {function: weight for function, weight in weighted.items() if weight or function == self.imitation}

    async def imitation(self, log_metric: Callable[..., None], log_extra: Callable[..., None], **columns: Any) -> Any:
        problems, replies, references = await self._read(columns)
        log_extra("failure", [reply.failure for reply in replies])
        for reply, reference in zip(replies, references, strict=True):
            log_metric("judge/failed", reference is None)
            log_metric("malformed", reply.failure is not None)
            for failure in FAILURES:
                log_metric(f"malformed/{failure}", reply.failure == failure)

        def score(problem: Problem, reply: Reply, reference: Probabilities | None) -> float | None:
            if reference is None:
                return None
            if reply.answer is None:
                return -self._settings.malformed_penalty
            return closeness(problem.question, reply.answer, reference)

        return list(map(score, problems, replies, references))

    async def exploration(self, **columns: Any) -> Any:
        _, replies, references = await self._read(columns)
        size = self._group_size
        bonuses = [bonus for start in range(0, len(replies), size) for bonus in rarities(replies[start : start + size])]
        # Where the judge failed, this bonus alone would teach the student to guess.
        return [None if reference is None else bonus for bonus, reference in zip(bonuses, references, strict=True)]

    async def _read(self, columns: Mapping[str, Any]) -> tuple[list[Problem], list[Reply], list[Probabilities | None]]:
        problems = [self._problems[id_] for id_ in columns["problem_id"]]
        entries = zip(problems, columns["completions"], columns["completion_truncated"], strict=True)
        replies = [parse_reply(turns[0]["content"], problem.question, cut) for problem, turns, cut in entries]
        distinct = {problem.id: problem for problem in problems}
        answers = dict(zip(distinct, await asyncio.gather(*map(self._reference, distinct.values())), strict=True))
        return problems, replies, [answers[problem.id] for problem in problems]

    async def _reference(self, problem: Problem) -> Probabilities | None:
        try:
            return await reference_answer(self._judge, problem)
        except JudgeError:
            return None
