"""Typed problems as demonstrations for supervised steps."""

import random
from collections.abc import Sequence
from typing import Any

from judge.types import Value, as_text
from problems.prompt import reply_text, student_prompt
from problems.record import Problem, answers_to

QUOTED_WORDS = 6


def format_rows(problems: Sequence[Problem], seed: int, fields: Sequence[str] = ()) -> list[dict[str, Any]]:
    """For the warm-up: every option as a target, which teaches the format and nothing about the answer."""
    return [_demonstration(problem, answers_to(problem.question), seed, fields) for problem in problems]


def answer_rows(problems: Sequence[Problem], seed: int, fields: Sequence[str] = ()) -> list[dict[str, Any]]:
    """For a warm-up on given answers: each problem's label as its target."""
    return [_demonstration(p, [p.label], seed, fields) for p in problems if p.label is not None]


def _demonstration(problem: Problem, answers: list[Value], seed: int, fields: Sequence[str]) -> dict[str, Any]:
    rng, words = random.Random(f"{seed} {problem.id}"), as_text(problem.state).split()

    def filler() -> dict[str, float | str]:
        """Of the right form and varied, so that GRPO has something to choose among."""
        start = rng.randrange(max(1, len(words) - QUOTED_WORDS + 1))
        quote = " ".join(words[start : start + QUOTED_WORDS])[:80]
        made: dict[str, float | str] = {"confidence": rng.randint(1, 9) / 10, "reason": f"It says: {quote}"}
        return {name: made[name] for name in fields}

    targets = [reply_text(problem.question, answer, **filler()) for answer in answers]
    return {"prompt": student_prompt(problem, seed, fields), "completion": targets}
