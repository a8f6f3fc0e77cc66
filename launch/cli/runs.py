"""The commands that make a run or take one: `grpo train`, `init`, `eval`, `compare`, `report` and `export`."""

import json
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from evaluation import result
from evaluation.compare import compare
from evaluation.ranking import by_settings, check_same_checks, rank
from evaluation.render.comparison import comparison_summary, ranking_summary
from evaluation.render.summary import closing_summary, evaluation_summary
from evaluation.text import compare_by_judge
from grpo.errors import SetupError
from judge.meter import Usage
from launch.cli.given import judge_overrides, picked, result_file, with_judge
from launch.pipeline.entries import read_entries
from launch.pipeline.evaluate import evaluate
from launch.pipeline.report import read_run, write_report
from launch.pipeline.start import dry_run, start, tell
from launch.settings import RECIPES
from launch.settings.load import FREE_TEXT, keys_in, load_settings, parsed
from problems.io.files import holds_problems
from problems.io.formats import HUB
from problems.io.importer import renames
from problems.io.table import SUFFIXES


def run_train(args: Namespace) -> None:
    flags = {"judge.spec": args.judge, "judge.url": args.url, "problems.eval": args.eval}
    flags |= {"free_text.second_judge.spec": args.second_judge, "free_text.second_judge.url": args.second_url}
    given = {key: value for key, value in flags.items() if value} | _free_text_overrides(args)
    given |= {"free_text.warm_up": False} if args.no_warm_up else {}
    is_free_text = not args.state and any(map(FREE_TEXT.match, [*given, *parsed(args.set)]))
    is_free_text |= any(key.startswith("free_text.") for key in keys_in(args.recipe))
    given |= _prompts_overrides(args) if is_free_text else _table_overrides(args)
    settings = load_settings(args.recipe, given | judge_overrides(args), args.out)
    if args.dry_run:
        for line in dry_run(settings):
            print(line, flush=True)
        return print("No fault found.")
    found, folder = start(settings), Path(settings.train.output_dir)
    if os.environ.get("RANK", "0") == "0":
        print(closing_summary(found, result.outcomes_by_model(read_run(folder))))
        if found["judge"]["usage"]["requests"]:
            print(f"The judge: {Usage(**found['judge']['usage'])}.")
        print(f"The model is in {folder / 'model'}, and the report is {folder / 'report.html'}.")


def _free_text_overrides(args: Namespace) -> dict[str, Any]:
    """The flags that were given, as the settings that they stand for. So are the next two."""
    flags = {"problems.prompt": args.prompt, "reward.checks": args.check or None, "reward.compare": args.compare}
    flags |= {"reward.rubric": args.rubric, "free_text.reference": args.reference}
    flags |= {"free_text.max_words": args.max_words}
    return {key: value for key, value in flags.items() if value is not None}


def _prompts_overrides(args: Namespace) -> dict[str, Any]:
    typed_flags = picked(args, "question type options options_file keep rename")
    if name := next((name for name, value in typed_flags.items() if value), None):
        raise SetupError(f"--{name.replace('_', '-')} is for typed questions, which need --state and take no --prompt")
    if len(args.label) > 1:
        raise SetupError("free text takes one --label")
    flags = picked(args, "family encoding skip_bad") | {"label": next(iter(args.label), None)}
    return {f"free_text.{name}": value for name, value in flags.items() if value}


def _table_overrides(args: Namespace) -> dict[str, Any]:
    if args.prompt:
        raise SetupError("give --state for a typed question, or --prompt for free text, and not both")
    table = picked(args, "state question label type options options_file keep family encoding skip_bad")
    table["rename"] = renames(args.rename)
    given = {f"table.{name}": value for name, value in table.items() if value or value == ""}
    source = Path(args.recipe)
    is_table = (source.suffix.lower() in SUFFIXES or args.recipe.startswith(HUB)) and not holds_problems(source)
    if (is_table or (given and not args.recipe.endswith(".toml"))) and not (args.state and args.question):
        raise SetupError("to train on a table, give --state COLUMN and --question TEXT, or for free text, --prompt")
    if (args.url or args.guidelines or args.examples) and is_table and not args.judge:
        raise SetupError("--url, --guidelines and --examples go with --judge")
    return given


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
        given = _free_text_overrides(args) | ({"free_text.label": args.label} if args.label else {})
        found |= evaluate(args.model, args.file, given | judge_overrides(args), **flags)
    without_rows = {key: value for key, value in found.items() if key != "rows"}
    print(json.dumps(without_rows) if args.json else evaluation_summary(found))


def run_compare(args: Namespace) -> None:
    if args.compare and not args.judge:
        raise SetupError("--compare is a question for a judge, so give --judge as well")
    base, *runs = entries = read_entries([args.base, *args.new])
    has_other_rows = base.settings and runs[0].settings and base.evaluation["set"] != runs[0].evaluation["set"]
    is_ranking = len(by_settings(runs)) > 1 or (has_other_rows and base.settings != runs[0].settings)
    compared = entries if is_ranking else runs
    if len({entry.identity for entry in compared}) < len(compared):
        raise SetupError("one evaluation is given twice, which is no replication")
    if is_ranking:
        if args.judge:
            raise SetupError("--judge compares one training with a baseline, and these runs have different settings")
        found = rank(entries)
        return print(json.dumps(found) if args.json else ranking_summary(found))

    check_same_checks(entries)
    if len(runs) > 1 and not runs[0].settings:
        tell("Warning: the runs behind these evaluations cannot be found, so they are taken to differ only in seed.")
    old, news = base.evaluation, [run.evaluation for run in runs]
    found = compare(old, news, args.gain / 100)
    if args.judge:
        if "free_text" not in old["settings"]:
            raise SetupError("--judge chooses between replies of free text, which these evaluations do not hold")
        found["preferences"] = with_judge(args, lambda judge: compare_by_judge(judge, args.compare, old, news))
    print(json.dumps(found) if args.json else comparison_summary(found))


def run_report(args: Namespace) -> None:
    print(write_report(args.run_folder))


def run_export(args: Namespace) -> None:
    from launch.export.model import export  # torch is slow to import.

    for folder in export(args.run_folder, args.out, args.improving, args.force, args.trust_remote_code):
        print(folder)
