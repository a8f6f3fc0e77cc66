"""Putting typed problems to a model, wherever it runs."""

import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from evaluation.outcomes import Generated, Outcome, outcome_of
from judge.types import Choice, Judge, JudgeError, JudgeUnusable, Probabilities, Value, all_of
from problems.label import answers_to_all
from problems.prompt import Wording
from problems.record import Problem
from problems.rewards.teacher import reference_answer


class Examinee(Protocol):
    wording: Wording = Wording()

    async def replies(self, problems: Sequence[Problem], reverse: bool = False) -> list[Generated | None]:
        """Greedy, and None where a request failed. `reverse` lists a choice's options the other way round."""

    async def samples(self, problems: Sequence[Problem], count: int) -> list[list[Generated]]:
        return [[] for _ in problems]

    async def probabilities(self, problem: Problem) -> Probabilities | None:
        return None

    async def close(self) -> None: ...


async def take_exam(
    examinee: Examinee, name: str, problems: list[Problem], judge: Judge | None, samples: int
) -> tuple[list[Outcome], dict[str, Any]]:
    """Each problem's outcome, and how quick and reliable the replies were. It closes the examinee and the judge."""
    try:
        judged = await answers_to_all(judge, problems) if judge else [None] * len(problems)
        print(f"Scoring {len(problems)} problems.", file=sys.stderr)
        start = time.perf_counter()
        replies = await examinee.replies(problems)
        speed = {"seconds_a_problem": (time.perf_counter() - start) / len(problems), "failed": replies.count(None)}
        if not any(replies):
            raise JudgeUnusable(f"{name} answered none of the problems. `grpo judge ask` shows why.")
        outcomes = list(map(partial(outcome_of, fields=examinee.wording.fields), problems, replies, judged))
        return await _probe(examinee, problems, outcomes, samples), speed
    finally:
        await all_of(own.close() for own in (examinee, judge) if own)


async def _probe(examinee: Examinee, problems: list[Problem], outcomes: list[Outcome], count: int) -> list[Outcome]:
    """Adds each option's probability, whether the options' order matters, and `count` sampled answers."""

    def answer(problem: Problem, reply: Generated | None) -> Value | None:
        return outcome_of(problem, reply, None, examinee.wording.fields).answer

    choices = [problem for problem in problems if problem.question.type == "choice"]
    turned = dict(zip([own.id for own in choices], await examinee.replies(choices, reverse=True), strict=True))
    spreads = await all_of(map(examinee.probabilities, problems))
    samples = await examinee.samples(problems, count) if count else [[]] * len(problems)
    probed = []
    for problem, outcome, spread, sampled in zip(problems, outcomes, spreads, samples, strict=True):
        other = answer(problem, turned.get(problem.id))
        flipped = None if None in (outcome.answer, other) else outcome.answer != other
        answers = [answer(problem, reply) for reply in sampled]
        probed.append(replace(outcome, probabilities=spread, flipped=flipped, sampled=answers))
    return probed


async def options_probabilities(judge: Any, problem: Problem) -> Probabilities | None:
    with suppress(JudgeError):
        return await reference_answer(judge, problem)
    return None


def reversed_options(problem: Problem) -> Problem:
    question = problem.question
    options = Choice(instructions=question.instructions, criteria=dict(reversed(question.options().items())))
    return Problem(state=problem.state, question=options)
