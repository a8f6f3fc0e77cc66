"""Before training: asking the judge about some training problems, and taking its bias out of the teacher."""

import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from grpo.model.processes import Processes
from grpo.run.files import write_json
from grpo.run.folder import has_begun
from judge.types import Probabilities, as_text, key_of, likeliest
from launch.pipeline.resources import judged_probabilities
from launch.pipeline.tasks import TypedTask
from launch.prepare.costs import CORRECTION_SAMPLE, LEAST
from problems.label import FLOOR
from problems.plain import typed
from problems.prepare import bias
from problems.record import Problem, by_question

FILE, VERSION = "correction.json", 1  # A run that began without it has the first rule, which guessed by default.


def correct_teacher(task: TypedTask, processes: Processes) -> list[dict[str, Any]]:
    """Returns what was done, for each question that enough problems ask. A resumed run finds the same in its cache."""
    if not task.teacher.judge:
        return []
    first_rule = processes.on_main(lambda: _has_first_rule(Path(task.config.output_dir)))
    reward = task.reward.guessing_bias() if first_rule else task.reward
    if not reward.corrects_bias(task.config.objective):
        return []
    reports = []
    for problems in by_question(typed(task.data.train)).values():
        labelled = [problem for problem in problems if task.teacher.knows(problem)]
        unlabelled = [problem for problem in problems if not task.teacher.knows(problem)]
        way, evidence = "similar texts", unlabelled
        if task.reward.shares_of(problems[0].question):
            way = "stated shares"
        elif len(labelled) >= LEAST["labelled rows"]:
            way, evidence = "labelled rows", labelled
        elif not reward.guesses_bias:
            continue
        if not unlabelled or len(evidence) < LEAST[way]:
            continue
        # Not the run's seed: runs that are to be compared have one teacher.
        sample = random.Random(0).sample(evidence, min(len(evidence), CORRECTION_SAMPLE))
        answers = judged_probabilities(task.teacher.judge, sample, processes, "training")
        answered = [(problem, answer) for problem, answer in zip(sample, answers, strict=True) if answer]
        if len(answered) >= LEAST[way]:
            reports.append(_correct(task, way, answered, 0 if first_rule else bias.MARGIN))
    return reports


def _has_first_rule(folder: Path) -> bool:
    """A run keeps the teacher that it began with."""
    if not has_begun(folder) or not (folder / "eval-before.json").is_file():
        write_json(folder / FILE, {"version": VERSION})
    return not (folder / FILE).is_file()


def _correct(
    task: TypedTask, way: str, answered: Sequence[tuple[Problem, Probabilities]], margin: float
) -> dict[str, Any]:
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
