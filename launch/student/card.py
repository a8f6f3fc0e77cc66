"""student.json: what a model was asked in training, and how. It travels with the weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from grpo.config import Config
from grpo.errors import SetupError
from grpo.run.files import read_json, write_json
from judge.types import Question, as_text
from problems.io.importer import NAME
from problems.io.questions import MAX_QUESTIONS
from problems.prompt import LATEST_VERSION, PromptFormat
from problems.record import Problem, by_question

CARD, VERSION = "student.json", 1


@dataclass(frozen=True)
class StudentSpec:
    """What a student is for."""

    questions: dict[str, Question] = field(default_factory=dict)  # By name. Empty if it was trained on too many.
    state: Sequence[str] = ()  # The columns that a table's row becomes a state by, if they are known
    temperature: float = 1.0  # Its answers' log-probabilities are divided by this.


def duty_for(problems: Sequence[Problem], columns: Sequence[str], parent: StudentSpec) -> StudentSpec:
    """Of a student of these training problems. `parent` is that of the model that it began as."""
    firsts = [alike[0] for alike in by_question(problems).values()]
    if not 0 < len(firsts) <= MAX_QUESTIONS:
        return StudentSpec(state=columns)
    if all(own.question in parent.questions.values() for own in firsts):
        return StudentSpec(parent.questions, columns or parent.state)
    names = [as_text(own.meta.get(NAME)) or own.task or "" for own in firsts]
    if len(set(names) - {""}) < len(names):
        names = [f"q{number}" for number in range(1, len(names) + 1)] if len(names) > 1 else ["answer"]
    keys = list(state) if isinstance(state := firsts[0].state, dict) and len(state) > 1 else []
    return StudentSpec({name: own.question for name, own in zip(names, firsts, strict=True)}, columns or keys)


def write_card(model: Path, config: Config, wording: PromptFormat | None, duty: StudentSpec) -> None:
    """`wording` is None for a model that was trained on no typed problems."""
    own = wording or PromptFormat()
    card = {"typed": wording is not None, "prompt_version": own.version, "fields": list(own.fields)}
    card["frames_replies"] = True
    card["unlisted"] = [question.model_dump() for question in own.unlisted]
    card |= {"chat_template_kwargs": config.chat_template_kwargs, "load_in_4bit": config.load_in_4bit}
    write_json(model / CARD, {"version": VERSION, **card, **TypeAdapter(StudentSpec).dump_python(duty, mode="json")})


def read_card(model: str) -> dict[str, Any] | None:
    folder = trained_folder(model)
    card = read_json(folder / CARD, VERSION) if folder else None
    if card and card.get("prompt_version", 1) > LATEST_VERSION:
        raise SetupError(f"{model} was trained on a prompt from a newer typed-grpo. Upgrade to use it.")
    return card


def wording_of(card: dict[str, Any]) -> PromptFormat:
    unlisted = TypeAdapter(list[Question]).validate_python(card.get("unlisted", []))
    return PromptFormat(card.get("prompt_version", 1), tuple(card.get("fields", ())), unlisted)


def duty_of(card: dict[str, Any] | None) -> StudentSpec:
    return TypeAdapter(StudentSpec).validate_python(card or {})


def trained_folder(model: str) -> Path | None:
    """`model` may be a run's folder."""
    return next((folder for folder in (Path(model), Path(model, "model")) if (folder / CARD).is_file()), None)
