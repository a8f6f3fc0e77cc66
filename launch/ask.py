"""A judge's answer to each of many problems: `grpo judge ask`, and the same for other commands."""

import asyncio
import json
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from judge.cache import CachedJudge, NotRecorded
from judge.meter import Meter
from judge.settings import JudgeSettings
from judge.specs import open_judge
from judge.types import Judge, JudgeError, Value, all_of, likeliest
from launch.settings import settings_from_flags
from problems.files import read_problems
from problems.record import Problem
from problems.rewards import reference_answer

AHEAD = 256  # Problems that are asked about before their turn to be printed


def run_ask(args: Namespace) -> int:
    # Every problem gets its line, so no rate of failure stops the command.
    flags = {"spec": args.judge, "url": args.url, "cache": args.cache, "max_failure_rate": 1}
    settings, problems, meter = settings_from_flags(JudgeSettings, flags, args.set), read_problems(args.file), Meter()
    try:
        errors = asyncio.run(_print_answers(open_judge(settings, meter), problems))
    finally:
        if meter.total().requests:
            print(meter.total(), file=sys.stderr)
    if errors:
        print(f"{len(errors)} of {len(problems)} problems got no answer: {errors[0]}", file=sys.stderr)
    return 2 if any(isinstance(error, NotRecorded) for error in errors) else int(len(errors) == len(problems))


async def answers_to_all(judge: Judge, problems: Sequence[Problem], hidden: bool = False) -> list[Value | None]:
    """The judge's likeliest answers, and None where it failed."""
    errors = []

    async def answer(problem: Problem) -> Value | None:
        try:
            return problem.question.value(likeliest(await reference_answer(judge, problem)))
        except JudgeError as error:
            errors.append(error)
            return None
        finally:
            bar.update()

    with tqdm(total=len(problems), unit="problem", disable=hidden or None, leave=False) as bar:
        answers = await all_of(map(answer, problems))
    if errors:
        print(f"The judge gave no answer to {len(errors)} of {len(problems)} problems: {errors[0]}", file=sys.stderr)
    return answers


async def _print_answers(judge: CachedJudge, problems: Sequence[Problem]) -> list[Exception]:
    errors: list[Exception] = []

    async def line(problem: Problem) -> dict[str, Any]:
        try:
            probabilities = await reference_answer(judge, problem)
        except (JudgeError, NotRecorded) as error:
            errors.append(error)
            return {"id": problem.id, "error": str(error)}
        answer = problem.question.value(likeliest(probabilities))
        return {"id": problem.id, "answer": answer, "probabilities": probabilities}

    waiting: deque[asyncio.Task[dict[str, Any]]] = deque()
    try:
        for number, problem in enumerate(problems, 1):
            waiting.append(asyncio.create_task(line(problem)))
            while len(waiting) > (AHEAD if number < len(problems) else 0):
                print(json.dumps(await waiting.popleft()), flush=True)
    finally:
        await judge.close()
        await asyncio.gather(*waiting, return_exceptions=True)
    return errors
