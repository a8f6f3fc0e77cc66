"""Where a problem's answer comes from: its label, or a judge, who may be asked about many problems at once."""

import asyncio
import math
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from tqdm import tqdm

from judge.types import Judge, JudgeError, JudgeUnusable, Probabilities, Question, Value, key_of, likeliest
from problems.record import Problem

FLOOR = 1e-4  # Added to a judge's probabilities before their logarithm is taken
AHEAD = 1024  # Requests that may be under way

Offsets = dict[str, float]  # By option, what is added to the logarithm of its probability
Asked = TypeVar("Asked")
Result = TypeVar("Result")


@dataclass
class Teacher:
    """Whose answer a typed reply should imitate: a problem's label, or the judge's with its bias taken out."""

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


async def ask_each(
    ask: Callable[[Asked], Coroutine[Any, Any, Result]],
    items: Sequence[Asked],
    hidden: bool = False,
    tolerated: tuple[type[Exception], ...] = (JudgeError,),
) -> AsyncIterator[Result | Exception]:
    """In order, each item's answer, or the `tolerated` error that took its place."""
    coming, waiting = iter(items), deque[asyncio.Task[Result]]()
    pace = {} if sys.stderr.isatty() else {"delay": 10, "mininterval": 10}  # Seconds, so as not to flood a log
    try:
        for _ in tqdm(items, unit="problem", disable=hidden, leave=False, **pace):
            waiting.extend(asyncio.create_task(ask(item)) for item in islice(coming, AHEAD - len(waiting)))
            try:
                yield await waiting.popleft()
            except tolerated as error:
                yield error
    except JudgeUnusable:
        await asyncio.gather(*waiting, return_exceptions=True)  # They may be paid for, so let them reach the cache.
        raise
    finally:
        for task in waiting:
            task.cancel()


async def probabilities_of_all(
    judge: Judge, problems: Sequence[Problem], hidden: bool = False
) -> list[Probabilities | None]:
    """None where the judge failed."""
    answers = [answer async for answer in ask_each(partial(reference_answer, judge), problems, hidden)]
    if errors := [answer for answer in answers if isinstance(answer, Exception)]:
        print(f"The judge gave no answer to {len(errors)} of {len(problems)} problems: {errors[0]}", file=sys.stderr)
    return [None if isinstance(answer, Exception) else answer for answer in answers]


async def answers_to_all(judge: Judge, problems: Sequence[Problem]) -> list[Value | None]:
    return list(map(likeliest_answer, problems, await probabilities_of_all(judge, problems)))


def likeliest_answer(problem: Problem, probabilities: Probabilities | None) -> Value | None:
    return problem.question.value(likeliest(probabilities)) if probabilities else None
