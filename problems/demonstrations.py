"""Typed problems with replies written out: as demonstrations for supervised steps, or as an exact group."""

import random
from collections.abc import Sequence
from typing import Any

from judge.types import Value, as_text
from problems.prompt import Wording, reply_text
from problems.record import Problem, answers_to

QUOTED_WORDS = 6


def format_rows(problems: Sequence[Problem], seed: int, wording: Wording) -> list[dict[str, Any]]:
    """For the warm-up: every option as a target, which teaches the format and nothing about the answer."""
    return [_demonstration(problem, answers_to(problem.question), seed, wording) for problem in problems]


def answer_rows(problems: Sequence[Problem], seed: int, wording: Wording) -> list[dict[str, Any]]:
    """For a warm-up on given answers: each problem's label as its target."""
    return [_demonstration(p, [p.label], seed, wording) for p in problems if p.label is not None]


def written_replies(problem: Problem, answers: Sequence[Value], seed: int, fields: Sequence[str]) -> list[str]:
    if not fields:
        return [reply_text(problem.question, answer) for answer in answers]
    rng, words = random.Random(f"{seed} {problem.id}"), as_text(problem.state).split()

    def filler() -> dict[str, float | str]:
        """Of the right form and varied, so that GRPO has something to choose among."""
        start = rng.randrange(max(1, len(words) - QUOTED_WORDS + 1))
        quote = " ".join(words[start : start + QUOTED_WORDS])[:80]
        made: dict[str, float | str] = {"confidence": rng.randint(1, 9) / 10, "reason": f"It says: {quote}"}
        return {name: made[name] for name in fields}

    return [reply_text(problem.question, answer, **filler()) for answer in answers]


def _demonstration(problem: Problem, answers: list[Value], seed: int, wording: Wording) -> dict[str, Any]:
    replies = written_replies(problem, answers, seed, wording.fields)
    return {"prompt": wording.prompt(problem, seed), "completion": replies}
