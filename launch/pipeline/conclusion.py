"""What a finished run came to, as its eval.json holds it."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from evaluation import baselines
from evaluation import result as results
from evaluation.outcomes import Outcome, change, judge_summary, task_names
from evaluation.probabilities import MIN_ROWS, calibration, coverage, fit_temperature, tempered
from evaluation.render.summary import verdict
from grpo.model.policy import Policy
from grpo.run.files import read_json
from grpo.run.metrics import peak_memory
from judge.types import Probabilities, Value, key_of, likeliest
from launch.pipeline.heldout import AT_ONCE, taught_answers
from launch.pipeline.resources import Resources, wait
from launch.pipeline.tasks import TypedTask
from launch.student.model import answer_probabilities
from problems.label import likeliest_answer
from problems.plain import typed
from problems.prompt import PromptFormat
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
        rivals: dict[str, baselines.Answers] = {"judge": [outcome.judged for outcome in outcomes]}
        if task.teacher.offsets:
            rivals["teacher"] = wait(_known_answers(run, task, asked, by_label=False))
        steps = task.config.max_steps
        seen = steps * task.config.prompts_per_step if steps > 0 else len(taught)
        rivals |= baselines.cheap_answers(taught, asked, seen)
        warnings += baselines.never_given(taught, asked, outcomes)

        parts = defaultdict(list)
        for number, outcome in enumerate(outcomes):
            parts[(outcome.task or task.name) if several else ""].append(number)
        for name, numbers in parts.items():
            their = {rival: [answers[number] for number in numbers] for rival, answers in rivals.items()}
            measured[name] = baselines.beside([outcomes[number] for number in numbers], their)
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


# Fitting a student's temperature on the development rows, and seeing on held-out rows what that is worth.

MAX_ROWS = 1000  # Of each task

Marked = list[tuple[Probabilities, str]]  # The student's probabilities, and the true key


def calibrate(run: Resources, policy: Policy) -> dict[str, Any] | None:
    """None if there are too few development rows."""
    if sum(len(task.data.development) for task in run.typed_tasks) < MIN_ROWS:
        return None
    run.processes.say("Fitting a temperature on the development rows.")
    if len(fitting := _marked(run, policy, "development")) < MIN_ROWS:
        return None
    temperature, held_out = fit_temperature(fitting), _marked(run, policy, "held_out")

    def pairs(temperature: float) -> list[tuple[float, bool]]:
        return [(max(tempered(own, temperature).values()), likeliest(own) == truth) for own, truth in held_out]

    error, bins = calibration(pairs(temperature)) if held_out else (None, [])
    found: dict[str, Any] = {"temperature": temperature, "fitted_on": len(fitting), "n": len(held_out)}
    found |= {"raw_calibration_error": calibration(pairs(1))[0] if held_out else None, "calibration_error": error}
    return found | {"calibration": bins, "coverage": coverage(pairs(temperature))}


def _marked(run: Resources, policy: Policy, part: str) -> Marked:
    """By a row's label, or else by the answer that it would be taught."""
    marked = []
    for task in run.typed_tasks:
        problems = typed(getattr(task.data, part))
        problems = random.Random(0).sample(problems, min(len(problems), MAX_ROWS))
        truths = taught_answers(task, problems, run.processes, part.replace("_", "-"), labels_first=True)
        for found, truth in zip(_answers(policy, task.wording, problems), truths, strict=True):
            if found and truth is not None:
                marked.append((found, key_of(truth)))
    return marked


def _answers(policy: Policy, wording: PromptFormat, problems: Sequence[Problem]) -> list[Probabilities | None]:
    found, size = [], 2 * AT_ONCE[policy.device.type] * policy.processes.count
    with policy.processes.progress(len(problems), "problem") as bar:
        for start in range(0, len(problems), size):
            found += policy.processes.map(
                partial(answer_probabilities, policy, wording), problems[start : start + size]
            )
            bar.update(len(found) - bar.n)
    return found
