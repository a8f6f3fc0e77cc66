"""What the student reads, and the replies that it should write. A change of wording needs a new PROMPT_VERSION."""

import json
import random

from judge.types import Question, State, Value, as_text
from problems.record import Problem

PROMPT_VERSION = 1

_PLACEHOLDERS = {"choice": "<option>", "decision": "<true or false>", "score": "<level>"}


def student_prompt(problem: Problem, seed: int = 0) -> list[dict[str, str]]:
    """Chat messages. A choice's options are shuffled by the seed and the problem's id; levels keep their order."""
    order = list(problem.question.options())
    if problem.question.type == "choice":
        order.sort()
        random.Random(f"{seed} {problem.id}").shuffle(order)
    return render(problem.state, problem.question, order)


def render(state: State, question: Question, order: list[str]) -> list[dict[str, str]]:
    # What problems have in common comes first, where one pass can serve them all.
    form = f'Reply with JSON only: {{"{question.type}": {_PLACEHOLDERS[question.type]}}}'
    lines = [form, as_text(question.instructions), "", as_text(state), ""]
    descriptions = {key: as_text(question.options()[key]) for key in order}
    heading = "Levels:" if question.type == "score" else "Options:"
    if any(descriptions.values()) or any("," in key for key in order):
        lines += [heading, *(f"- {key}: {text}" if text else f"- {key}" for key, text in descriptions.items())]
    elif question.type != "decision":
        lines.append(f"{heading} {', '.join(order)}")
    return [{"role": "user", "content": "\n".join(lines).rstrip()}]


def reply_text(question: Question, answer: Value) -> str:
    return json.dumps({question.type: answer}, ensure_ascii=False)
