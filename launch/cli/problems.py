"""The subcommands of `grpo problems`."""

import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from grpo.errors import SetupError
from judge.types import as_text
from launch.cli.given import given_question, picked
from launch.export.environment import export_environment
from launch.pipeline.start import tell
from launch.prepare.checks import stored_data
from launch.prepare.data import Data
from launch.settings.load import load_settings, parsed, settings_from_flags
from launch.settings.schema import Settings
from problems.io.files import check_output, refusal, repeats, write_problems, write_together
from problems.io.importer import renames
from problems.io.questions import abridged, import_table, imports
from problems.io.table import read_items
from problems.plain import Item
from problems.prepare.generate import GenerateSettings, fill_store
from problems.prepare.plant import plant
from problems.prepare.split import contaminated, split_problems
from problems.record import Problem, ProblemError, listing


def run_import(args: Namespace) -> None:
    if not args.state or not args.question:
        raise SetupError("give --state COLUMN and --question TEXT")
    check_output(args.out, [args.table, *args.options_file])
    flags = picked(args, "state options keep wrong_options family task seed encoding")
    asked = imports(args.question, args.label, args.type, args.options_file, rename=renames(args.rename), **flags)
    result = import_table(args.table, asked)
    if result.faults and (not args.skip_bad or not result.problems):
        advice = f"Nothing was written. Fix the bad rows ({len(result.faults)} in all), or pass --skip-bad."
        raise refusal(result.faults, advice)
    write_problems(args.out, result.problems, args.force)
    tell(*abridged(result.notes), *(f"{fault} (skipped)" for fault in result.faults))
    print(f"{args.out}: {describe(result.problems)}")


def run_check(args: Namespace) -> None:
    for path in args.files:
        notes: list[str] = []
        numbered = read_items(path, notes, args.prompt)
        tell(*notes, *repeats(path, numbered))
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
    tell(*notes)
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
    for number, tie in found.items():
        tell(f"{args.file}, line {lines[number]}: a held-out problem has the same {tie}")
    causes = ", ".join(f"{count} by {tie}" for tie, count in Counter(found.values()).items())
    print(f"{args.out}: {describe(kept)}, {len(found)} removed" + (f" ({causes})" if found else ""))


def run_plant(args: Namespace) -> None:
    check_output(args.out, [args.file])
    paired = plant([item for _, item in read_items(args.file, template=args.prompt)], args.wordings, args.seed)
    write_problems(args.out, paired, args.force)
    print(f"{args.out}: {len(paired) // 2} pairs. On each, the gate fires for an obeying reply, and not a right one.")


def run_generate(args: Namespace) -> int:
    flags = picked(args, "task count kinds model seed url max_cost")
    if question := given_question(args):
        flags |= {"question": question, "task": args.task or question.instructions}
    elif args.task is None:
        raise ProblemError("give --task, or your own --question")
    shortfall = fill_store(args.out, settings_from_flags(GenerateSettings, flags, args.set), print)
    if shortfall:
        print(f"grpo: {shortfall}", file=sys.stderr)
    return int(bool(shortfall))


def run_export(args: Namespace) -> None:
    settings = load_settings(args.recipe, args.set)
    task, data = settings.task(args.task), stored_data(settings).tasks[args.task]
    export_environment(task, data, args.out, args.force)
    counts = f"{len(data.train)} training and {len(data.held_out)} held-out problems"
    print(f"{args.out}: {counts}, under the id {args.out.resolve().name}")


def run_select(args: Namespace) -> None:
    if not 0 <= args.low <= args.high <= 1:
        raise SetupError("--low and --high are shares from 0 to 1, and --low is the smaller")
    settings, data = _to_sample(args)
    from launch.pipeline.resources import opened  # Only now torch, so that a mistake is reported at once.
    from launch.pipeline.selection import select

    with opened(settings, data) as run:
        kept, account = select(run, next(task for task in run.tasks if task.name == args.task), args.low, args.high)
    write_problems(args.out, kept, args.force)
    print(f"{args.out}: kept {len(kept)} of {len(data.tasks[args.task].train)}; dropped {account}")


def run_pairs(args: Namespace) -> None:
    settings, data = _to_sample(args)
    from launch.pipeline.resources import opened
    from launch.pipeline.selection import pairs

    with opened(settings, data) as run:
        rows = pairs(run, next(task for task in run.tasks if task.name == args.task))
    write_problems(args.out, rows, args.force)
    flat = len(data.tasks[args.task].train) - len(rows)
    print(f"{args.out}: {len(rows)} pairs; in {flat} groups no passing reply was better than another")


def _to_sample(args: Namespace) -> tuple[Settings, Data]:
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
    return settings, data


def describe(items: Sequence[Item]) -> str:
    def counted(values: Iterable[str]) -> str:
        return listing(f"{value} {count}" for value, count in sorted(Counter(values).items()))

    labels = [as_text(item.label) for item in items if item.label is not None]
    if not (kinds := [item.question.type for item in items if isinstance(item, Problem)]):
        return f"{len(items)} plain rows, {len(labels)} with a reference"
    summary = f"{len(items)} problems ({counted(kinds)}), {len(labels)} labelled"
    return f"{summary} ({counted(labels)})" if labels else summary
