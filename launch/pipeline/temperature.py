"""Fitting a student's temperature on the development rows, and seeing on held-out rows what that is worth."""

import random
from collections.abc import Sequence
from functools import partial
from typing import Any

from evaluation.scores import calibration, coverage
from evaluation.temperature import MIN_ROWS, fit_temperature, tempered
from grpo.model.policy import Policy
from judge.types import Probabilities, key_of, likeliest
from launch.pipeline.heldout import AT_ONCE, taught_answers
from launch.pipeline.resources import Resources
from launch.student.answers import answer_probabilities
from problems.plain import typed
from problems.prompt import Wording
from problems.record import Problem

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


def _answers(policy: Policy, wording: Wording, problems: Sequence[Problem]) -> list[Probabilities | None]:
    found, size = [], 2 * AT_ONCE[policy.device.type] * policy.processes.count
    with policy.processes.progress(len(problems), "problem") as bar:
        for start in range(0, len(problems), size):
            found += policy.processes.map(
                partial(answer_probabilities, policy, wording), problems[start : start + size]
            )
            bar.update(len(found) - bar.n)
    return found
