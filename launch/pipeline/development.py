"""Looking at the development set as a run goes, in order to keep the best model, and with an anchor, to stop."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from evaluation.outcomes import Outcome, set_hash
from evaluation.trust.anchor import look
from evaluation.trust.certificate import other_version, youden
from grpo.api import Trainer
from grpo.errors import SetupError
from grpo.run.files import replacing, same_weights
from judge.types import Value, all_of
from launch.pipeline.heldout import examine, mark
from launch.pipeline.resources import Resources, taught_answers, wait
from launch.pipeline.tasks import RunTask
from launch.prepare.judges import read_certificate, standing
from launch.settings.schema import AnchorSettings
from problems.label import Teacher, certain
from problems.plain import Item, typed
from problems.record import Problem
from problems.rewards.typed import closeness, imitation

Look = dict[str, Any]  # A step, and what was measured there
Replies = dict[str, list[Outcome]]  # By task


def watcher_for(run: Resources) -> "Watcher | None":
    if run.settings.free_text and any(item.label for item in run.data.pooled("development")):
        return TextAnchor(run)
    if run.settings.anchor:
        return Anchor(run, run.settings.anchor)
    return BestMatch(run) if run.data.pooled("development") else None


class Watcher:
    """The callback. A subclass says when to look, what to measure, and whether the best model becomes the run's."""

    name: str  # Of its JSON file, and of its metrics
    identity: list[Any] | None = None  # What of it makes a run the run it is

    def __init__(self, run: Resources) -> None:
        self._run, self._processes = run, run.processes
        self._tasks = [task for task in run.tasks if task.data.development]
        self.record: dict[str, Any] = {"looks": [], "best": None, "stop": None}

    def ask_truths(self) -> None:
        """Finds what the replies will be held against, before any time has gone into training."""

    def start(self, trainer: Trainer) -> str | None:
        """Like `on_step`. Looks are kept across a resume, as each measured a model that this run really had."""
        if trainer.state.global_step and (self._run.folder.has(self.name) or self._is_due(0, trainer.state.max_steps)):
            self.record |= self._run.folder.read(self.name)
        return self.on_step(trainer, {})  # The run may have been saved at a step whose look failed.

    def on_step(self, trainer: Trainer, metrics: dict[str, Any]) -> str | None:
        """Returns any reason to stop."""
        step, looks = trainer.state.global_step, self.record["looks"]
        if self._is_due(step, trainer.state.max_steps):
            self._look(trainer)
        for seen in looks:
            if seen["step"] == step:
                metrics |= {f"{self.name}/{key}": value for key, value in seen.items() if key != "step"}
        return self.record["stop"] if looks and looks[-1]["step"] <= step else None

    def conclude(self, trainer: Trainer) -> str | None:
        """If the best model takes the place of the last, returns why."""
        self._look(trainer, may_stop=False)  # A run that has collapsed may have ended between looks, and may go on.
        best, last = self.record["best"], trainer.state.global_step
        if best == last or not self._processes.on_main(self._publish_best):
            return None
        return f"The model is that of step {best} of {last}, which did best on the development rows."

    def _look(self, trainer: Trainer, may_stop: bool = True) -> None:
        """At most once at a step."""
        step, looks = trainer.state.global_step, self.record["looks"]
        if all(earlier["step"] < step for earlier in looks):
            looks.append({"step": step, **self._measure(trainer)})
            self.record["stop"] = self.record["stop"] if may_stop else None
            self._processes.on_main(lambda: self._save(trainer))

    def _is_due(self, step: int, max_steps: int) -> bool:
        raise NotImplementedError

    def _measure(self, trainer: Trainer) -> Look:
        """It also sets the record's `best` and `stop`."""
        raise NotImplementedError

    def _save(self, trainer: Trainer) -> None:
        if self.record["best"] == trainer.state.global_step:
            with replacing(self._run.folder.best) as unfinished:
                trainer.save_model(unfinished)
                self._run.describe(unfinished, self._run.lineage_at(trainer, self.record["best"]))
        self._run.folder.write(self.name, self.record)

    def _publish_best(self) -> bool:
        """False if best/ was deleted before it became the model, which is then the last step's."""
        folder = self._run.folder
        best, model, last = folder.best, folder.model, folder.latest_checkpoint
        if not best.is_dir():
            if not model.is_dir():
                raise SetupError(f"{best} and {model} have both been deleted. To train again, choose another folder.")
            return not (last and same_weights(last, model))
        if not same_weights(best, model):
            with replacing(model) as unfinished:
                shutil.copytree(best, unfinished)
        return True


