"""Asking a run's judge from outside a reward."""

import asyncio
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

from grpo.errors import SetupError
from grpo.processes import Processes
from grpo.rewards import background_loop
from judge.types import Judge, JudgeUnusable, Value
from launch.ask import answers_to_all
from problems.record import Problem

Result = TypeVar("Result")


def judged_answers(judge: Judge, problems: Sequence[Problem], processes: Processes, what: str) -> list[Value | None]:
    def ask(share: Sequence[Problem]) -> list[Value | None]:
        return wait(answers_to_all(judge, share, hidden=not processes.is_main))

    processes.say(f"Asking the judge about {len(problems)} {what} problems.")
    answers = processes.map(ask, problems)
    if all(answer is None for answer in answers):
        raise JudgeUnusable(f"the judge answered none of the {what} problems")
    return answers


def wait(work: Coroutine[Any, Any, Result]) -> Result:
    """Run on the rewards' event loop, which is the one that the judge lives on."""
    future = asyncio.run_coroutine_threadsafe(work, background_loop())
    try:
        return future.result()
    except JudgeUnusable as error:
        raise SetupError(str(error)) from error  # Of a kind that stops every process.
    finally:
        future.cancel()
