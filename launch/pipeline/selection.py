"""Mining a model's own samples, without training it: for prompts that it sometimes solves, and for DPO's pairs."""

from collections.abc import Iterator, Sequence
from statistics import StatisticsError, correlation, fmean
from typing import Any

from tqdm import tqdm

from evaluation.outcomes import MEASURES
from grpo.errors import SetupError
from grpo.model.policy import Policy
from grpo.objectives.dpo import preference
from grpo.records import Group
from launch.pipeline.heldout import Answers, teacher_answers, unmarked, with_marks
from launch.pipeline.resources import Resources
from launch.pipeline.tasks import RunTask
from problems.plain import Item, PlainRow

PROMPTS_AT_ONCE = 16
FOLLOWS = 0.7  # The correlation within groups at which a reward is said to follow one of these
SHORTCUTS = {"length": lambda sample: sample.length, "the number of tool calls": lambda sample: len(sample.tool_faults)}


def select(run: Resources, task: RunTask, low: float, high: float) -> tuple[list[Item], str]:
    """The training problems that are solved from `low` to `high` of the time, and an account of the others."""
    items, policy = task.data.train, run.load_policy()
    groups = _sample(task, policy)
    judged: Answers = [None] * len(items)
    if any(item.label is None for item in items):
        judged = teacher_answers(task, items, run.processes, "training")
    kept, dropped = [], {"too easy": 0, "too hard": 0, "unscored": 0}
    for item, group, answer in zip(items, groups, judged, strict=True):
        outcomes = [with_marks(task, item, unmarked(task, item, s, answer, policy), s) for s in group.samples]
        measure = MEASURES["agreement" if item.label is None and task.judged else "accuracy"]
        marks = list(map(measure, outcomes))
        solved = fmean(map(bool, marks))  # A reply that could not be scored is no solution.
        if all(mark is None for mark in marks):
            dropped["unscored"] += 1
        elif low <= solved <= high:
            kept.append(item)
        else:
            dropped["too hard" if solved < low else "too easy"] += 1
    for warning in _shortcuts(groups):
        run.processes.say(f"Warning: {warning}")
    account = ", ".join(f"{count} {cause}" for cause, count in dropped.items())
    if not kept:
        raise SetupError(f"no prompt is solved {low:.0%} to {high:.0%} of the time: {account}")
    return kept, account


def pairs(run: Resources, task: RunTask) -> list[PlainRow]:
    if task.data.tools:
        raise SetupError("a file of pairs cannot mask out tool results. Train with the objective dpo or codpo instead.")
    rows = []
    for item, group in zip(task.data.train, _sample(task, run.load_policy()), strict=True):
        if found := preference(group):
            chosen, rejected = (sample.completion(group.prompt) for sample in found)
            row = {"prompt": group.prompt, "chosen": chosen, "rejected": rejected, "problem_id": item.id}
            rows.append(PlainRow.of(row))
    if not rows:
        raise SetupError("no prompt has a passing reply and a worse one. Try more --samples, or a warmed-up model.")
    return rows


def _sample(task: RunTask, policy: Policy) -> list[Group]:
    """A scored group for each training problem, as training would draw it."""
    rows = [task.row(item, task.config.seed) for item in task.data.train]
    groups = [Group(number, row["prompt"], [], position=number, row=row) for number, row in enumerate(rows)]
    rewards, scored = task.rewards_of(task.sampled), []
    for start in tqdm(range(0, len(groups), PROMPTS_AT_ONCE), unit="batch", disable=None, leave=False):
        scored += rewards.score(task.decoder.fill(policy, groups[start : start + PROMPTS_AT_ONCE]))
    return scored


def _shortcuts(groups: Sequence[Group]) -> Iterator[str]:
    """Only differences within a group teach anything, so only they are compared."""
    scored = [[sample for sample in group.samples if sample.reward is not None] for group in groups]

    def centred(value: Any) -> list[float]:
        return [value(sample) - fmean(map(value, samples)) for samples in scored for sample in samples]

    for name, value in SHORTCUTS.items():
        try:
            found = correlation(centred(lambda sample: sample.reward), centred(value))
        except StatisticsError:  # One of the two never varies.
            continue
        if abs(found) >= FOLLOWS:
            yield f"within groups the reward follows {name} (correlation {found:+.2f}). A model may learn only that."
