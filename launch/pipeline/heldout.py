"""A policy's greedy replies to held-out or development problems, and their marks by the run's verifiers and gates.

A reply is marked from its stored `Outcome` alone. So one from before training can be marked again after it, by the very
same verifiers, and a verifier that has changed in between cannot pass for a gain.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from evaluation import result
from evaluation.outcomes import SHOWN_STATE, Outcome, both_ends, outcome_of
from evaluation.text import exact_match, token_f1
from grpo.model.policy import Policy
from grpo.model.processes import Processes
from grpo.records import Group, Sample, samples_of
from grpo.run import migrate
from grpo.sampling.given import pair
from judge.thinking import spoken
from judge.types import Value, as_text
from launch.pipeline.resources import Resources, Result, taught_answers
from launch.pipeline.tasks import RunTask, given_row
from launch.student.lineage import with_unseen
from launch.student.model import generated
from problems.label import Teacher
from problems.plain import Item, PlainRow, reference_in, typed
from problems.prompt import PromptFormat
from problems.record import Problem
from problems.rewards.settings import RewardSettings
from problems.rewards.text import FINISHED, JUDGED_COLUMNS
from problems.verifiers.marking import Mark, tool_calls

AT_ONCE = {"cpu": 128, "cuda": 1024}  # Problems: enough to keep the device busy, and few enough to show progress
Answers = Sequence[Value | None]


class Exam:
    """A run's held-out problems. The judge is asked about them at once, so that its failure costs no training."""

    def __init__(self, run: Resources) -> None:
        self._run, self.lineage = run, run.data.lineage  # Which questions are unseen goes by this.
        self._judged = {
            task: teacher_answers(task, task.data.held_out, run.processes, "held-out") for task in run.tasks
        }

    def take(self, policy: Policy, name: str) -> dict[str, Any]:
        """The result as it is stored, under that `name` for the model."""
        outcomes = []
        for task, judged in self._judged.items():
            outcomes += examine(task, policy, task.data.held_out, judged)
        return self._stored(name, outcomes)

    def mark_again(self, earlier: dict[str, Any]) -> dict[str, Any] | None:
        """The same replies under the verifiers, gates and judge as they are now. None if they had other tools."""
        rows, outcomes = {row["id"]: migrate.reply(row, spoken) for row in earlier["rows"]}, []
        for task, judged in self._judged.items():
            items = task.data.held_out
            kept = [Outcome(**rows[task.id_of(item)]) for item in items]
            kept = [replace(outcome, judged=answer) for outcome, answer in zip(kept, judged, strict=True)]
            lacks_turns = task.tool_code and any(outcome.messages is None for outcome in kept)
            if lacks_turns or not task.tool_code.items() <= earlier.get("code", {}).items():
                return None
            outcomes += self._run.processes.map(partial(mark, task), list(zip(items, kept, strict=True)))
        return self._stored(earlier["model"], outcomes)

    def _stored(self, name: str, outcomes: Sequence[Outcome]) -> dict[str, Any]:
        run, tasks = self._run, self._run.tasks
        judge = run.judge.name if run.judge and any(task.judged for task in tasks) else None
        longest = max(task.config.max_completion_length for task in tasks)
        how = result.scoring_settings(PromptFormat(run.prompt_version, tasks[0].reward.fields), longest, judge)
        if free_text := run.settings.free_text:
            how["free_text"] = {"max_words": free_text.max_words}
            if run.judge and (tasks[0].reward.asked or tasks[0].reward.rubric):
                how["judge"] = run.judge.name
        if truths := [task.truth for task in tasks if not task.data.typed]:
            how["accuracy"] = truths
        items = run.data.pooled("held_out")
        stored = result.stored(name, items, with_unseen(outcomes, items, self.lineage), how)
        return stored | ({"code": run.code} if run.code else {})


def examine(task: RunTask, policy: Policy, items: Sequence[Item], judged: Answers = ()) -> list[Outcome]:
    """Greedy replies, with nothing constrained. `judged` is the judge's answer to each item, if it was asked."""
    judged = judged or [None] * len(items)

    def work(numbers: Sequence[int]) -> list[Outcome]:
        samples = task.decoder.greedy(policy, [task.row(items[number])["prompt"] for number in numbers])
        replies = zip(numbers, samples, strict=True)
        return mark(task, [(items[n], unmarked(task, items[n], sample, judged[n], policy)) for n, sample in replies])

    task.decoder.backend.sync(policy)
    by_length = sorted(range(len(items)), key=lambda number: len(as_text(items[number].state)))
    outcomes = dict(zip(by_length, in_batches(policy, work, by_length), strict=True))
    return [outcomes[number] for number in range(len(items))]


