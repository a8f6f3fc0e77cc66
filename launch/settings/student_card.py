"""student.json: how a model was prompted in training. It travels with the weights."""

from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from grpo.config import Config
from grpo.errors import SetupError
from grpo.run.files import read_json, write_json
from judge.types import Question
from problems.prompt import LATEST_VERSION, Wording

CARD, VERSION = "student.json", 1


def write_card(model: Path, config: Config, wording: Wording | None) -> None:
    """`wording` is None for a model that was trained on no typed problems."""
    own = wording or Wording()
    card = {"typed": wording is not None, "prompt_version": own.version, "fields": list(own.fields)}
    card["unlisted"] = [question.model_dump() for question in own.unlisted]
    card |= {"chat_template_kwargs": config.chat_template_kwargs, "load_in_4bit": config.load_in_4bit}
    write_json(model / CARD, {"version": VERSION, **card})


def read_card(model: str) -> dict[str, Any] | None:
    folder = trained_folder(model)
    card = read_json(folder / CARD, VERSION) if folder else None
    if card and card.get("prompt_version", 1) > LATEST_VERSION:
        raise SetupError(f"{model} was trained on a prompt from a newer typed-grpo. Upgrade to use it.")
    return card


def wording_of(card: dict[str, Any]) -> Wording:
    unlisted = TypeAdapter(list[Question]).validate_python(card.get("unlisted", []))
    return Wording(card.get("prompt_version", 1), tuple(card.get("fields", ())), unlisted)


def trained_folder(model: str) -> Path | None:
    """`model` may be a run's folder."""
    return next((folder for folder in (Path(model), Path(model, "model")) if (folder / CARD).is_file()), None)
