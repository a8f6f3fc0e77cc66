"""`grpo problems select` and `pairs`, which sample a model."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from grpo.errors import SetupError
from launch.inputs.checks import stored_data
from launch.pipeline.mine import pairs, select
from launch.pipeline.resources import Resources, opened
from launch.pipeline.start import tell
from launch.pipeline.tasks import RunTask
from launch.settings.load import load_settings, parsed
from problems.io.files import check_output, write_problems


def run_select(args: Namespace) -> None:
    if not 0 <= args.low <= args.high <= 1:
        raise SetupError("--low and --high are shares from 0 to 1, and --low is the smaller")
    with _opened(args) as (run, task):
        kept, account = select(run, task, args.low, args.high)
    write_problems(args.out, kept, args.force)
    print(f"{args.out}: kept {len(kept)} of {len(task.data.train)}; dropped {account}")


def run_pairs(args: Namespace) -> None:
    with _opened(args) as (run, task):
        rows = pairs(run, task)
    write_problems(args.out, rows, args.force)
    flat = len(task.data.train) - len(rows)
    print(f"{args.out}: {len(rows)} pairs; in {flat} groups no passing reply was better than another")


@contextmanager
def _opened(args: Namespace) -> Iterator[tuple[Resources, RunTask]]:
    reward = load_settings(args.recipe, args.set).task(args.task).reward
    table, overrides = f"tasks.{args.task}." if args.task else "", parsed(args.set)
    overrides[f"{table}reward.exploration"] = 0  # A bonus for being rare says nothing about which reply is better.
    if args.samples:
        overrides[f"{table}train.num_generations"] = args.samples
    settings = load_settings(args.recipe, overrides)
    data = stored_data(settings)
    tell(*data.notes)
    inputs = {Path(args.recipe), *(path for path, _ in data.places.values())}
    check_output(args.out, inputs, args.force)  # Before sampling, which is slow
    if not data.tasks[args.task].typed and not reward.plain_weight:
        raise SetupError("there is no reward to tell replies apart by. Give reward.verifiers.")
    with opened(settings, data) as run:
        yield run, next(task for task in run.tasks if task.name == args.task)
