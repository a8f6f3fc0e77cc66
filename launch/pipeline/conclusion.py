"""What a finished run came to, as its eval.json holds it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

from evaluation import result as results
from evaluation import yardstick
from evaluation.outcomes import Outcome, change, judge_summary, task_names
from evaluation.render.summary import verdict
from grpo.run.files import read_json
from grpo.run.metrics import peak_memory
from judge.types import Value
from launch.pipeline.resources import Resources, wait
from launch.pipeline.tasks import TypedTask
from problems.label import likeliest_answer
from problems.plain import typed
from problems.record import Problem

VERSION = 1
UNLIKE = (
    "No verdict: the episodes from before training cannot be marked as those after it are, as they had other tools or "
    "were not kept whole. Score both models with `grpo eval`, and `grpo compare` them."
)


def conclude(run: Resources, first: dict[str, Any], last: dict[str, Any], warnings: list[str]) -> dict[str, Any]:
    before, after = results.outcomes_of(first), results.outcomes_of(last)
    unscored = Counter(name for own in after for name, passed in own.checks.items() if passed is None)
    warnings += [f"{name} could not check {count} of the held-out replies." for name, count in unscored.items()]
    models = list(dict.fromkeys(chain.from_iterable(run.processes.gather(run.judge.models if run.judge else []))))
    if len(models) > 1:
        warnings.append(f"the judge's version changed during the run: {', '.join(models)}.")
    judged = {task.name for task in run.tasks if task.judged}
    judge = judge_summary([own for own in after if own.id.rpartition("/")[0] in judged])
    judge |= {"name": run.judge and run.judge.name, "models": models, "usage": asdict(run.meter.total())}

    found = change(before, after)
    found["yardstick"], unused_answers = run.processes.on_main(lambda: _measure_rivals(run, after))
    objectives = " and ".join(dict.fromkeys(task.config.objective for task in run.tasks))
    found["stages"] = [*_earlier_stages(run.config.model, last["set"]), _stage(objectives, found)]
    said = verdict(found) if "mock" not in models else "No verdict: a mock judge's answers are arbitrary."
    rest = {"judge": judge, "set": last["set"], "warnings": warnings + unused_answers, "peak_memory": peak_memory()}
    return {"version": VERSION, "verdict": said, **found, **rest}


def _measure_rivals(run: Resources, after: Sequence[Outcome]) -> tuple[dict[str, Any], list[str]]:
    """By the names that `by_task` has, or with one task, under "". Also warnings of answers that are never given."""
    by_id, several = {outcome.id: outcome for outcome in after}, bool(task_names(after))
    measured, warnings = {}, []
    for task in run.typed_tasks:
        run.processes.say(f"Fitting a plain classifier to the same targets{task.name and f', for {task.name}'}.")
        asked = typed(task.data.held_out)
        outcomes = [by_id[f"{task.name}/{problem.id}".lstrip("/")] for problem in asked]
        known = wait(_known_answers(run, task, typed(task.data.train)))
        taught = [
            (own, answer) for own, answer in zip(typed(task.data.train), known, strict=True) if answer is not None
        ]
        rivals: dict[str, yardstick.Answers] = {"judge": [outcome.judged for outcome in outcomes]}
        if task.teacher.offsets:
            rivals["teacher"] = wait(_known_answers(run, task, asked, by_label=False))
        steps = task.config.max_steps
        seen = steps * task.config.prompts_per_step if steps > 0 else len(taught)
        rivals |= yardstick.cheap_answers(taught, asked, seen)
        warnings += yardstick.never_given(taught, asked, outcomes)

        parts = defaultdict(list)
        for number, outcome in enumerate(outcomes):
            parts[(outcome.task or task.name) if several else ""].append(number)
        for name, numbers in parts.items():
            their = {rival: [answers[number] for number in numbers] for rival, answers in rivals.items()}
            measured[name] = yardstick.beside([outcomes[number] for number in numbers], their)
    return {name: own for name, own in measured.items() if own["rivals"]}, warnings


async def _known_answers(
    run: Resources, task: TypedTask, problems: Sequence[Problem], by_label: bool = True
) -> list[Value | None]:
    """The teacher's answers, as far as they are on file. Nothing is asked, so nothing is paid."""

    def answer(problem: Problem) -> Value | None:
        if by_label and task.teacher.knows(problem):
            return problem.label
        found = run.judge.recall(problem.state, {"answer": problem.question}) if run.judge and task.judged else None
        return likeliest_answer(problem, task.teacher.corrected(problem, found.answers["answer"]) if found else None)

    return list(map(answer, problems))


def _earlier_stages(model: str, held_out: str) -> list[dict[str, Any]]:
    """Those of the run that made `model`, if it was scored on the same problems."""
    path = Path(model).parent / "eval.json"
    if Path(model).name not in ("model", "best") or not path.is_file():
        return []
    earlier = read_json(path, VERSION)
    return earlier.get("stages", [_stage("an earlier run", earlier)]) if earlier["set"] == held_out else []


def _stage(objective: str, result: dict[str, Any]) -> dict[str, Any]:
    return {"objective": objective} | {key: result[key] for key in ("before", "after", "difference")}
