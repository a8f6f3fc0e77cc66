"""`grpo train` and `grpo init`."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from evaluation.render.summary import closing_summary
from evaluation.result import outcomes_of
from grpo.errors import SetupError
from grpo.run.files import read_json
from judge.meter import Usage
from launch.cli.given import judge_overrides
from launch.pipeline.start import dry_run, start
from launch.settings.load import load_settings
from launch.settings.recipes import RECIPES
from problems.io.files import holds_problems
from problems.io.formats import HUB
from problems.io.importer import renames
from problems.io.table import SUFFIXES


def run_train(args: Namespace) -> None:
    settings = load_settings(args.recipe, _table_overrides(args) | judge_overrides(args), args.out)
    if args.dry_run:
        for line in dry_run(settings):
            print(line, flush=True)
        return print("No fault found.")
    result, folder = start(settings), Path(settings.train.output_dir)
    if os.environ.get("RANK", "0") == "0":
        before, after = (outcomes_of(read_json(folder / f"eval-{when}.json", 1)) for when in ("before", "after"))
        print(closing_summary(result, before, after))
        if result["judge"]["usage"]["requests"]:
            print(f"The judge: {Usage(**result['judge']['usage'])}.")
        print(f"The model is in {folder / 'model'}, and the report is {folder / 'report.html'}.")


def _table_overrides(args: Namespace) -> dict[str, Any]:
    """The flags that were given, as the settings that they stand for."""
    names = "state", "question", "label", "options", "options_file", "keep", "family", "encoding", "skip_bad"
    table = {name: getattr(args, name) for name in names} | {"type": args.kind, "rename": renames(args.rename)}
    given = {f"table.{name}": value for name, value in table.items() if value or value == ""}
    source = Path(args.recipe)
    is_table = (source.suffix.lower() in SUFFIXES or args.recipe.startswith(HUB)) and not holds_problems(source)
    if (is_table or (given and not args.recipe.endswith(".toml"))) and not (args.state and args.question is not None):
        raise SetupError("to train on a table, give --state COLUMN and --question TEXT")
    if (args.url or args.guidelines or args.examples) and is_table and not args.judge:
        raise SetupError("--url, --guidelines and --examples go with --judge")
    others = {"judge.spec": args.judge, "judge.url": args.url, "problems.eval": args.eval}
    return given | {key: value for key, value in others.items() if value}


def run_init(args: Namespace) -> None:
    template = RECIPES / "init" / ("plain.toml" if args.plain else "typed.toml")
    try:
        with args.file.open("xb") as file:
            file.write(template.read_bytes())
    except OSError as error:
        raise SetupError(f"cannot write {args.file}: {error.strerror}. Choose another name.") from error
    print(f"Wrote {args.file}. Point it at your problems, then run: grpo train {args.file}")
