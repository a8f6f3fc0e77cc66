"""`grpo eval` and `grpo compare`."""

import asyncio
import json
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, replace
from operator import itemgetter
from pathlib import Path
from typing import Any

from evaluation import result
from evaluation.compare import compare
from evaluation.heldout import Generated, Outcome, outcome_of
from evaluation.summary import comparison_summary, evaluation_summary
from grpo.errors import SetupError
from grpo.files import read_json, write_json
from judge.meter import Meter
from judge.settings import JudgeSettings
from judge.specs import open_judge
from judge.types import JudgeUnusable, Value, all_of
from launch import subjects
from launch.ask import answers_to_all
from launch.data import typed
from launch.settings import recipe_names, settings_from_flags
from problems.files import distinct, repeats
from problems.record import Problem
from problems.sources import read_items

MAX_TOKENS = 96


def run_eval(args: Namespace) -> None:
    check_replaceable(args.out, "rows")
    if args.file.suffix == ".toml" or (str(args.file) in recipe_names() and not args.file.is_file()):
        if args.url or args.judge or args.judge_url or args.cache or args.samples or args.fields or args.max_tokens:
            raise SetupError("with a recipe or settings file, only --set, --out and --json apply")
        from launch.rehearse import evaluate_on

        found = evaluate_on(str(args.file), args.set, args.model)
    else:
        args.max_tokens = args.max_tokens or MAX_TOKENS
        found = asyncio.run(_evaluate(args, _problems(args)))
    if args.out:
        write_json(args.out, found)
    print(json.dumps({k: v for k, v in found.items() if k != "rows"}) if args.json else evaluation_summary(found))


def _problems(args: Namespace) -> list[Problem]:
    repeats(args.file, numbered := read_items(args.file))
    if not (problems := typed(distinct([item for _, item in numbered]))):
        raise SetupError(f"{args.file} has plain rows. Give the settings file that names their verifiers instead.")
    if not args.judge and (args.judge_url or args.cache):
        raise SetupError("--judge-url and --cache go with --judge")
    if not args.judge and all(problem.label is None for problem in problems):
        raise SetupError(f"{args.file} has no labels, so give a --judge to measure agreement with")
    return problems


def run_compare(args: Namespace) -> None:
    paths = [path / "eval-after.json" if path.is_dir() else path for path in (args.base, *args.new)]
    base, *runs = map(_read, paths)
    # Two models may well give the same replies, but never with the same probabilities.
    if len({json.dumps(sorted(run["rows"], key=itemgetter("id"))) for run in runs}) < len(runs):
        raise SetupError("one evaluation is given twice, which is no replication")
    found = compare(base, runs, args.gain / 100)
    print(json.dumps(found) if args.json else comparison_summary(found))


def check_replaceable(path: Path | None, key: str) -> None:
    """An output may replace an earlier one of its own kind, and nothing else."""
    if path and path.exists():
        try:
            if key in read_json(path, 1):
                return
        except SetupError:
            pass
        raise SetupError(f"{path} exists and holds something else. Choose another name.")


def _read(path: Path) -> dict[str, Any]:
    if "rows" not in (found := read_json(path, result.VERSION)):
        raise SetupError(f"{path} is not from `grpo eval --out`, nor a run's eval-before.json or eval-after.json")
    if found.get("failed"):
        raise SetupError(
            f"{path}: {found['failed']} requests failed, and would count against the model. Score it again."
        )
    return found


async def _evaluate(args: Namespace, problems: list[Problem]) -> dict[str, Any]:
    meter, judge_meter, judge = Meter(), Meter(), None
    if args.judge:
        flags = {"spec": args.judge, "url": args.judge_url, "cache": args.cache}
        judge = open_judge(settings_from_flags(JudgeSettings, flags, args.set), judge_meter)
    subject = _open(args, meter)
    try:
        judged = await answers_to_all(judge, problems) if judge else [None] * len(problems)
        print(f"Scoring {len(problems)} problems.", file=sys.stderr)
        start = time.perf_counter()
        replies = await subject.replies(problems)
        seconds = time.perf_counter() - start
        if not any(replies):
            raise JudgeUnusable(f"{args.model} answered none of the problems. `grpo judge ask` shows why.")
        outcomes = await _outcomes(subject, problems, replies, judged, args.samples)
    finally:
        await all_of(own.close() for own in (subject, judge) if own)
    settings = result.scoring_settings(subject.fields, args.max_tokens, judge.name if judge else None)
    speed = {"seconds_a_problem": seconds / len(problems), "failed": replies.count(None)}
    costs = {"usage": asdict(meter.total()), "judge_usage": asdict(judge_meter.total())}
    return speed | costs | result.stored(args.model, problems, outcomes, settings)


def _open(args: Namespace, meter: Meter) -> subjects.Subject:
    if not args.model.startswith(subjects.SPECS):
        if args.url:
            raise SetupError("--url is for chat:MODEL or systemone:MODEL. The judge's address is --judge-url.")
        return subjects.LocalModel(args.model, args.fields, args.max_tokens)
    settings = settings_from_flags(JudgeSettings, {"spec": args.model, "url": args.url}, args.set)
    if args.model.startswith("chat:"):
        return subjects.ChatEndpoint(settings, meter, args.fields or (), args.max_tokens)
    if args.samples or args.fields:
        raise SetupError(f"{args.model} writes no text, so --samples and --fields do not apply")
    return subjects.TypedEndpoint(settings, meter)


async def _outcomes(
    subject: subjects.Subject,
    problems: list[Problem],
    replies: list[Generated | None],
    judged: Sequence[Value | None],
    count: int,
) -> list[Outcome]:
    def read(problem: Problem, reply: Generated | None, verdict: Value | None = None) -> Outcome:
        return outcome_of(problem, reply or Generated("", False), verdict, subject.fields)

    choices = [problem for problem in problems if problem.question.type == "choice"]
    turned = {p.id: read(p, own).answer for p, own in zip(choices, await subject.replies(choices, True), strict=True)}
    spreads = await all_of(map(subject.probabilities, problems))
    samples = await subject.samples(problems, count) if count else [[]] * len(problems)
    outcomes = []
    for problem, reply, verdict, spread, sampled in zip(problems, replies, judged, spreads, samples, strict=True):
        outcome = read(problem, reply, verdict)
        flipped = None if None in (outcome.answer, turned.get(problem.id)) else outcome.answer != turned[problem.id]
        answers = [read(problem, own).answer for own in sampled]
        outcomes.append(replace(outcome, probabilities=spread, flipped=flipped, sampled=answers))
    return outcomes
