"""`grpo predict`."""

from argparse import Namespace
from typing import Any

from evaluation.render.cascade import thresholds_summary
from judge.meter import Usage
from launch.cli.given import given_question, judge_overrides
from launch.deploy.predict import predict
from problems.record import listing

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
