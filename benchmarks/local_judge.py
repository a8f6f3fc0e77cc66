"""`python -m benchmarks.local_judge --against FOLDER` times a local judge here and in another checkout of the project.

Both are asked the quickstart's development problems, and a check on a right and a wrong reply to each of the
development notes. They take turns, each time in a fresh process with no cache, and loading is not timed.
"""

import argparse
import asyncio
import csv
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean, median

from tqdm import trange

ROOT = Path(__file__).parent.parent
RECIPES, COUNT = ROOT / "launch/recipes", 40


async def measure(model: str, bf16: bool) -> dict[str, list[float]]:
    """By kind of request, the seconds and the accuracy. It uses only names that the released judge has too."""
    from judge import Choice, Decision, JudgeSettings, open_judge

    rows = list(map(json.loads, (RECIPES / "quickstart/dev.jsonl").read_text().splitlines()))[:COUNT]
    typed = [(row["state"], Choice(**row["question"]), row["label"]) for row in rows]
    with (RECIPES / "notes/train.csv").open(newline="") as file:
        notes = list(csv.DictReader(file))[:COUNT]
    is_right = Decision(instructions="Does the reply answer the question correctly?")
    checks = [
        (f"{note['note']}\n\n{note['question']}\n\nReply: {source['answer']}", is_right, str(source is note).lower())
        for note, other in zip(notes, notes[::-1], strict=True)
        for source in (note, other)
    ]
    judge = open_judge(JudgeSettings(spec=f"local:{model}", **{"cpu_bf16": True} if bf16 else {}))
    await judge.ask("Warming up.", {"q": is_right})
    found = {}
    for kind, requests in (("typed", typed), ("checks", checks)):
        start = time.perf_counter()
        verdicts = await asyncio.gather(*(judge.ask(state, {"q": question}) for state, question, _ in requests))
        answers = [max(verdict.answers["q"].items(), key=lambda pair: pair[1])[0] for verdict in verdicts]
        accuracy = fmean(answer == label for answer, (*_, label) in zip(answers, requests, strict=True))
        found[kind] = [time.perf_counter() - start, accuracy]
    return found


def take_turn(model: str, folder: Path, precision: str) -> dict[str, list[float]]:
    command = [sys.executable, "-P", __file__, "--model", model, "--once", precision]
    return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(folder)}))


def describe(kind: str, turns: list[dict[str, list[float]]]) -> str:
    seconds, accuracies = zip(*(turn[kind] for turn in turns), strict=True)
    return f"{kind} {median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f}), {min(accuracies):.0%} right"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/flan-t5-base")
    parser.add_argument("--against", type=Path, help="the other checkout")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each, of which the median is shown")
    parser.add_argument("--once", choices=["fp32", "bf16"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.once:
        print(json.dumps(asyncio.run(measure(args.model, args.once == "bf16"))))
        return
    contenders = [(args.against, "fp32")] * bool(args.against) + [(ROOT, "fp32"), (ROOT, "bf16")]
    rounds = [[take_turn(args.model, *each) for each in contenders] for _ in trange(args.rounds, unit="round")]
    for (folder, precision), *turns in zip(contenders, *rounds, strict=True):
        print(f"{folder} in {precision}: {describe('typed', turns)}; {describe('checks', turns)}")


if __name__ == "__main__":
    main()
