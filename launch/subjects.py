"""What `grpo eval` can score: a model here, a chat endpoint, or anything that answers typed questions."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from evaluation.heldout import Generated
from judge import completions
from judge.meter import Meter
from judge.settings import OPENROUTER, JudgeSettings
from judge.specs import open_judge
from judge.transport import Service
from judge.types import Choice, JudgeError, Probabilities, all_of, likeliest
from problems.prompt import reply_text, student_prompt
from problems.record import Problem
from problems.rewards import reference_answer

SPECS = ("chat:", "systemone:", "local:")


class Subject(Protocol):
    fields: Sequence[str]

    async def replies(self, problems: Sequence[Problem], reverse: bool = False) -> list[Generated | None]:
        """Greedy, and None where a request failed. `reverse` lists a choice's options the other way round."""

    async def samples(self, problems: Sequence[Problem], count: int) -> list[list[Generated]]: ...

    async def probabilities(self, problem: Problem) -> Probabilities | None: ...

    async def close(self) -> None: ...


async def options_probabilities(judge: Any, problem: Problem) -> Probabilities | None:
    with suppress(JudgeError):
        return await reference_answer(judge, problem)
    return None


def reversed_options(problem: Problem) -> Problem:
    question = problem.question
    options = Choice(instructions=question.instructions, criteria=dict(reversed(question.options().items())))
    return Problem(state=problem.state, question=options)


class LocalModel:
    def __init__(self, model: str, fields: Sequence[str] | None, max_tokens: int) -> None:
        from launch.student import StudentJudge

        self._student = StudentJudge(model, fields)
        self.fields, self._config = (
            self._student.fields,
            replace(self._student.config, max_completion_length=max_tokens),
        )

    async def replies(self, problems: Sequence[Problem], reverse: bool = False) -> list[Generated | None]:
        from grpo.rollout import greedy_replies

        prompts = [student_prompt(problem, fields=self.fields, reverse=reverse) for problem in problems]
        samples = greedy_replies(self._student.policy, prompts, self._config)
        return [Generated(own.text, own.truncated, tokens=own.length) for own in samples]

    async def samples(self, problems: Sequence[Problem], count: int) -> list[list[Generated]]:
        from grpo.group import Group
        from grpo.rollout import sample_groups

        groups = [Group(0, student_prompt(problem, fields=self.fields), []) for problem in problems]
        config = replace(self._config, num_generations=max(2, count))
        sample_groups(self._student.policy, groups, range(len(groups)), config)
        return [[Generated(own.text, own.truncated) for own in group.samples[:count]] for group in groups]

    async def probabilities(self, problem: Problem) -> Probabilities | None:
        return await options_probabilities(self._student, problem)

    async def close(self) -> None:
        pass


class ChatEndpoint:
    """It gets the student's prompt and writes freely. It gives no probabilities."""

    def __init__(self, settings: JudgeSettings, meter: Meter, fields: Sequence[str], max_tokens: int) -> None:
        self._service, self._model = (
            Service(settings.url or OPENROUTER, settings, meter),
            settings.spec.partition(":")[2],
        )
        self.fields, self._max_tokens = fields, max_tokens

    async def replies(self, problems: Sequence[Problem], reverse: bool = False) -> list[Generated | None]:
        return await all_of(self._write(problem, 0, reverse) for problem in problems)

    async def samples(self, problems: Sequence[Problem], count: int) -> list[list[Generated]]:
        groups = await all_of(all_of(self._write(problem, 1, False) for _ in range(count)) for problem in problems)
        return [[reply or Generated("", False) for reply in group] for group in groups]

    async def probabilities(self, problem: Problem) -> Probabilities | None:
        return None

    async def close(self) -> None:
        await self._service.close()

    async def _write(self, problem: Problem, temperature: float, reverse: bool) -> Generated | None:
        prompt = student_prompt(problem, fields=self.fields, reverse=reverse)[0]["content"]
        body = completions.request(self._service, self._model, prompt, self._max_tokens, temperature=temperature)
        with suppress(JudgeError):
            reply = await self._service.post(completions.ROUTE, body, completions.read_completion)
            return Generated(reply.text, reply.cut_off)
        return None


class TypedEndpoint:
    """Its reply is its likeliest option, so it is never malformed, and it cannot be sampled."""

    fields: Sequence[str] = ()

    def __init__(self, settings: JudgeSettings, meter: Meter) -> None:
        self._judge = open_judge(settings, meter)

    async def replies(self, problems: Sequence[Problem], reverse: bool = False) -> list[Generated | None]:
        asked = [reversed_options(problem) if reverse else problem for problem in problems]
        answers = zip(asked, await asyncio.gather(*map(self.probabilities, asked)), strict=True)
        return [
            Generated(reply_text(p.question, p.question.value(likeliest(own))), False) if own else None
            for p, own in answers
        ]

    async def samples(self, problems: Sequence[Problem], count: int) -> list[list[Generated]]:
        return [[] for _ in problems]

    async def probabilities(self, problem: Problem) -> Probabilities | None:
        return await options_probabilities(self._judge, problem)

    async def close(self) -> None:
        await self._judge.close()
