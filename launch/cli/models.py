"""`grpo eval`, `compare`, `report` and `export`."""

import json
from argparse import Namespace
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

from evaluation import result
from evaluation.compare import compare
from evaluation.render.summary import comparison_summary, evaluation_summary
from grpo.errors import SetupError
from grpo.run.files import read_json, write_json
from launch.cli.given import judge_overrides
from launch.pipeline.evaluate import evaluate
from launch.pipeline.report import write_report


def run_eval(args: Namespace) -> None:
    check_replaceable(args.out, "rows")
    names = "url", "judge", "judge_url", "cache", "samples", "max_tokens", "fields", "wrong", "include_trained"
    found = evaluate(args.model, args.file, judge_overrides(args), **{name: getattr(args, name) for name in names})
    if args.out:
        write_json(args.out, found)
    without_rows = {key: value for key, value in found.items() if key != "rows"}
    print(json.dumps(without_rows) if args.json else evaluation_summary(found))


def run_compare(args: Namespace) -> None:
    base, *runs = map(_read_evaluation, (args.base, *args.new))
    # Two models may well give the same replies, but never with the same probabilities.
    if len({json.dumps(sorted(run["rows"], key=itemgetter("id"))) for run in runs}) < len(runs):
        raise SetupError("one evaluation is given twice, which is no replication")
    found = compare(base, runs, args.gain / 100)
    print(json.dumps(found) if args.json else comparison_summary(found))


def run_report(args: Namespace) -> None:
    print(write_report(args.run_folder))


def run_export(args: Namespace) -> None:
    from launch.export.model import export  # torch is slow to import.

    for folder in export(args.run_folder, args.out, args.improving, args.force, args.trust_remote_code):
        print(folder)


def check_replaceable(path: Path | None, key: str) -> None:
    """An output may replace an earlier one of its own kind, and nothing else."""
    if path and path.exists():
        with suppress(SetupError):
            if key in read_json(path, 1):
                return
        raise SetupError(f"{path} exists and holds something else. Choose another name.")


def _read_evaluation(path: Path) -> dict[str, Any]:
    path = path / "eval-after.json" if path.is_dir() else path
    found = read_json(path, result.VERSION)
    if "rows" not in found:
        raise SetupError(f"{path} is not from `grpo eval --out`, nor a run's eval-before.json or eval-after.json")
    if failed := found.get("failed"):
        raise SetupError(f"{path}: {failed} requests failed, and would count against the model. Score it again.")
    return found
