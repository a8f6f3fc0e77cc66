"""Keeping the model that best matches its teacher on the development rows, which are never trained on."""

import math
import shutil
from pathlib import Path
from statistics import fmean
from typing import Any

from grpo.api import Trainer
from grpo.errors import SetupError
from grpo.run.checkpoint import checkpoints
from grpo.run.files import read_json, replacing, same_weights, write_json
from launch.pipeline.heldout import examine, taught_answers
from launch.pipeline.resources import Resources
from problems.plain import typed

VERSION = 1
LOOKS = (0.5, 0.75, 1.0)  # How far through the run. Earlier than half way, the best is hardly ever found.


class BestModel:
    """The run's model is the best one. It has the methods of `Anchor`, but never stops a run."""

    failure: SetupError | None = None

    def __init__(self, run: Resources) -> None:
        self._run, self._tasks = run, [task for task in run.typed_tasks if task.data.development]
        self._path = Path(run.config.output_dir, "development.json")
        self.record: dict[str, Any] = {"version": VERSION, "looks": [], "best": None}

    def start(self, trainer: Trainer) -> None:
        self._targets = [
            taught_answers(task, typed(task.data.development), self._run.processes, "development")
            for task in self._tasks
        ]
        if trainer.state.global_step and self._path.is_file():
            self.record = read_json(self._path, VERSION)
        if trainer.state.global_step:  # The run may have been saved at a step whose look failed.
            self.on_step(trainer, {})

    def on_step(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        step, looks = trainer.state.global_step, self.record["looks"]
        due = step in (math.ceil(part * trainer.state.max_steps) for part in LOOKS)
        if due and all(look["step"] < step for look in looks):  # A resumed run may have looked here already.
            self._look(trainer)
        for look in looks:
            if look["step"] == step:
                metrics["development/score"] = look["score"]

    def has_stopped(self, step: int) -> bool:
        return False

    def conclude(self) -> str | None:
        """Says so if the model is not the last step's."""
        best, last = self.record["best"], self.record["looks"][-1]["step"]
        if best == last or not self._run.processes.on_main(lambda: publish_best(self._run)):
            return None
        return f"The model is that of step {best} of {last}, which did best on the development rows."

    def _look(self, trainer: Trainer) -> None:
        marks, step, processes = [], trainer.state.global_step, self._run.processes
        for task, targets in zip(self._tasks, self._targets, strict=True):
            outcomes = examine(task, trainer.policy, task.data.development, targets)
            marks += [outcome.answer == outcome.judged for outcome in outcomes if outcome.judged is not None]
        score = fmean(marks)
        # The later model has learnt from more, and at a lower rate, so a lead that may be luck does not displace it.
        best = next((look["score"] for look in self.record["looks"] if look["step"] == self.record["best"]), 0.0)
        if score >= best - math.sqrt(best * (1 - best) / len(marks)):  # One standard error
            self.record["best"] = step
            processes.on_main(lambda: keep_best(self._run, trainer))
        self.record["looks"].append({"step": step, "score": score, "n": len(marks)})
        processes.on_main(lambda: write_json(self._path, self.record))
        processes.say(f"At step {step}, it matches its teacher on {score:.1%} of {len(marks)} development rows.")


def keep_best(run: Resources, trainer: Trainer) -> None:
    with replacing(Path(run.config.output_dir, "best")) as folder:
        trainer.save_model(folder)
        run.describe(folder)


def publish_best(run: Resources) -> bool:
    """False if best/ has been deleted before it became the model, which is then the last step's."""
    folder = Path(run.config.output_dir)
    best, model = folder / "best", folder / "model"
    if not best.is_dir():
        if not model.is_dir():
            raise SetupError(f"{best} and {model} have both been deleted. To train again, choose another folder.")
        return not any(same_weights(last, model) for last in checkpoints(folder)[-1:])
    if not same_weights(best, model):
        with replacing(model) as partial:
            shutil.copytree(best, partial)
    return True