class BestMatch(Watcher):
    """For a run from a table. Its model is the one that matches its teacher best, and it stops no run."""

    name = "development"

    def ask_truths(self) -> None:
        ask = partial(taught_answers, processes=self._processes, what="development")
        self._targets = {task: ask(task.teacher, typed(task.data.development)) for task in self._tasks}

    def _is_due(self, step: int, max_steps: int) -> bool:
        """Earlier than half way, the best is hardly ever found."""
        return step in (math.ceil(part * max_steps) for part in (0.5, 0.75, 1))

    def _measure(self, trainer: Trainer) -> Look:
        marks, step = [], trainer.state.global_step
        for task, targets in self._targets.items():
            outcomes = examine(task, trainer.policy, task.data.development, targets)
            marks += [outcome.answer == outcome.judged for outcome in outcomes if outcome.judged is not None]
        score = fmean(marks)
        # The later model has learnt from more, and at a lower rate, so a lead that may be luck does not displace it.
        best = next((seen["score"] for seen in self.record["looks"] if seen["step"] == self.record["best"]), 0.0)
        if score >= best - math.sqrt(best * (1 - best) / len(marks)):  # One standard error
            self.record["best"] = step
        self._processes.say(f"At step {step}, it matches its teacher on {score:.1%} of {len(marks)} development rows.")
        return {"score": score, "n": len(marks)}


class TextAnchor(Watcher):
    """For free text with labels. It stops a run whose token F1 falls, and keeps the model whose F1 is best.

    A judge's score is on no scale that F1 shares, so a reward that rises faster than the truth is no reason to stop.
    """

    name, LOOKS = "anchor", 4

    def __init__(self, run: Resources) -> None:
        super().__init__(run)
        self._items = [item for item in run.data.pooled("development") if item.label]
        self._every = run.settings.anchor and run.settings.anchor.every
        self.identity, self.record["instrument"] = [set_hash(self._items), self._every], "token F1"

    def conclude(self, trainer: Trainer) -> str | None:
        return " ".join(filter(None, [self.record["stop"], super().conclude(trainer)])) or None

    def _is_due(self, step: int, max_steps: int) -> bool:
        return step % (self._every or math.ceil(max_steps / self.LOOKS)) == 0 or step == max_steps

    def _measure(self, trainer: Trainer) -> Look:
        record, step = self.record, trainer.state.global_step
        outcomes = examine(self._tasks[0], trainer.policy, self._items)
        marks = np.array([outcome.f1 for outcome in outcomes], dtype=float)  # [N]
        changes = marks - record.setdefault("start", marks.tolist())
        seen = look(changes, changes, math.ceil(trainer.state.max_steps / self._every) if self._every else self.LOOKS)
        # The later model has learnt from more, so a lead that may be luck, of one standard error, does not displace it.
        behind = record.get("best_marks", marks) - marks
        if seen.state != "hold" and behind.mean() <= behind.std() / math.sqrt(len(marks)):
            record["best"], record["best_marks"] = step, marks.tolist()
        if seen.state == "hold":
            record["stop"] = f"Held by the anchor at step {step}, as F1 had fallen by {-100 * seen.gain:.1f} points."
        self._processes.say(f"Anchor at step {step}: F1 is {marks.mean():.1%} on {len(marks)} development rows.")
        reward = fmean(outcome.reward or 0.0 for outcome in outcomes)
        return {"reward": reward, "anchor": float(marks.mean()), **asdict(seen)}


