"""student.json: how a model was prompted in training. It travels with the weights."""

from collections.abc import Sequence
from pathlib import Path

from grpo.config import Config
from grpo.files import write_json
from problems.prompt import PROMPT_VERSION

CARD, VERSION = "student.json", 1


def write_card(model: Path, config: Config, fields: Sequence[str]) -> None:
    card = {
        "prompt_version": PROMPT_VERSION,
        "fields": list(fields),
        "chat_template_kwargs": config.chat_template_kwargs,
    }
    write_json(model / CARD, {"version": VERSION, **card, "load_in_4bit": config.load_in_4bit})


def trained_folder(model: str, best: bool = False) -> Path | None:
    """`model` may be a run's folder. With `best`, the anchor's choice comes before the run's last model."""
    folders = Path(model), *[Path(model, "best")] * best, Path(model, "model")
    return next((folder for folder in folders if (folder / CARD).is_file()), None)
