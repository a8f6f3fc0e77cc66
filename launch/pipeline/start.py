"""`train`, up to the training itself: every check that is free comes before anything that is paid for."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

from grpo.config import Config
from grpo.errors import TrainingError
from grpo.run.folder import RESULTS
from launch.inputs import costs
from launch.inputs.checks import load_data
from launch.settings.load import Overrides, load_settings
from launch.settings.schema import Settings
from problems.prepare.generate import GenerateSettings
from problems.prepare.store import fill_store

STORE = "generated.jsonl"


def train(recipe: str | Path, overrides: Overrides = (), out: str | Path | None = None) -> dict[str, Any]:
    """Trains or resumes a bundled recipe or a settings file. Returns what the run's eval.json holds."""
    return start(load_settings(recipe, overrides, out))


def start(settings: Settings) -> dict[str, Any]:
    data = load_data(settings)
    if costs.addresses(settings) and os.environ.get("RANK", "0") == "0":
        print("\n".join(costs.forecast(settings, data)), file=sys.stderr)
    costs.require(costs.keys(settings))
    if settings.generate:
        store = _generate(settings.generate, settings.train)
        settings = settings.model_copy(update={"problems": settings.problems.model_copy(update={"train": store})})
        data = load_data(settings)
    from launch.pipeline.train import train_and_examine  # Only now torch, so that a mistake is reported at once.

    return train_and_examine(settings, data)


def _generate(order: GenerateSettings, config: Config) -> Path:
    from grpo.model.load import load_text

    folder = Path(config.output_dir)
    load_text(config)  # A student that does not exist should not cost a store of problems.
    # Once training has begun the store is frozen, and with it the held-out fifth.
    if not any((folder / name).exists() for name in RESULTS):
        shortfall = fill_store(folder / STORE, order, partial(print, file=sys.stderr))
        if shortfall:
            raise TrainingError(f"{shortfall} Run it again to go on, or lower generate.count.")
    return folder / STORE
