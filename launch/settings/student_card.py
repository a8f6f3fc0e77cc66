"""student.json: how a model was prompted in training. It travels with the weights."""

from collections.abc import Sequence
from pathlib import Path

from grpo.config import Config
from grpo.run.files import write_json
from problems.prompt import PROMPT_VERSION

CARD, VERSION = "student.json", 1


def write_card(model: Path, config: Config, fields: Sequence[str] | None) -> None:
    """`fields` is None for a model that was trained on no typed problems."""
    card = {"typed": fields is not None, "prompt_version": PROMPT_VERSION, "fields": list(fields or ())}
    card |= {"chat_template_kwargs": config.chat_template_kwargs, "load_in_4bit": config.load_in_4bit}
    write_json(model / CARD, {"version": VERSION, **card})


def trained_folder(model: str) -> Path | None:
    """`model` may be a run's folder."""
    return next((folder for folder in (Path(model), Path(model, "model")) if (folder / CARD).is_file()), None)
