"""Before training: asking the judge about some training problems, and taking its bias out of the teacher."""

from collections import Counter
from typing import Any

import numpy as np

from judge.types import Probabilities, as_text, key_of, likeliest
from launch.pipeline.resources import Resources, judged_probabilities
from launch.pipeline.tasks import RunTask
from launch.prepare.costs import LEAST, evidence_of_bias
from problems.label import FLOOR
from problems.plain import typed
from problems.prepare import bias
from problems.record import Problem, by_question


def correct_teacher(run: Resources, task: RunTask) -> list[dict[str, Any]]:
    """Returns what was done, for each question that enough problems ask. A resumed run finds the same in its cache."""
    always_guesses, margin = (True, 0.0) if run.bias_rule == 1 else (False, bias.MARGIN)
    if not task.teacher.judge or not task.reward.corrects_bias(task.config.objective, always_guesses):
        return []
    reports = []
    for problems in by_question(typed(task.data.train)).values():
        way, sample = evidence_of_bias(problems, task.reward, task.teacher, always_guesses)
        if not sample:
            continue
        answers = judged_probabilities(task.teacher.judge, sample, run.processes, "training")
        answered = [(problem, answer) for problem, answer in zip(sample, answers, strict=True) if answer]
        if len(answered) >= LEAST[way]:
            reports.append(_correct(task, way, answered, margin))
    return reports


def _correct(task: RunTask, way: str, answered: list[tuple[Problem, Probabilities]], margin: float) -> dict[str, Any]:
    problems = [problem for problem, _ in answered]
    question, keys = problems[0].question, sorted(problems[0].question.options())
    logits = np.log(np.array([[answer[key] for key in keys] for _, answer in answered]) + FLOOR)  # [N, K]
    if shares := task.reward.shares_of(question):
        offsets = bias.to_stated_shares(logits, np.array([shares[key] for key in keys]))
    elif way == "labelled rows":
        labels = [keys.index(key_of(problem.label)) for problem in problems if problem.label is not None]
        offsets = bias.to_labels(logits, np.array(labels), margin)
    else:
        offsets = bias.to_neighbours(logits, [as_text(problem.state) for problem in problems])
    by_option = dict(zip(keys, (offsets - np.median(offsets)).tolist(), strict=True))
    if any(by_option.values()):
        task.teacher.offsets[problems[0].question_id] = by_option

    before = [likeliest(answer) for _, answer in answered]
    after = [likeliest(task.teacher.corrected(problem, answer)) for problem, answer in answered]
    return {
        "task": task.name,
        "question": as_text(question.instructions),
        "by": way,
        "offsets": by_option,
        "n": len(answered),
        "changed": sum(old != new for old, new in zip(before, after, strict=True)),
        "before": dict(Counter(before)),
        "after": dict(Counter(after)),
    }
