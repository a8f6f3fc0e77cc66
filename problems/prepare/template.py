"""What a generating model is asked, and how its reply becomes problems. New wording needs a new TEMPLATE_VERSION."""

import json
import random
from typing import Any

from judge.remote.completions import strict_object
from judge.types import Question, as_text
from problems.record import Problem, answers_to, check_answer

TEMPLATE_VERSION = 2

_KINDS = {
    "choice": 'a question with 3 to 6 "options", each with a short name and a description. "answer" is one name',
    "decision": 'a question to be answered yes or no. "answer" is true or false',
    "score": 'a question that rates it on 3 to 5 described "levels", lowest first. "answer" is a level, counted from 0',
}
# Left alone, a model writes mostly first options and yeses, all in one voice. So each problem gets its own orders.
_ANSWERS = {
    "choice": ("the first option", "the second option", "the third option", "the last option"),
    "decision": ("true", "false"),
    "score": ("the lowest level", "a level in between", "the highest level"),
}
_LENGTHS = ("a few words", "one sentence", "two or three sentences", "a short paragraph")
_VOICES = ("plain", "formal", "casual", "hurried, with a typo", "indirect")
_MANNERS = (*_VOICES, "with an irrelevant detail", "full of specifics")
_LEVELS = ("an obvious case", "an ordinary case", "an unusual case", "a case that a careless reader gets wrong")

_TEXT = {"type": "string"}
_FIELDS: dict[str, dict[str, Any]] = {
    "choice": {
        "options": {"type": "array", "items": strict_object({"name": _TEXT, "description": _TEXT})},
        "answer": _TEXT,
    },
    "decision": {"answer": {"type": "boolean"}},
    "score": {"levels": {"type": "array", "items": _TEXT}, "answer": {"type": "integer"}},
}


def schema(kind: str, question: Question | None) -> dict[str, Any]:
    fields = {"question": _TEXT, **_FIELDS[kind]}
    if question:
        fields = {"answer": {**_TEXT, "enum": list(question.options())} if kind == "choice" else fields["answer"]}
    return {"problems": {"type": "array", "items": strict_object({"state": _TEXT, **fields})}}


def prompt(
    task: str, kind: str, question: Question | None, count: int, first_slot: int, seen: list[str], rng: random.Random
) -> str:
    """`first_slot` is how many problems of this kind were asked for before, so that the answers go round evenly."""
    answers = [json.dumps(own, ensure_ascii=False) for own in answers_to(question)] if question else _ANSWERS[kind]
    lines = [f"Write {count} problems for teaching a small model this task:", "", task, ""]
    if question:
        lines.append(
            f'Each has a "state", the text to be judged, and its "answer" to: {as_text(question.instructions)}'
        )
        for answer, meaning in zip(answers, question.options().values(), strict=True):
            lines.append(f"- {answer}: {as_text(meaning)}".removesuffix(": "))
    else:
        lines.append(f'Each has a "state", the text to be judged, and a "question" about it: {_KINDS[kind]}.')
    rule = "The state alone must settle the answer, without naming it. Make each state about something different."
    lines += [rule, ""]
    for number in range(count):
        style = f"{rng.choice(_LENGTHS)}; {rng.choice(_MANNERS)}; {rng.choice(_LEVELS)}"
        answer = answers[(first_slot + number) % len(answers)]
        lines.append(f"{number + 1}. The state is {style}. The right answer is {answer}.")
    if seen:
        lines += ["", "These states exist already. Write about other things:", *(f"- {state}" for state in seen)]
    fields = ", ".join(f'"{name}"' for name in schema(kind, question)["problems"]["items"]["properties"])
    fields += ' (an option is an object with "name" and "description")' * (kind == "choice" and not question)
    return "\n".join([*lines, "", f'Reply with JSON only: {{"problems": [...]}}, each an object with {fields}.'])


def to_problem(item: Any, kind: str, question: Question | None, provenance: dict[str, Any]) -> Problem:
    """Raises ValueError. The model's intended answer is no true label, so it is kept under `meta`."""
    try:
        state, intended, asked = item["state"].strip(), item["answer"], question or _question_in(item, kind)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError("a field is missing or has the wrong type") from error
    meta = {"generated": provenance | {"intended_answer": intended}}
    problem = Problem.model_validate({"state": state, "question": asked, "meta": meta})
    check_answer(problem.question, intended, "the intended answer")
    return problem


def _question_in(item: Any, kind: str) -> dict[str, Any]:
    criteria: Any = None
    if kind == "choice":
        criteria = {option["name"].strip(): option["description"].strip() or None for option in item["options"]}
        listed = [option["name"].strip().casefold() for option in item["options"]]
    else:
        listed = [level.strip() for level in item["levels"]] if kind == "score" else []
    if len(set(listed)) < len(listed) or not all(listed):
        raise ValueError("an option is empty or repeated")
    return {"type": kind, "instructions": item["question"].strip(), "criteria": listed if kind == "score" else criteria}
