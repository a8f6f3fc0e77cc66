"""Trying a model on a run's settings without training it: `grpo problems select` and `pairs`, and `grpo eval`."""

import json
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import StatisticsError, correlation, fmean
from typing import Any

import transformers
from tqdm import tqdm

from evaluation import result
from evaluation.heldout import MEASURES
from grpo.errors import SetupError
from grpo.group import Group, Sample
from grpo.objectives import preference
from grpo.policy import Policy
from grpo.processes import Processes
from grpo.rewards import completion
from grpo.text import Text
from judge.specs import open_judge
from launch.course import Course, Exam
from launch.data import Data, load_data
from launch.judging import wait
from launch.lengths import check_lengths
from launch.settings import Settings, load_settings
from launch.trained import trained_folder
from problems.files import write_problems
from problems.plain import PlainRow

PROMPTS_AT_ONCE = 16
FOLLOWS = 0.7  # The correlation within groups at which a reward is said to follow something


def run_select(args: Namespace) -> None:
    if not 0 <= args.low <= args.high <= 1:
        raise SetupError("--low and --high are shares from 0 to 1, and --low is the smaller")
    with _sampling(args) as (course, groups, processes):
        items = course.data.train
        judged = [None] * len(items)
        if any(item.label is None for item in items):
            judged = course.judge_answers(items, processes, "training")  # type: ignore[assignment]
    kept, dropped = [], Counter[str]()
    for item, group, verdict in zip(items, groups, judged, strict=True):
        outcomes = [course.outcome(item, sample, verdict) for sample in group.samples]
        measure = MEASURES["agreement" if item.label is None and course.judged else "accuracy"]
        marks = [mark for mark in map(measure, outcomes) if mark is not None]
        if marks and args.low <= fmean(marks) <= args.high:
            kept.append(item)
        else:
            dropped["unscored" if not marks else "too hard" if fmean(marks) < args.low else "too easy"] += 1
    for warning in shortcuts(groups):
        print(f"Warning: {warning}", file=sys.stderr)
    report = ", ".join(f"{dropped[cause]} {cause}" for cause in ("too easy", "too hard", "unscored"))
    if not kept:
        raise SetupError(f"no prompt is solved {args.low:.0%} to {args.high:.0%} of the time: {report}")
    write_problems(args.out, kept, overwrite=True)
    print(f"{args.out}: kept {len(kept)} of {len(items)}; dropped {report}")


def run_pairs(args: Namespace) -> None:
    rows = []
    with _sampling(args, tools=False) as (course, groups, _):
        for item, group in zip(course.data.train, groups, strict=True):
            if found := preference(group):
                chosen, rejected = (completion(sample, group.prompt) for sample in found)
                row = {"prompt": group.prompt, "chosen": chosen, "rejected": rejected, "problem_id": item.id}
                rows.append(PlainRow.of(row))
    if not rows:
        raise SetupError("no prompt has a passing reply and a worse one. Try more --samples, or a warmed-up model.")
    write_problems(args.out, rows, overwrite=True)
    print(
        f"{args.out}: {len(rows)} pairs; in {len(groups) - len(rows)} groups no passing reply was better than another"
    )


def evaluate_on(source: str, overrides: Sequence[str], model: str) -> dict[str, Any]:
    """As `grpo train` scores its held-out problems."""
    settings = load_settings(source, [*overrides, f"train.model={json.dumps(str(trained_folder(model) or model))}"])
    with _stage(settings, data := load_data(settings)) as (courses, policy, processes):
        return result.stored(model, data.pooled("held_out"), Exam(courses, processes).take(policy), scoring(courses))


def scoring(courses: Sequence[Course]) -> dict[str, Any]:
    judge = next((own.judge.name for own in courses if own.judge and own.judged), None)
    how = result.scoring_settings(
        courses[0].reward.fields, max(own.config.max_completion_length for own in courses), judge
    )
    truths = [own.reward.truth for own in courses if not own.data.typed]
    return how | ({"accuracy": truths} if truths else {})


def shortcuts(groups: Sequence[Group]) -> Iterator[str]:
    """Only differences within a group teach anything, so only they are compared."""
    scored = [[sample for sample in group.samples if sample.reward is not None] for group in groups]

    def centred(value: Any) -> list[float]:
        return [value(sample) - fmean(map(value, samples)) for samples in scored for sample in samples]

    def calls(sample: Sample) -> int:
        return len(sample.tool_faults)

    for name, value in (("length", lambda sample: sample.length), ("the number of tool calls", calls)):
        try:
            found = correlation(centred(lambda sample: sample.reward), centred(value))
        except StatisticsError:  # One of the two never varies.
            continue
        if abs(found) >= FOLLOWS:
            yield f"within groups the reward follows {name} (correlation {found:+.2f}). A model may learn only that."


@contextmanager
def _sampling(args: Namespace, tools: bool = True) -> Iterator[tuple[Course, list[Group], Processes]]:
    table = f"tasks.{args.task}." if args.task else ""
    load_settings(args.recipe, args.set).task(args.task)
    # A bonus for being rare says nothing about which reply is better.
    own = [f"{table}reward.exploration=0", *[f"{table}train.num_generations={args.samples}"] * bool(args.samples)]
    data = load_data(settings := load_settings(args.recipe, [*args.set, *own]))
    _check_output(args.out, args.force, data)
    if not data.tasks[args.task].typed and not settings.task(args.task).reward.plain_weight:
        raise SetupError("there is no reward to tell replies apart by. Give reward.verifiers.")
    if data.tasks[args.task].tools and not tools:
        raise SetupError("a file of pairs cannot mask out tool results. Train with the objective dpo or codpo instead.")
    with _stage(settings, data) as (courses, policy, processes):
        course, groups = next(own for own in courses if own.name == args.task), list[Group]()
        positions = range(len(course.data.train))
        for start in tqdm(positions[::PROMPTS_AT_ONCE], unit="batch", disable=None, leave=False):
            groups += course.sample(policy, positions[start : start + PROMPTS_AT_ONCE])
        yield course, groups, processes


def _check_output(path: Path, force: bool, data: Data) -> None:
    """Before the sampling, which is slow."""
    if path.resolve() in {source.resolve() for source, _ in data.places.values()}:
        raise SetupError(f"{path} is one of the run's own files. Choose another --out.")
    if path.exists() and not force:
        raise SetupError(f"{path} exists. Choose another name, or pass --force.")


@contextmanager
def _stage(settings: Settings, data: Data) -> Iterator[tuple[list[Course], Policy, Processes]]:
    transformers.logging.disable_progress_bar()
    processes = Processes(settings.train)
    for note in [*data.notes, *check_lengths(settings, data)]:
        processes.say(note)
    judge = open_judge(settings.judge) if settings.judge else None
    try:
        courses = [Course(name, settings, data, judge) for name in data.tasks]
        yield courses, Policy.load(settings.train, Text(settings.train), processes), processes
    finally:
        if judge:
            wait(judge.close())
