"""`grpo train`, up to the training: every check that is free comes before anything that is paid for."""

import os
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

from grpo.errors import TrainingError
from grpo.folder import RESULTS
from launch import costs
from launch.data import Data, data_so_far, load_data
from launch.generate import fill_store
from launch.settings import GenerateSettings, Settings, load_settings

STORE = "generated.jsonl"


def run_train(args: Namespace) -> None:
    settings = load_settings(args.recipe, args.set, args.out)
    data = data_so_far(settings)
    if args.dry_run:
        return print(
            "\n".join([*(_contents(data) if data else []), *costs.forecast(settings, data), "No fault found."])
        )
    if costs.addresses(settings) and os.environ.get("RANK", "0") == "0":
        print("\n".join(costs.forecast(settings, data)), file=sys.stderr)
    costs.require(costs.keys(settings))
    if settings.generate:
        settings = _with_generated_problems(settings, settings.generate)
    from launch.train import train  # Only now torch, so that a mistake is reported at once.

    train(settings, data or load_data(settings))


def _contents(data: Data) -> list[str]:
    return data.notes + [
        f"{name or 'Problems'}: {len(task.train)} to train on, and {len(task.held_out)} held out"
        for name, task in data.tasks.items()
    ]


def _with_generated_problems(settings: Settings, order: GenerateSettings) -> Settings:
    from grpo.text import Text

    folder = Path(settings.train.output_dir)
    Text(settings.train)  # A student that does not exist should not cost a store of problems.
    # Once training has begun the store is frozen, and with it the held-out fifth.
    if not any((folder / name).exists() for name in RESULTS):
        with redirect_stdout(sys.stderr):
            if shortfall := fill_store(folder / STORE, order):
                raise TrainingError(f"{shortfall} Run it again to go on, or lower generate.count.")
    return settings.model_copy(update={"problems": settings.problems.model_copy(update={"train": folder / STORE})})
