"""What the student reads, and the replies that it should write. A change of wording needs a new version."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from judge.types import Question, Value, as_text
from problems.record import Problem, answers_to, by_question

LATEST_VERSION = 3
MAX_LISTED = 20  # Options of a fixed question. A longer list would cost more than the message, and can be learnt.
QUOTED_WORDS = 6  # Of the state, in a made-up reason
_PLACEHOLDERS = {
    "choice": "<option>",
    "decision": "<true or false>",
    "score": "<level>",
    "confidence": "<0 to 1>",
    "reason": "<one short sentence>",
}


@dataclass(frozen=True)
class PromptFormat:
    """How one student is asked."""

    version: int = 1
    fields: Sequence[str] = ()  # What the reply must have besides the answer: "confidence", "reason" or both
    unlisted: Sequence[Question] = ()  # From version 2, the questions whose options it has learnt, and is not shown

    @property
    def begins_with_state(self) -> bool:
        return self.version == 3

    def prompt(self, problem: Problem, seed: int = 0, reverse: bool = False) -> list[dict[str, str]]:
        question, state = problem.question, as_text(problem.state)
        form = ", ".join(f'"{name}": {_PLACEHOLDERS[name]}' for name in (question.type, *self.fields))
        order, instructions = f"Reply with JSON only: {{{form}}}", as_text(question.instructions)
        shuffled_by = f"{seed} {problem.id}" if self.version == 1 else None
        options = [] if question in self.unlisted else _options(question, reverse, shuffled_by)
        if self.version == 1:
            lines = [order, instructions, "", state, "", *options]
        elif self.version == 2:  # All that problems have in common comes first, where one pass can serve them all.
            lines = [instructions, *options, order, "", state]
        else:  # For many questions, which can then share a state. Exact groups teach a bare answer's form.
            lines = [state, "", instructions, *options, order if self.fields else ""]
        return [{"role": "user", "content": "\n".join(lines).rstrip()}]


def student_prompt(
    problem: Problem, seed: int = 0, fields: Sequence[str] = (), reverse: bool = False
) -> list[dict[str, str]]:
    """Chat messages in version 1. A choice's options are shuffled by the seed and the problem's id."""
    return PromptFormat(1, fields).prompt(problem, seed, reverse)


def long_fixed_questions(problems: Sequence[Problem]) -> list[Question]:
    """Those with many options, and enough problems that a student can meet each option."""
    alike = by_question(problems).values()
    return [group[0].question for group in alike if MAX_LISTED < len(group[0].question.options()) <= len(group)]


def reply_text(question: Question, answer: Value, **fields: float | str) -> str:
    return json.dumps({question.type: answer, **fields}, ensure_ascii=False)


def _options(question: Question, reverse: bool, shuffled_by: str | None = None) -> list[str]:
    """A choice's are sorted, and then perhaps shuffled. Levels keep their order."""
    options = [(key, as_text(description)) for key, description in question.options().items()]
    if question.type == "choice":
        options.sort()
        if shuffled_by:
            random.Random(shuffled_by).shuffle(options)
        options = options[::-1] if reverse else options
    heading = "Levels:" if question.type == "score" else "Options:"
    if any(text or "," in key for key, text in options):
        return [heading, *(f"- {key}: {text}" if text else f"- {key}" for key, text in options)]
    return [] if question.type == "decision" else [f"{heading} {', '.join(key for key, _ in options)}"]


def format_rows(problems: Sequence[Problem], seed: int, prompt_format: PromptFormat) -> list[dict[str, Any]]:
    """For the warm-up: every option as a target, which teaches the format and nothing about the answer."""
    return [_demonstration(problem, answers_to(problem.question), seed, prompt_format) for problem in problems]


def answer_rows(problems: Sequence[Problem], seed: int, prompt_format: PromptFormat) -> list[dict[str, Any]]:
    """For a warm-up on given answers: each problem's label as its target."""
    return [_demonstration(p, [p.label], seed, prompt_format) for p in problems if p.label is not None]


def written_replies(problem: Problem, answers: Sequence[Value], seed: int, fields: Sequence[str]) -> list[str]:
    """A reply for each answer, as a demonstration or for an exact group."""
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


def _demonstration(problem: Problem, answers: list[Value], seed: int, prompt_format: PromptFormat) -> dict[str, Any]:
    replies = written_replies(problem, answers, seed, prompt_format.fields)
    return {"prompt": prompt_format.prompt(problem, seed), "completion": replies}
