"""`train`, up to the training itself. `prepare` makes the checks that are free, before anything is loaded or paid for.

torch takes seconds to import, so it is imported only once those checks have passed.
"""

import math
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from grpo.config import Config
from grpo.errors import SetupError, TrainingError
from grpo.run.folder import RunFolder
from launch.pipeline.report import check_folder
from launch.prepare import costs
from launch.prepare.checks import load_data
from launch.prepare.data import Data, with_crossed
from launch.prepare.judges import ask_first_questions
from launch.prepare.plan import loss_type, most_seen, planned, planned_for_text, steps_ahead, suits_bf16, with_student
from launch.settings.load import Overrides, load_settings
from launch.settings.schema import Settings
from problems.prepare.generate import fill_store

GUARDS: dict[str, Any] = {"trust_region": 0.15, "stop_on_collapse": True}  # `Config` has them off, as TRL has neither.
CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def train(recipe: str | Path, overrides: Overrides = (), out: str | Path | None = None) -> dict[str, Any]:
    """Trains or resumes a bundled recipe or a settings file. Returns what the run's eval.json holds."""
    return start(load_settings(recipe, overrides, out))


def prepare(settings: Settings) -> tuple[Settings, Data, list[str]]:
    """The settings in full, their data, and an account of both for the user. Nothing is written or sent."""
    folder = RunFolder(settings.train.output_dir)
    first_stage = folder.exact_stage if settings.exact else folder.warm_up_stage if settings.free_text else None
    for stage in filter(None, (folder, first_stage)):
        check_folder(stage.path, bool(settings.table))
    if settings.generate and folder.has_begun_a_stage:  # Its problems are then fixed, and so is the held-out fifth.
        if not folder.generated.is_file():
            raise SetupError(f"{folder} holds a different run, with no {folder.generated.name}. Choose another folder.")
        settings = settings.with_problems(folder.generated)
    if settings.table or settings.free_text:
        tell(f"Reading {settings.problems.train}.")
    data = load_data(settings)
    settings, data, plan = fitted_to_table(with_defaults(settings), data)
    return settings, data, [*data.notes, *data.sizes(), *plan, *costs.forecast(settings, data)]


def start(settings: Settings) -> dict[str, Any]:
    settings, data, account = prepare(settings)
    tell(*account)
    costs.require(costs.keys(settings))
    folder = RunFolder(settings.train.output_dir)
    # The folder of a run that has begun may prove to be another's, and nothing is written there until that is known.
    if _is_main() and not folder.has_begun_a_stage:
        ask_first_questions(settings, data, folder)

    from launch.pipeline.dry_run import check_run
    from launch.pipeline.train import train_and_examine, try_and_warm_up

    if settings.generate and not settings.problems.train:
        check_run(settings, data, folder)  # A run that cannot start should not cost a file of problems.
        if shortfall := fill_store(folder.generated, settings.generate, partial(print, file=sys.stderr)):
            raise TrainingError(f"{shortfall} Run it again to go on, or lower generate.count.")
        settings = settings.with_problems(folder.generated)
        data = load_data(settings)
        tell(*data.notes)
    if settings.exact:
        tell(f"First, exact groups, in {folder.exact_stage}.")
        train_and_examine(exact_stage(settings), data, folder)
        tell("Now sampled groups.")
        settings = settings.sampled_stage()
    if settings.free_text:
        settings, data = try_and_warm_up(settings, data)
    return train_and_examine(settings, data, folder)


def dry_run(settings: Settings) -> Iterator[str]:
    """What `start` would say, and an estimate of memory. It makes every check that needs no weights and no answer."""
    settings, data, account = prepare(settings)
    yield from account
    costs.require(costs.keys(settings))

    from launch.pipeline.dry_run import check_run

    folder = RunFolder(settings.train.output_dir)
    if settings.exact:
        check_run(exact_stage(settings), data, folder)
        settings = settings.sampled_stage() if folder.exact_stage.model.is_dir() else settings
    if settings.free_text and folder.warm_up_stage.model.is_dir():
        settings, data = settings.after_warm_up(), replace(data, tasks={"": replace(data.tasks[""], answers=[])})
    yield from check_run(settings, data, folder)


def with_defaults(settings: Settings) -> Settings:
    """With what `grpo train` turns on and `Config` does not, unless it is set. A run that has begun keeps its own."""
    samples = any(settings.objective_of(task) not in ("exact", "sft") for task in settings.all_tasks.values())
    defaults: dict[str, Any] = {"steps_ahead": steps_ahead(settings) if settings.table else 0} | (
        GUARDS if samples else {}
    )
    defaults["loss_type"] = loss_type(settings)
    if begun := RunFolder(settings.train.output_dir).begun_with:
        defaults = {key: getattr(Config(**begun["train"]), key) for key in (*defaults, *GUARDS)}
    return settings.unless_given(**defaults)


def exact_stage(settings: Settings) -> Settings:
    """The first of two stages. It keeps a service ahead, unless [exact] says otherwise or it began otherwise."""
    stage = settings.exact_stage()
    begun = RunFolder(stage.train.output_dir).begun_with
    ahead = Config(**begun["train"]).steps_ahead if begun else steps_ahead(stage)
    return stage.with_train(steps_ahead=settings.exact.get("steps_ahead", ahead))


def fitted_to_table(settings: Settings, data: Data, remote: bool = False) -> tuple[Settings, Data, list[str]]:
    """A run from a table takes its student, batch, steps and rate from its rows. Also returns those in words.

    A `remote` run will have a GPU, whatever this machine has.
    """
    if not (settings.table or settings.free_text):
        return settings, data, []
    from grpo.model.load import load_text
    from grpo.model.processes import has_gpu
    from grpo_kernels.linear import HAS_BF16

    task, folder, on_gpu = data.tasks[""], RunFolder(settings.train.output_dir), remote or has_gpu()
    begun = (folder.begun_with or folder.warm_up_stage.begun_with or folder.exact_stage.begun_with).get("train", {})
    bf16 = (HAS_BF16 or on_gpu) and suits_bf16(settings, task)
    # A run that has begun keeps its precision, even on another machine.
    settings = settings.unless_given(cpu_bf16=begun.get("cpu_bf16", False) if begun else bf16)
    settings, student = with_student(settings, task, begun.get("model"), math.inf if on_gpu else _memory())
    if task.crosses:
        data = with_crossed(data, settings.train.seed, most_seen(settings, task))
    text = load_text(settings.train)

    def tokens_in(reply: str) -> int:
        return len(text.encode_reply(reply))

    if settings.free_text:
        settings, words = planned_for_text(settings, task, tokens_in)
    else:
        settings, words = planned(settings, data.tasks[""], tokens_in, begun.get("max_completion_length"))
    k = settings.train.steps_ahead * settings.train.updates_per_round
    return settings, data, [*student, f"{words} The judge is kept {k} steps ahead of the updates." if k else words]


def _memory() -> int:
    """In bytes. Inside a container, the system still reports the whole machine's."""
    limits = [path.read_text().strip() for path in CONTAINER_LIMITS if path.is_file()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit != "max")])


def tell(*lines: str) -> None:
    """For the time before there are `Processes` to speak through."""
    for line in lines if _is_main() else ():
        print(line, file=sys.stderr)


def _is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"
