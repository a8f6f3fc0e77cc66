"""`train`, up to the training itself: every check that is free comes before anything that is paid for."""

import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from grpo.errors import TrainingError
from grpo.run.files import read_json
from grpo.run.folder import has_begun
from launch.pipeline.report import check_folder
from launch.prepare import costs
from launch.prepare.checks import STORE, load_data
from launch.prepare.data import Data, planned
from launch.prepare.preflight import sound_judges
from launch.settings.load import Overrides, load_settings
from launch.settings.schema import Settings
from problems.plain import typed
from problems.prepare.generate import GenerateSettings, fill_store


def train(recipe: str | Path, overrides: Overrides = (), out: str | Path | None = None) -> dict[str, Any]:
    """Trains or resumes a bundled recipe or a settings file. Returns what the run's eval.json holds."""
    return start(load_settings(recipe, overrides, out))


def start(settings: Settings) -> dict[str, Any]:
    if settings.table:
        tell(f"Reading {settings.problems.train}.")
    data, folder = load_data(settings), Path(settings.train.output_dir)
    _check_folders(settings)
    tell(*data.notes)
    if settings.table:
        tell(*data.sizes())
        settings = with_plan(settings, data)
    if costs.addresses(settings):
        tell(*costs.forecast(settings, data))
    costs.require(costs.keys(settings))
    # The folder of a run that has begun may prove to be another's, and nothing is written there until that is known.
    if os.environ.get("RANK", "0") == "0" and not has_begun(folder) and not (folder / "exact").exists():
        sound_judges(settings, data, folder)
    if settings.generate:
        settings = settings.with_problems(_generate(settings.generate, settings, data))
        data = load_data(settings)
        tell(*data.notes)

    from launch.pipeline.train import train_and_examine  # Only now torch, so that a mistake is reported at once.

    if settings.exact:
        first = settings.exact_stage()
        tell(f"First, exact groups, in {first.train.output_dir}.")
        train_and_examine(first, data, folder)
        tell("Now sampled groups.")
        settings = settings.sampled_stage()
    return train_and_examine(settings, data, folder)


def _check_folders(settings: Settings) -> None:
    for stage in (settings, settings.exact_stage()) if settings.exact else (settings,):
        check_folder(Path(stage.train.output_dir), bool(settings.table))


def with_plan(settings: Settings, data: Data) -> Settings:
    from grpo.model.processes import has_gpu
    from grpo.model.tokens import Tokenization
    from grpo_kernels.linear import HAS_BF16

    config, folder = settings.train, Path(settings.train.output_dir)
    text = Tokenization(config.model, config.chat_template_kwargs, config.trust_remote_code)
    bf16 = HAS_BF16 or has_gpu()
    if (folder / "metrics.jsonl").is_file():  # A run keeps its plan on another machine.
        bf16 = read_json(folder / "config.json", 1)["train"].get("cpu_bf16", False)
    settings, words = planned(settings, typed(data.pooled("train")), lambda reply: len(text.encode_reply(reply)), bf16)
    tell(words)
    return settings


def tell(*lines: str) -> None:
    """For the time before there are `Processes` to speak through."""
    if os.environ.get("RANK", "0") == "0":
        for line in lines:
            print(line, file=sys.stderr)


def _generate(order: GenerateSettings, settings: Settings, data: Data) -> Path:
    from launch.pipeline.rehearse import rehearse

    folder = Path(settings.train.output_dir)
    rehearse(settings, data, folder)  # A run that cannot start should not cost a store of problems.
    # Once training has begun the store is frozen, and with it the held-out fifth.
    if not has_begun(folder) and not (folder / "exact").exists():
        shortfall = fill_store(folder / STORE, order, partial(print, file=sys.stderr))
        if shortfall:
            raise TrainingError(f"{shortfall} Run it again to go on, or lower generate.count.")
    return folder / STORE


def dry_run(settings: Settings) -> Iterator[str]:
    """What `start` would say as it sets out, and then its checks. Nothing is written, sent or paid for."""
    data, folder = load_data(settings), Path(settings.train.output_dir)
    _check_folders(settings)
    if settings.generate and (folder / STORE).is_file() and has_begun(folder):
        data = load_data(settings := settings.with_problems(folder / STORE))
    settings = with_plan(settings, data) if settings.table else settings
    yield from (*data.notes, *data.sizes(), *costs.forecast(settings, data))
    costs.require(costs.keys(settings))

    from launch.pipeline.rehearse import rehearse

    if settings.exact:
        rehearse(settings.exact_stage(), data, folder)
        settings = settings.sampled_stage() if (folder / "exact" / "model").is_dir() else settings
    yield from rehearse(settings, data, folder, forecasts=True)
