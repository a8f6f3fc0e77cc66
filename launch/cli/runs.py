"""The commands that make a run or take one: `grpo train`, `init`, `eval`, `compare`, `report` and `export`."""

import json
import os
from argparse import Namespace
from operator import itemgetter
from pathlib import Path
from typing import Any

from evaluation import result
from evaluation.compare import compare
from evaluation.render.summary import closing_summary, comparison_summary, evaluation_summary
from grpo.errors import SetupError
from grpo.run.files import read_json
from judge.meter import Usage
from launch.cli.given import judge_overrides, picked, result_file
from launch.pipeline.evaluate import evaluate
from launch.pipeline.report import write_report
from launch.pipeline.start import dry_run, start
from launch.settings import RECIPES
from launch.settings.load import load_settings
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
    found, folder = start(settings), Path(settings.train.output_dir)
    if os.environ.get("RANK", "0") == "0":
        before, after = (read_json(folder / f"eval-{when}.json", result.VERSION) for when in ("before", "after"))
        print(closing_summary(found, result.outcomes_of(before), result.outcomes_of(after)))
        if found["judge"]["usage"]["requests"]:
            print(f"The judge: {Usage(**found['judge']['usage'])}.")
        print(f"The model is in {folder / 'model'}, and the report is {folder / 'report.html'}.")


def _table_overrides(args: Namespace) -> dict[str, Any]:
    """The flags that were given, as the settings that they stand for."""
    table = picked(args, "state question label type options options_file keep family encoding skip_bad")
    table["rename"] = renames(args.rename)
    given = {f"table.{name}": value for name, value in table.items() if value or value == ""}
    source = Path(args.recipe)
    is_table = (source.suffix.lower() in SUFFIXES or args.recipe.startswith(HUB)) and not holds_problems(source)
    if (is_table or (given and not args.recipe.endswith(".toml"))) and not (args.state and args.question):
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


def run_eval(args: Namespace) -> None:
    flags = picked(args, "url judge judge_url cache samples max_tokens fields wrong include_trained")
    with result_file(args.out, {"set", "settings", "overall", "rows"}) as found:
        found |= evaluate(args.model, args.file, judge_overrides(args), **flags)
    without_rows = {key: value for key, value in found.items() if key != "rows"}
    print(json.dumps(without_rows) if args.json else evaluation_summary(found))


def run_compare(args: Namespace) -> None:
    base, *runs = map(_read_evaluation, (args.base, *args.new))
    # Two models may well give the same replies, but never with the same probabilities.
    if len({json.dumps(sorted(run["rows"], key=itemgetter("id"))) for run in runs}) < len(runs):
        raise SetupError("one evaluation is given twice, which is no replication")
    found = compare(base, runs, args.gain / 100)
    print(json.dumps(found) if args.json else comparison_summary(found))


def _read_evaluation(path: Path) -> dict[str, Any]:
    path = path / "eval-after.json" if path.is_dir() else path
    found = read_json(path, result.VERSION)
    if "rows" not in found:
        raise SetupError(f"{path} is not from `grpo eval --out`, nor a run's eval-before.json or eval-after.json")
    if failed := found.get("failed"):
        raise SetupError(f"{path}: {failed} requests failed, and would count against the model. Score it again.")
    return found


def run_report(args: Namespace) -> None:
    print(write_report(args.run_folder))


def run_export(args: Namespace) -> None:
    from launch.export.model import export  # torch is slow to import.

    for folder in export(args.run_folder, args.out, args.improving, args.force, args.trust_remote_code):
        print(folder)
