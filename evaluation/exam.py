"""Putting typed problems to a model, wherever it runs: here, behind a chat endpoint, or as a judge."""

import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from evaluation.outcomes import Generated, Outcome, outcome_of
from judge.meter import Meter
from judge.remote import completions
from judge.remote.transport import Service
from judge.settings import OPENROUTER, JudgeSettings
from judge.specs import open_judge
from judge.types import Choice, Judge, JudgeError, JudgeUnusable, Probabilities, Value, all_of
from problems.label import answers_to_all, reference_answer
from problems.prompt import PromptFormat, reply_text
from problems.record import Problem


class Examinee(Protocol):
    prompt_format: PromptFormat = PromptFormat()
    judge: Judge | None = None  # The same model, if it can give each option's probability

    async def replies(self, problems: Sequence[Problem], reverse: bool = False) -> list[Generated | None]:
        """Greedy, and None where a request failed. `reverse` lists a choice's options the other way round."""

    async def samples(self, problems: Sequence[Problem], count: int) -> list[list[Generated]]:
        return [[] for _ in problems]

    async def close(self) -> None:
        return None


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
        outcomes = list(map(partial(outcome_of, fields=examinee.prompt_format.fields), problems, replies, judged))
        return await _probe(examinee, problems, outcomes, samples), speed
    finally:
        await all_of(opened.close() for opened in (examinee, judge) if opened)


async def _probe(examinee: Examinee, problems: list[Problem], outcomes: list[Outcome], count: int) -> list[Outcome]:
    """Adds each option's probability, whether the options' order matters, and `count` sampled answers."""

    def answer(problem: Problem, reply: Generated | None) -> Value | None:
        return outcome_of(problem, reply, None, examinee.prompt_format.fields).answer

    async def probabilities(problem: Problem) -> Probabilities | None:
        with suppress(JudgeError):
            return await reference_answer(examinee.judge, problem) if examinee.judge else None
        return None

    choices = [problem for problem in problems if problem.question.type == "choice"]
    turned = dict(zip([choice.id for choice in choices], await examinee.replies(choices, reverse=True), strict=True))
    spreads = await all_of(map(probabilities, problems))
    samples = await examinee.samples(problems, count) if count else [[]] * len(problems)
    probed = []
    for problem, outcome, spread, sampled in zip(problems, outcomes, spreads, samples, strict=True):
        other = answer(problem, turned.get(problem.id))
        flipped = None if None in (outcome.answer, other) else outcome.answer != other
        answers = [answer(problem, reply) for reply in sampled]
        probed.append(replace(outcome, probabilities=spread, flipped=flipped, sampled=answers))
    return probed


def reversed_options(problem: Problem) -> Problem:
    question = problem.question
    options = Choice(instructions=question.instructions, criteria=dict(reversed(question.options().items())))
    return Problem(state=problem.state, question=options)


class ChatEndpoint(Examinee):
    """It gets the student's prompt and writes freely. It gives no probabilities."""

    def __init__(self, settings: JudgeSettings, meter: Meter, fields: Sequence[str], max_tokens: int) -> None:
        self._service = Service(settings.url or OPENROUTER, settings, meter)
        self._chat = completions.Chat(self._service, settings.spec.partition(":")[2], room=0)  # The user sets a limit.
        self.prompt_format, self._max_tokens = PromptFormat(1, fields), max_tokens

    async def replies(self, problems: Sequence[Problem], reverse: bool = False) -> list[Generated | None]:
        return await all_of(self._write(problem, 0, reverse) for problem in problems)

    async def samples(self, problems: Sequence[Problem], count: int) -> list[list[Generated]]:
        groups = await all_of(all_of(self._write(problem, 1, False) for _ in range(count)) for problem in problems)
        return [[reply or Generated("", False) for reply in group] for group in groups]

    async def close(self) -> None:
        await self._service.close()

    async def _write(self, problem: Problem, temperature: float, reverse: bool) -> Generated | None:
        prompt = self.prompt_format.prompt(problem, reverse=reverse)[0]["content"]
        with suppress(JudgeError):
            reply = await self._chat.complete(prompt, self._max_tokens, lambda reply: reply, temperature=temperature)
            return Generated(reply.text, reply.cut_off)
        return None


class TypedEndpoint(Examinee):
    """Its reply is its likeliest option, so it is never malformed, and it cannot be sampled."""

    def __init__(self, settings: JudgeSettings, meter: Meter) -> None:
        self.judge: Judge = open_judge(settings, meter)

    async def replies(self, problems: Sequence[Problem], reverse: bool = False) -> list[Generated | None]:
        asked = [reversed_options(problem) if reverse else problem for problem in problems]
        answers = zip(asked, await answers_to_all(self.judge, asked), strict=True)
        return [None if answer is None else Generated(reply_text(p.question, answer), False) for p, answer in answers]

    async def close(self) -> None:
        await self.judge.close()
