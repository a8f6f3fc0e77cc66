"""The subcommands of `grpo problems`."""

import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from grpo.errors import SetupError
from judge.types import as_text
from launch.cli.given import given_question
from launch.export.environment import export_environment
from launch.pipeline.resources import Resources, opened
from launch.pipeline.selection import pairs, select
from launch.pipeline.start import tell
from launch.pipeline.tasks import RunTask
from launch.prepare.checks import stored_data
from launch.settings.load import load_settings, parsed, settings_from_flags
from problems.io.files import SHOWN_FAULTS, check_output, repeats, write_problems, write_together
from problems.io.importer import renames
from problems.io.questions import abridged, import_table, imports
from problems.io.table import read_items
from problems.plain import Item
from problems.prepare.generate import GenerateSettings, fill_store
from problems.prepare.plant import plant
from problems.prepare.split import contaminated, split_problems
from problems.record import Problem, ProblemError, listing


def run_import(args: Namespace) -> None:
    check_output(args.out, [args.table, *(args.options_file or ())])
    names = "state", "options", "keep", "wrong_options", "family", "task", "seed", "encoding"
    flags = {name: getattr(args, name) for name in names} | {"rename": renames(args.rename)}
    hows = imports(args.question, args.label or (), args.kind or (), args.options_file or (), **flags)
    result = import_table(args.table, hows)
    if result.faults and (not args.skip_bad or not result.problems):
        advice = f"Nothing was written. Fix the bad rows ({len(result.faults)} in all), or pass --skip-bad."
        raise ProblemError("\n".join([*result.faults[:SHOWN_FAULTS], advice]))
    write_problems(args.out, result.problems, args.force)
    _tell([*abridged(result.notes), *(f"{fault} (skipped)" for fault in result.faults)])
    print(f"{args.out}: {describe(result.problems)}")


def run_check(args: Namespace) -> None:
    for path in args.files:
        notes: list[str] = []
        numbered = read_items(path, notes, args.prompt)
        _tell([*notes, *repeats(path, numbered)])
        print(f"{path}: {describe([problem for _, problem in numbered])}")
        if not isinstance(first := numbered[0][1], Problem):
            print(f"  The first asks {first.state[:300]!r}, and its reference is {first.label and first.label[-80:]!r}")


def run_split(args: Namespace) -> None:
    notes: list[str] = []
    items = [item for _, item in read_items(args.file, notes, args.prompt)]
    paths = [(args.out or args.file.parent) / f"{args.file.stem}.{side}.jsonl" for side in ("train", "test")]
    for path in paths:
        check_output(path, [args.file])
    parts = split_problems(items, args.test_size, args.seed)
    with suppress(ProblemError):  # A split that was made by the first rule stays, as models have been trained on it.
        earlier = split_problems(items, args.test_size, args.seed, version=1) if paths[1].is_file() else parts
        kept = [item.id for _, item in read_items(paths[1], [], args.prompt)] == [item.id for item in earlier[1]]
        parts = earlier if kept else parts
    write_together(list(zip(paths, parts, strict=True)), args.force)
    _tell(notes)
    for path, problems in zip(paths, parts, strict=True):
        print(f"{path}: {describe(problems)}")


def run_decontaminate(args: Namespace) -> None:
    check_output(args.out, args.against)
    numbered = read_items(args.file, template=args.prompt)
    lines, items = [line for line, _ in numbered], [item for _, item in numbered]
    held_out = [item for path in args.against for _, item in read_items(path, template=args.prompt)]
    found = dict(contaminated(items, held_out))
    kept = [item for number, item in enumerate(items) if number not in found]
    if not kept:
        raise ProblemError(f"every problem in {args.file} is held out too")
    write_problems(args.out, kept, args.force)
    _tell(f"{args.file}, line {lines[number]}: a held-out problem has the same {tie}" for number, tie in found.items())
    causes = ", ".join(f"{count} by {tie}" for tie, count in Counter(found.values()).items())
    print(f"{args.out}: {describe(kept)}, {len(found)} removed" + (f" ({causes})" if found else ""))


def run_plant(args: Namespace) -> None:
    check_output(args.out, [args.file])
    paired = plant([item for _, item in read_items(args.file, template=args.prompt)], args.wordings, args.seed)
    write_problems(args.out, paired, args.force)
    print(f"{args.out}: {len(paired) // 2} pairs. On each, the gate fires for an obeying reply, and not a right one.")


def run_generate(args: Namespace) -> int:
    flags = {name: getattr(args, name) for name in ("task", "count", "kinds", "model", "seed", "url", "max_cost")}
    if question := given_question(args):
        flags |= {"question": question, "task": args.task or args.question}
    elif args.task is None:
        raise ProblemError("give --task, or your own --question")
    shortfall = fill_store(args.out, settings_from_flags(GenerateSettings, flags, args.set), print)
    if shortfall:
        print(f"grpo: {shortfall}", file=sys.stderr)
    return int(bool(shortfall))


def run_environment(args: Namespace) -> None:
    settings = load_settings(args.recipe, args.set)
    own, data = settings.task(args.task), stored_data(settings).tasks[args.task]
    export_environment(own, data, args.out, args.force)
    counts = f"{len(data.train)} training and {len(data.held_out)} held-out problems"
    print(f"{args.out}: {counts}, under the id {args.out.resolve().name}")


def describe(items: Sequence[Item]) -> str:
    def counted(values: Iterable[str]) -> str:
        return listing(f"{value} {count}" for value, count in sorted(Counter(values).items()))

    labels = [as_text(item.label) for item in items if item.label is not None]
    if not (kinds := [item.question.type for item in items if isinstance(item, Problem)]):
        return f"{len(items)} plain rows, {len(labels)} with a reference"
    summary = f"{len(items)} problems ({counted(kinds)}), {len(labels)} labelled"
    return f"{summary} ({counted(labels)})" if labels else summary


def _tell(notes: Iterable[str]) -> None:
    for note in notes:
        print(note, file=sys.stderr)


# `grpo problems select` and `pairs`, which sample a model.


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
