"""What the student reads, and the replies that it should write. A change of wording needs a new PROMPT_VERSION."""

import json
import random
from collections.abc import Sequence

from judge.types import Question, Value, as_text
from problems.record import Problem

PROMPT_VERSION = 1

_PLACEHOLDERS = {
    "choice": "<option>",
    "decision": "<true or false>",
    "score": "<level>",
    "confidence": "<0 to 1>",
    "reason": "<one short sentence>",
}


def student_prompt(
    problem: Problem, seed: int = 0, fields: Sequence[str] = (), reverse: bool = False
) -> list[dict[str, str]]:
    """Chat messages. A choice's options are shuffled by the seed and the problem's id; levels keep their order.

    `fields` are what the reply must have besides the answer: "confidence", "reason" or both.
    """
    question = problem.question
    options = [(key, as_text(description)) for key, description in question.options().items()]
    if question.type == "choice":
        options.sort()
        random.Random(f"{seed} {problem.id}").shuffle(options)
        options = options[::-1] if reverse else options
    form = ", ".join(f'"{name}": {_PLACEHOLDERS[name]}' for name in (question.type, *fields))
    # What problems have in common comes first, where one pass can serve them all.
    lines = [f"Reply with JSON only: {{{form}}}", as_text(question.instructions), "", as_text(problem.state), ""]
    heading = "Levels:" if question.type == "score" else "Options:"
    if any(text or "," in key for key, text in options):
        lines += [heading, *(f"- {key}: {text}" if text else f"- {key}" for key, text in options)]
    elif question.type != "decision":
        lines.append(f"{heading} {', '.join(key for key, _ in options)}")
    return [{"role": "user", "content": "\n".join(lines).rstrip()}]


def reply_text(question: Question, answer: Value, **fields: float | str) -> str:
    return json.dumps({question.type: answer, **fields}, ensure_ascii=False)