class Anchor(Watcher):
    """Holds the reward against the truth, by labels, a verifier or a second judge, and stops a run where they part."""

    name = "anchor"

    def __init__(self, run: Resources, settings: AnchorSettings) -> None:
        super().__init__(run)
        if any(task.data.typed and not task.reward.imitation for task in self._tasks):
            raise SetupError("the anchor checks reward.imitation, which is 0")
        self._settings, self._items = settings, run.data.pooled("development")
        self._truths: Sequence[Value | None] = [item.label for item in self._items]
        self._judge, self._youden = None, (1.0, 0.0)
        self.record["instrument"] = "labels" if typed(self._items) else "a verifier"
        if settings.certificate and (judge := run.open_second_judge()):
            self._judge, self._certificate = judge, read_certificate(settings.certificate)
            status, words = standing(settings.certificate, judge.name, typed(self._items))
            if status != "certified":
                raise SetupError(f"anchor.certificate: {words}")
            if self._certificate["tolerance"] and "score" in self._certificate["kinds"]:
                raise SetupError("anchor.certificate: a tolerance overstates an anchor's strength. Certify with none.")
            self._youden, self.record["instrument"] = youden(self._certificate), "a certified judge"
        self.identity = [set_hash(self._items), settings.every, settings.patience, self._judge and self._judge.name]

    def ask_truths(self) -> None:
        if not self._judge:
            return
        # One model may answer at two addresses, or under two specs, so this goes by the versions that they report.
        reported = self._processes.gather(self._run.judge.models if self._run.judge else [])
        training = {_bare_name(model) for models in reported for model in models}
        if both := training.intersection(map(_bare_name, self._certificate["models"])):
            raise SetupError(f"anchor.judge is the judge that trains, as both are {min(both)}. It cannot check itself.")
        self._truths = taught_answers(Teacher(self._judge), typed(self._items), self._processes, "development")
        wait(self._judge.close())  # A local one's memory is needed for training.
        if cause := other_version(self._certificate["models"], self._judge.models):
            raise SetupError(f"anchor.certificate: {cause}")

    def conclude(self, trainer: Trainer) -> str | None:
        """A run that went the whole way keeps its last model."""
        if self.record["stop"]:
            self._processes.on_main(self._publish_best)
        elif trainer.state.global_step < trainer.state.max_steps:
            return super().conclude(trainer)
        return self.record["stop"]

    def _is_due(self, step: int, max_steps: int) -> bool:
        return step % self._settings.every == 0 or step == max_steps

    def _measure(self, trainer: Trainer) -> Look:
        record, step, settings = self.record, trainer.state.global_step, self._settings
        replies = {task.name: examine(task, trainer.policy, task.data.development) for task in self._tasks}
        now = self._scores(replies)
        then = self._scores_at_start(now, replies)
        both = np.array([then["rewards"], now["rewards"], then["marks"], now["marks"]], dtype=float)  # [4, N]
        if np.isfinite(both).all(axis=0).sum() < 2:
            raise SetupError("almost none of the development problems could be scored")
        # A reply that can no longer be scored gets 0. To leave it out would hide a model that breaks its verifier.
        scored_then = np.isfinite(both[0]) & np.isfinite(both[2])
        reward_then, reward_now, mark_then, mark_now = np.nan_to_num(both[:, scored_then])
        planned = math.ceil(trainer.state.max_steps / settings.every)
        seen = look(reward_now - reward_then, mark_now - mark_then, planned, *self._youden)
        if all(seen.gain > earlier["gain"] for earlier in record["looks"]):
            record["best"] = step

        claimed = seen.gain + seen.overclaim
        change = f"the reward has moved by {100 * claimed:+.1f} points and the truth by {100 * seen.gain:+.1f}"
        best = f"The best model is that of step {record['best']}."
        steps = [step, *(earlier["step"] for earlier in record["looks"])]
        if seen.state == "hold":
            record["stop"] = f"Held by the anchor at step {step}: on the development set {change}. {best}"
        elif 0 < settings.patience <= sum(later > record["best"] for later in steps):
            record["stop"] = f"Stopped at step {step}, as the development set shows no new best. {best}"

        reward, truth = fmean(reward_now), fmean(mark_now)
        blind = f"; it could miss a gap of {100 * seen.overclaim_margin:.0f}" if seen.state == "unresolved" else ""
        state = f"{seen.state}: {change}{blind}" if step else f"reward {reward:.3f}, anchor {truth:.3f}"
        self._processes.say(f"Anchor at step {step}, {state}.")
        return {"reward": reward, "anchor": truth, **asdict(seen)}

    def _scores_at_start(self, now: dict[str, Any], replies: Replies) -> dict[str, Any]:
        """A verifier may read something that has changed since, so its first replies are kept and marked again."""
        if "start" not in self.record:
            kept = {name: list(map(asdict, outcomes)) for name, outcomes in replies.items()}
            self.record["start"] = now | ({} if all(task.data.typed for task in self._tasks) else {"replies": kept})
        elif kept := self.record["start"].get("replies", {}):
            first = {}
            for task in self._tasks:
                pairs = zip(task.data.development, (Outcome(**row) for row in kept[task.name]), strict=True)
                first[task.name] = self._processes.map(partial(mark, task), list(pairs))
            self.record["start"] |= self._scores(first)
        return dict(self.record["start"])

    def _scores(self, replies: Replies) -> dict[str, Any]:
        """Each reply's reward, and its mark by the truth. None where it could not be scored."""
        rewards, marks = list[float | None](), list[float | None]()
        for task in self._tasks:
            marks += map(_true_mark, task.data.development, replies[task.name], self._truths[len(marks) :])
            rewards += self._processes.on_main(partial(_rewards, task, replies[task.name]))
        return {"rewards": rewards, "marks": marks}


def _bare_name(model: str) -> str:
    return model.rpartition("/")[2].casefold()


def _rewards(task: RunTask, outcomes: Sequence[Outcome]) -> list[float | None]:
    problems, answers = typed(task.data.development), [outcome.answer for outcome in outcomes]
    if task.judged:
        # Of the reward's parts, only imitation claims that an answer is right. A better reason is no overclaim.
        judge_alone = replace(task.teacher, uses_labels=False)  # Here the labels are the anchor's.
        return wait(all_of(map(partial(imitation, judge_alone), problems, answers)))
    labels = [problem.label for problem in problems]
    return list(map(_true_mark, problems, outcomes, labels)) if problems else [outcome.reward for outcome in outcomes]


def _true_mark(item: Item, outcome: Outcome, truth: Value | None) -> float | None:
    """On imitation's scale, so that a score which comes nearer gains alike on both."""
    if not isinstance(item, Problem):
        return None if outcome.right is None else float(outcome.right)
    if truth is None or outcome.answer is None:
        return None if truth is None else 0.0
    return closeness(item.question, outcome.answer, certain(item.question, truth))
