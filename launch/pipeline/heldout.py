"""Scoring a policy on a run's held-out or development problems, with the run's own verifiers and gates."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from evaluation import result
from evaluation.outcomes import Outcome
from grpo.model.policy import Policy
from grpo.model.processes import Processes
from grpo.records import Group, Sample, samples_of
from judge.thinking import spoken
from judge.types import Value, as_text
from launch.pipeline.resources import judged_answers, judged_probabilities
from launch.pipeline.tasks import RunTask, TypedTask
from problems.label import likeliest_answer
from problems.plain import Item, typed
from problems.prompt import PromptFormat
from problems.record import Problem

AT_ONCE = {"cpu": 128, "cuda": 1024}  # Problems: enough to keep the device busy, and few enough to show progress


class Exam:
    """A run's held-out problems, with the judge's answers to them."""

    def __init__(self, tasks: Sequence[RunTask], processes: Processes) -> None:
        self._tasks = tasks
        self._judged = [teacher_answers(task, task.data.held_out, processes, "held-out") for task in tasks]

    def take(self, policy: Policy, name: str) -> dict[str, Any]:
        """The result as it is stored, under that `name` for the model."""
        outcomes = []
        for task, judged in zip(self._tasks, self._judged, strict=True):
            outcomes += examine(task, policy, task.data.held_out, judged)
        return self._stored(name, outcomes)

    def mark_again(self, earlier: dict[str, Any], processes: Processes) -> dict[str, Any] | None:
        """The same replies under the verifiers, gates and judge as they are now. None if they had other tools."""
        by_id, outcomes = {own.id: own for own in result.outcomes_of(earlier)}, []
        for task, judged in zip(self._tasks, self._judged, strict=True):
            kept = [by_id[f"{task.name}/{item.id}".lstrip("/")] for item in task.data.held_out]
            tools = {name: own for name, own in task.code.items() if name in task.tool_names}
            if tools and (any(own.messages is None for own in kept) or not tools.items() <= earlier["code"].items()):
                return None
            kept = [replace(own, judged=answer) for own, answer in zip(kept, judged, strict=True)]
            outcomes += processes.map(partial(marked_again, task), list(zip(task.data.held_out, kept, strict=True)))
        return self._stored(earlier["model"], outcomes)

    def _stored(self, name: str, outcomes: Sequence[Outcome]) -> dict[str, Any]:
        tasks = self._tasks
        judge = next((task.judge.name for task in tasks if task.judge and task.judged), None)
        longest = max(task.config.max_completion_length for task in tasks)
        version = next((task.wording.version for task in tasks if isinstance(task, TypedTask)), 1)
        how = result.scoring_settings(PromptFormat(version, tasks[0].reward.fields), longest, judge)
        if truths := [task.reward.truth for task in tasks if not task.data.typed]:
            how["accuracy"] = truths
        found = result.stored(name, [item for task in tasks for item in task.data.held_out], outcomes, how)
        code = {name: own for task in tasks for name, own in task.code.items()}
        return found | ({"code": code} if code else {})


def marked_again(task: RunTask, replies: Sequence[tuple[Item, Outcome]]) -> list[Outcome]:
    groups = []
    for item, own in replies:
        truncated = own.failure == "cut_off" if own.truncated is None else own.truncated
        answer_length = len(spoken(own.text)) if own.answer_length is None else own.answer_length
        thought_length, row = len(own.text) - answer_length, task.row(item)
        sample = Sample([], [], [], own.text, truncated, messages=own.messages, thought_length=thought_length)
        groups.append(Group(0, row["prompt"], [sample], row=row))
    groups = task.marking.score(groups, task.config.reward_timeout)
    return [task.marked(own, group.samples[0]) for (_, own), group in zip(replies, groups, strict=True)]


def teacher_answers(task: RunTask, items: Sequence[Item], processes: Processes, what: str) -> list[Value | None]:
    if task.judge and task.judged:
        return judged_answers(task.judge, typed(items), processes, what)
    return [None] * len(items)


def taught_answers(
    task: TypedTask, problems: Sequence[Problem], processes: Processes, what: str, labels_first: bool = False
) -> list[Value | None]:
    """What each would be taught. With `labels_first`, a label counts even if only the judge teaches."""
    teacher = task.teacher
    answers = {problem.id: problem.label for problem in problems if labels_first or teacher.knows(problem)}
    unknown = [problem for problem in problems if answers.get(problem.id) is None]
    if unknown and teacher.judge:
        for problem, found in zip(unknown, judged_probabilities(teacher.judge, unknown, processes, what), strict=True):
            answers[problem.id] = likeliest_answer(problem, found and teacher.corrected(problem, found))
    return [answers.get(problem.id) for problem in problems]


def examine(task: RunTask, policy: Policy, items: Sequence[Item], judged: Sequence[Value | None]) -> list[Outcome]:
    """Greedy replies, with nothing constrained."""

    def work(numbers: Sequence[int]) -> list[Outcome]:
        rows = [task.row(items[number]) for number in numbers]
        samples = task.decoder.greedy(policy, [row["prompt"] for row in rows])
        groups = [Group(0, row["prompt"], [sample], row=row) for row, sample in zip(rows, samples, strict=True)]
        samples = samples_of(task.marking.score(groups, task.config.reward_timeout))
        return [task.outcome(items[n], sample, judged[n], policy) for n, sample in zip(numbers, samples, strict=True)]

    task.decoder.backend.sync(policy)
    by_length = sorted(range(len(items)), key=lambda number: len(as_text(items[number].state)))
    outcomes, size = dict[int, Outcome](), AT_ONCE[policy.device.type] * policy.processes.count
    with policy.processes.progress(len(items), "problem") as bar:
        for start in range(0, len(items), size):
            numbers = by_length[start : start + size]
            outcomes |= zip(numbers, policy.processes.map(work, numbers), strict=True)
            bar.update(len(numbers))
    return [outcomes[number] for number in range(len(items))]
