"""`grpo eval`, `compare`, `report` and `export`."""

import json
from argparse import Namespace
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

from evaluation import result
from evaluation.compare import compare
from evaluation.render.summary import comparison_summary, evaluation_summary, thresholds_summary
from grpo.errors import SetupError
from grpo.run.files import read_json, write_json
from judge.meter import Usage
from launch.cli.given import given_question, judge_overrides
from launch.deploy.predict import predict
from launch.pipeline.evaluate import evaluate
from launch.pipeline.report import write_report
from problems.record import listing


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


# `grpo predict`.

PASSED_ON = "state", "probabilities", "encoding", "force", "fallback", "agreement", "calibration", "escalated"


def run_predict(args: Namespace) -> None:
    flags = {name: getattr(args, name) for name in (*PASSED_ON, "url", "cache")}
    found = predict(args.model, args.table, args.out, judge_overrides(args), question=given_question(args), **flags)
    print(f"{found['out']}: {found['rows']:,} rows, with the new columns {listing(found['columns'], 4)}.")
    speed = f"{found['computed']:,} computed now, in {found['seconds']:.1f} s"
    print(f"Empty rows: {found['empty']:,}. Distinct answers: {found['distinct']:,}, of which {speed}.")
    if found["too_long"]:
        print(f"Warning: {found['too_long']:,} answers are empty, as their rows are too long for the student.")
    if "cascade" in found:
        print(*_cascade_summary(found["cascade"], str(args.table)), sep="\n")


def _cascade_summary(found: dict[str, Any], table: str) -> list[str]:
    source = None if found["calibrated_on"] == table else found["calibrated_on"]
    lines = thresholds_summary(found["thresholds"], found["target"], source)
    lines.append(
        f"Escalated to the judge: {found['escalated']:.1%}. Net of the sample, it was spared {found['spared']:,}."
    )
    if found["usage"]["requests"]:
        lines.append(f"The judge, with the threshold's rows: {Usage(**found['usage'])}.")
    if found["saved"] is None:
        lines.append("Money saved: unknown, as every answer was free, cached or unpriced.")
    else:
        lines.append(f"Money saved against asking the judge about every row: about ${found['saved']:.4f}.")
    if found["judge_failed"]:
        failed = f"{found['judge_failed']:,} answers are empty, as the student was unsure and the judge failed"
        lines.append(f"Warning: {failed} ({found['judge_error']}). Run it again with --force to ask about those.")
    if found["escalated"]:
        lines.append(f"The judge's answers are in {found['escalated_to']}, ready for `grpo train`.")
    return lines
