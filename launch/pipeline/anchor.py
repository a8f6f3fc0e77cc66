"""The anchor in a run: looking at the development set every few steps, keeping the best model, and stopping."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from evaluation.outcomes import Outcome, set_hash
from evaluation.trust.anchor import look
from evaluation.trust.certificate import other_version, youden
from grpo.api import Trainer
from grpo.errors import SetupError
from grpo.run.files import read_json, write_json
from judge.settings import JudgeSettings
from judge.types import Value, all_of
from launch.pipeline.best import keep_best, publish_best
from launch.pipeline.heldout import examine, marked_again
from launch.pipeline.resources import Resources, judged_answers, wait
from launch.pipeline.tasks import RunTask, TypedTask
from launch.prepare.trust import read_certificate, standing
from launch.settings.schema import AnchorSettings
from launch.student import open_judge
from problems.label import certain
from problems.plain import Item, typed
from problems.record import Problem
from problems.rewards.typed import closeness, imitation

VERSION = 1


class Anchor:
    def __init__(self, own: AnchorSettings, training_judge: JudgeSettings | None, run: Resources) -> None:
        self._own, self._tasks = own, [task for task in run.tasks if task.data.development]
        if any(task.data.typed and not task.reward.imitation for task in self._tasks):
            raise SetupError("the anchor checks reward.imitation, which is 0")
        self._run, self._folder, self._processes = run, Path(run.config.output_dir), run.processes
        self._problems = [item for task in self._tasks for item in task.data.development]
        self._instrument, judge, problems = None, run.judge, typed(self._problems)
        self._truths: list[Value | None] = [problem.label for problem in self._problems]
        self._youden = 1.0, 0.0
        self.failure: SetupError | None = None
        if own.judge and own.certificate:
            prices = {"max_cost", "input_price", "output_price"}
            shared = training_judge.model_dump(include=prices) if training_judge else {}
            shared["cache"] = self._folder / "anchor-judge.jsonl"
            self._instrument = open_judge(JudgeSettings(spec=own.judge, url=own.url, **shared), run.meter)
            status, words = standing(own.certificate, self._instrument.name, problems)
            if judge and self._instrument.name == judge.name:
                raise SetupError("anchor.judge is the judge that trains, so it cannot check that judge")
            if status != "certified":
                raise SetupError(f"anchor.certificate: {words}")
            self._certificate = read_certificate(own.certificate)
            if self._certificate["tolerance"] and "score" in self._certificate["kinds"]:
                raise SetupError("anchor.certificate: a tolerance overstates an anchor's strength. Certify with none.")
            self._youden = youden(self._certificate)
        self.identity = [set_hash(self._problems), own.every, own.patience, self._instrument and self._instrument.name]
        instrument = "a certified judge" if self._instrument else "labels" if problems else "a verifier"
        self.record: dict[str, Any] = {"version": VERSION, "instrument": instrument}
        self.record |= {"looks": [], "best": 0, "stop": None}

    def check_independent(self) -> None:
        """One model may answer at two addresses, or under two specs, so this goes by the versions that they report."""

        def plain(models: Sequence[str]) -> set[str]:
            return {model.rpartition("/")[2].casefold() for model in models}

        if self._instrument and self._run.judge:
            training = plain([model for own in self._processes.gather(self._run.judge.models) for model in own])
            if both := training & plain(self._certificate["models"]):
                raise SetupError(
                    f"anchor.judge is the judge that trains, as both are {min(both)}. It cannot check itself."
                )

    def start(self, trainer: Trainer) -> None:
        """Looks are kept across a resume. Each measured a model that this run really had."""
        if self._instrument:
            self._truths = judged_answers(self._instrument, typed(self._problems), self._processes, "development")
            wait(self._instrument.close())
            if cause := other_version(self._certificate["models"], self._instrument.models):
                raise SetupError(f"anchor.certificate: {cause}")
        if trainer.state.global_step:
            self.record = read_json(self._folder / "anchor.json", VERSION)
        else:
            self._look(trainer)

    def on_step(self, trainer: Trainer, metrics: dict[str, Any]) -> str | None:
        step = trainer.state.global_step
        if step % self._own.every and step < trainer.state.max_steps:
            return None
        if step > self.record["looks"][-1]["step"]:
            try:
                self._look(trainer)
            except SetupError as error:  # Stopping first lets the step be logged and saved.
                self.failure = error
                return "the anchor could not look."
        seen: dict[str, Any] = next((own for own in self.record["looks"] if own["step"] == step), {})
        metrics |= {f"anchor/{key}": value for key, value in seen.items() if key != "step"}
        return self.record["stop"] if seen is self.record["looks"][-1] else None

    def has_stopped(self, step: int) -> bool:
        return bool(self.record["stop"]) and step >= self.record["looks"][-1]["step"]

    def conclude(self) -> str | None:
        """Why the run was stopped, if it was."""
        if self.record["stop"]:
            self._processes.on_main(lambda: publish_best(self._run))
        return self.record["stop"]

    def _first_replies(self) -> dict[str, list[Outcome]]:
        """As they are marked now."""
        found = {}
        for task in self._tasks:
            kept = [Outcome(**row) for row in self.record["start"]["replies"][task.name]]
            replies = list(zip(task.data.development, kept, strict=True))
            found[task.name] = self._processes.map(partial(marked_again, task), replies)
        return found

    def _scores(self, replies: dict[str, list[Outcome]]) -> tuple[list[float | None], list[float | None]]:
        """By the reward, and by the anchor."""
        rewards, marks = list[float | None](), list[float | None]()
        for task in self._tasks:
            marks += map(_mark, task.data.development, replies[task.name], self._truths[len(marks) :])
            rewards += self._processes.on_main(partial(_rewards, task, replies[task.name]))
        return rewards, marks

    def _look(self, trainer: Trainer) -> None:
        record, step = self.record, trainer.state.global_step
        replies = {}
        for task in self._tasks:
            replies[task.name] = examine(
                task, trainer.policy, task.data.development, [None] * len(task.data.development)
            )
        rewards, marks = self._scores(replies)
        if "start" not in record:
            kept = {name: list(map(asdict, own)) for name, own in replies.items()}
            has_verifiers = not all(task.data.typed for task in self._tasks)
            record["start"] = {"rewards": rewards, "marks": marks} | ({"replies": kept} if has_verifiers else {})
        elif "replies" in record["start"]:  # A verifier may read something that has changed since.
            record["start"]["rewards"], record["start"]["marks"] = self._scores(self._first_replies())
        start = record["start"]
        both = np.array([start["rewards"], rewards, start["marks"], marks], dtype=float)  # [4, N], NaN if unscored
        if np.isfinite(both).all(axis=0).sum() < 2:
            raise SetupError("almost none of the development problems could be scored")
        # A reply that can no longer be scored gets 0. To leave it out would hide a model that breaks its verifier.
        scored_then = np.isfinite(both[0]) & np.isfinite(both[2])
        reward_then, reward_now, mark_then, mark_now = np.nan_to_num(both[:, scored_then])
        planned = math.ceil(trainer.state.max_steps / self._own.every)
        seen = look(reward_now - reward_then, mark_now - mark_then, planned, *self._youden)
        means = {"reward": fmean(reward_now), "anchor": fmean(mark_now)}
        if not record["looks"] or seen.gain > max(own["gain"] for own in record["looks"]):
            record["best"] = step
            self._processes.on_main(lambda: keep_best(self._run, trainer))
        record["looks"].append({"step": step, **means, **asdict(seen)})

        claimed = seen.gain + seen.overclaim
        change = f"the reward has moved by {100 * claimed:+.1f} points and the truth by {100 * seen.gain:+.1f}"
        best = f"The best model is that of step {record['best']}."
        if seen.state == "hold":
            record["stop"] = f"Held by the anchor at step {step}: on the development set {change}. {best}"
        elif 0 < self._own.patience <= sum(own["step"] > record["best"] for own in record["looks"]):
            record["stop"] = f"Stopped at step {step}, as the development set shows no new best. {best}"
        self._processes.on_main(lambda: write_json(self._folder / "anchor.json", record))
        blind = f"; it could miss a gap of {100 * seen.overclaim_margin:.0f}" if seen.state == "unresolved" else ""
        state = f"{seen.state}: {change}{blind}"
        if not step:
            state = f"reward {means['reward']:.3f}, anchor {means['anchor']:.3f}"
        self._processes.say(f"Anchor at step {step}, {state}.")


def _rewards(task: RunTask, outcomes: Sequence[Outcome]) -> list[float | None]:
    problems, answers = typed(task.data.development), [outcome.answer for outcome in outcomes]
    if isinstance(task, TypedTask) and task.judged:
        # Of the reward's parts, only imitation claims that an answer is right. A better reason is no overclaim.
        judge_alone = replace(task.teacher, uses_labels=False)  # Here the labels are the anchor's.
        return wait(all_of(map(partial(imitation, judge_alone), problems, answers)))
    labels = [problem.label for problem in problems]
    return list(map(_mark, problems, outcomes, labels)) if problems else [outcome.reward for outcome in outcomes]


def _mark(item: Item, outcome: Outcome, truth: Value | None) -> float | None:
    """On imitation's scale, so that a score which comes nearer gains alike on both."""
    if not isinstance(item, Problem):
        return None if outcome.right is None else float(outcome.right)
    if truth is None or outcome.answer is None:
        return None if truth is None else 0.0
    return closeness(item.question, outcome.answer, certain(item.question, truth))