def in_batches(policy: Policy, work: Callable[[Sequence[Any]], list[Result]], items: Sequence[Any]) -> list[Result]:
    """`Processes.map`, a batch at a time, under a progress bar."""
    results, size = list[Result](), AT_ONCE[policy.device.type] * policy.processes.count
    with policy.processes.progress(len(items), "problem") as bar:
        for batch in (items[start : start + size] for start in range(0, len(items), size)):
            results += policy.processes.map(work, batch)
            bar.update(len(batch))
    return results


@torch.no_grad()
def unmarked(task: RunTask, item: Item, sample: Sample, judged: Value | None, policy: Policy) -> Outcome:
    """What the model did, with all that it takes to mark that later."""
    if isinstance(item, Problem):
        outcome = outcome_of(item, generated(sample), judged, task.reward.fields)
    else:
        failure = "cut_off" if sample.truncated else "bad_call" if "malformed" in sample.tool_faults else None
        calls = [f"{name}({', '.join(map(str, given.values()))}) " for name, given in tool_calls(sample.messages or ())]
        about = "plain", item.task, both_ends(item.state, SHOWN_STATE) if task.free_text else item.state[:SHOWN_STATE]
        outcome = Outcome(item.id, "".join(calls) + sample.text, None, failure, item.label, None, *about, None)
        if not task.truth and not task.free_text and reference_in(item, "chosen"):
            # With no verifier to say what is right, a held-out pair is right if its chosen side is the likelier.
            logprobs, _ = policy.logprobs(pair(given_row(item), "a held-out pair", policy.text), 1.0)  # [2, T]
            outcome = replace(outcome, right=bool(logprobs[0].sum() > logprobs[1].sum()))
    outcome = replace(outcome, id=task.id_of(item), tokens=sample.length, truncated=sample.truncated)
    return replace(outcome, messages=sample.messages, answer_length=len(sample.answer))


def mark(task: RunTask, replies: Sequence[tuple[Item, Outcome]]) -> list[Outcome]:
    groups = []
    for item, outcome in replies:
        text, row = outcome.text, task.row(item)
        thought = len(text) - (outcome.answer_length or 0)
        sample = Sample([], [], [], text, bool(outcome.truncated), messages=outcome.messages, thought_length=thought)
        groups.append(Group(0, row["prompt"], [sample], row=row))
    scored = samples_of(task.marking.score(groups))
    task.marking.take_metrics()  # Nobody logs them.
    return [with_marks(task, *reply, sample) for reply, sample in zip(replies, scored, strict=True)]


def with_marks(task: RunTask, item: Item, outcome: Outcome, scored: Sample) -> Outcome:
    """With all that the verifiers and gates have made of its reply."""
    reward, names = task.reward, [verifier.name for verifier in task.reward.verifiers if not verifier.gate]
    checks = {name: Mark(scored.rewards[name]).passed for name in names} | scored.gates
    if isinstance(item, Problem):
        return replace(outcome, checks=checks)
    right = checks.pop(task.truth, outcome.right)
    mean = 0.0 if scored.violates else scored.reward and scored.reward / reward.plain_weight
    approvals = _approvals(reward, scored)
    is_unscored = bool(task.truth) and right is None
    outcome = replace(outcome, right=right, reward=mean, checks=checks, approvals=approvals, unscored=is_unscored)
    return _as_free_text(task, item, outcome, scored) if task.free_text else outcome


def _approvals(reward: RewardSettings, scored: Sample) -> dict[str, float | None]:
    """A lone reply has nothing to be compared with, so that part is left out."""
    approvals = {name: scored.rewards[name] for name in reward.judged_weights if name in scored.rewards}
    approvals.pop("comparison", None)
    for check in reward.asked:
        if not check.pays_by_level and (chance := approvals.get(check.name)) is not None:
            approvals[check.name] = chance > 0.5
    return approvals


def _as_free_text(task: RunTask, item: PlainRow, outcome: Outcome, scored: Sample) -> Outcome:
    """Against its label, and with what a judge would need to pair it with another reply."""
    row, checks = task.row(item), dict(outcome.checks)
    failure = outcome.failure if checks.pop(FINISHED) or outcome.failure else "empty"
    reviewed = {key: value for key, value in row.items() if key in ("prompt", *JUDGED_COLUMNS)}
    reviewed |= {"reply": task.as_judged(row["prompt"], scored), "keeps_rules": scored.passes}
    outcome = replace(outcome, checks=checks, failure=failure, reviewed=reviewed)
    if item.truth is None:
        return outcome
    return replace(outcome, right=exact_match(scored.answer, item.truth), f1=token_f1(scored.answer, item.truth))


def teacher_answers(task: RunTask, items: Sequence[Item], processes: Processes, what: str) -> Answers:
    """The judge's own answers, if the task imitates it."""
    judge = task.teacher.judge
    return taught_answers(Teacher(judge), typed(items), processes, what) if judge else [None] * len(items)
