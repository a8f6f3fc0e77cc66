"""What a finished run came to, as its eval.json holds it: the change, the rivals, the verdict and the temperature."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from evaluation import baselines
from evaluation.compare import change
from evaluation.outcomes import Outcome, source_of
from evaluation.probabilities import calibration, fit_temperature, tempered
from evaluation.render import text
from evaluation.render.verdict import verdict
from evaluation.result import outcomes_of
from grpo.model.policy import Policy
from grpo.run.folder import RunFolder
from grpo.run.metrics import peak_memory
from judge.cache import CachedJudge
from judge.types import Probabilities, Value, key_of, likeliest
from launch.pipeline import free_text
from launch.pipeline.heldout import in_batches
from launch.pipeline.resources import Resources, taught_answers, wait
from launch.prepare.stored import read_stored
from launch.student.model import answer_probabilities
from problems.label import Teacher, likeliest_answer
from problems.plain import typed
from problems.record import Problem

VERSION = 1
MIN_ROWS, MAX_ROWS = 20, 1000  # To fit a temperature on: at least so many in all, and at most so many of each task
UNLIKE = (
    "No verdict: the episodes from before training cannot be marked as those after it are, as they had other tools or "
    "were not kept whole. Score both models with `grpo eval`, and `grpo compare` them."
)


def conclude(run: Resources, first: dict[str, Any], last: dict[str, Any], warnings: list[str]) -> dict[str, Any]:
    """`first` and `last` are the stored evaluations from before and after training."""
    after = outcomes_of(last)
    found = change(outcomes_of(first), after)
    standings, questions, never_given = run.processes.on_main(lambda: _standings(run, after, list(found["by_task"])))
    found["yardstick"] = {name: standings[name] for name in found["by_task"] or [""] if standings[name]["rivals"]}
    found["standing"], found["questions"] = standings[""], questions
    objectives = " and ".join(dict.fromkeys(task.config.objective for task in run.tasks))
    stage = {"objective": objectives} | {key: found[key] for key in ("before", "after", "difference")}
    found["stages"] = [*_earlier_stages(Path(run.config.model), last["set"]), stage]

    unchecked = Counter(name for outcome in after for name, passed in outcome.checks.items() if passed is None)
    warnings += [f"{name} could not check {count} of the held-out replies." for name, count in unchecked.items()]
    if (cut_off := sum(outcome.failure == "cut_off" for outcome in after)) > len(after) / 2:
        advice = "Raise train.max_completion_length, or ask for shorter replies."
        warnings.append(f"{cut_off} of the {len(after)} held-out replies were cut off at the limit of tokens. {advice}")
    if run.settings.free_text:
        found["free_text"] = free_text.standing(run, outcomes_of(first), after, warnings)
    models = list(dict.fromkeys(chain.from_iterable(run.processes.gather(run.judge.models if run.judge else []))))
    if len(models) > 1:
        warnings.append(f"the judge's version changed during the run: {', '.join(models)}.")
    judged = {task.name for task in run.tasks if task.judged}
    judge = baselines.judge_summary([outcome for outcome in after if outcome.id.rpartition("/")[0] in judged])
    judge |= {"name": run.judge and run.judge.name, "models": models, "usage": asdict(run.meter.total())}
    said = text.verdict(found) if run.settings.free_text else verdict(found, standings[""])
    said = "No verdict: a mock judge's answers are arbitrary." if "mock" in models else said
    rest = {"judge": judge, "set": last["set"], "warnings": warnings + never_given, "peak_memory": peak_memory()}
    return {"version": VERSION, "verdict": said, **found, **rest}


def _standings(run: Resources, after: Sequence[Outcome], names: Sequence[str]) -> tuple[dict[str, Any], Any, list[str]]:
    """The student beside its rivals: by task, with all under "", and on unseen questions. Also what it never says."""
    outcomes = {outcome.id: outcome for outcome in after if outcome.kind != "plain"}
    rivals, warnings = defaultdict[str, dict[str, Any]](dict), []
    rivals["judge"] = {id_: outcome.judged for id_, outcome in outcomes.items()}
    for task in run.typed_tasks:
        run.processes.say(f"Fitting a plain classifier to the same targets{task.name and f', for {task.name}'}.")
        judge, steps = run.judge if task.judged else None, task.config.max_steps
        taught = wait(_known_answers(task.teacher, judge, typed(task.data.train)))
        asked = {task.id_of(problem): problem for problem in typed(task.data.held_out)}
        if task.teacher.offsets:
            corrected = wait(_known_answers(Teacher(offsets=task.teacher.offsets), judge, list(asked.values())))
            rivals["teacher"] |= {task.id_of(problem): answer for problem, answer in corrected}
        seen = steps * task.config.prompts_per_step if steps > 0 else len(taught)
        for name, answers in baselines.cheap_answers(taught, asked, seen).items():
            rivals[name] |= answers
        warnings += baselines.never_given(taught, asked, outcomes)
    # Neither cheap rival has learnt an unseen question, so the best that it can do is a blind answer.
    unseen = [outcome for outcome in outcomes.values() if outcome.unseen]
    for name, answers in baselines.blind_answers(unseen, source_of(unseen)).items():
        for rival in rivals.keys() & {name, name.replace("commonest", "tfidf")}:
            rivals[rival] |= answers
    parts = {name: [outcome for outcome in outcomes.values() if name in ("", outcome.task)] for name in ("", *names)}
    standings = {name: baselines.beside(part, rivals) for name, part in parts.items()}
    return standings, baselines.apart(after, rivals), warnings


async def _known_answers(teacher: Teacher, judge: CachedJudge | None, problems: Sequence[Problem]) -> baselines.Taught:
    """The teacher's answers, as far as they are on file. Nothing is asked, so nothing is paid."""

    def known(problem: Problem) -> Value | None:
        if teacher.knows(problem):
            return problem.label
        found = judge.recall(problem.state, {"answer": problem.question}) if judge else None
        return likeliest_answer(problem, teacher.corrected(problem, found.answers["answer"])) if found else None

    return [(problem, answer) for problem in problems if (answer := known(problem)) is not None]


def _earlier_stages(model: Path, held_out: str) -> list[dict[str, Any]]:
    """Those of the run that made `model`, if it was scored on the same problems."""
    run = RunFolder(model.parent)
    earlier = read_stored(run, "eval") if model in (run.model, run.best) and run.has("eval") else None
    return earlier["stages"] if earlier and earlier["set"] == held_out else []


def calibrate(run: Resources, policy: Policy) -> dict[str, Any] | None:
    """A temperature from the development rows, and what it is worth on held-out rows. None if there are too few."""
    if sum(len(task.data.development) for task in run.typed_tasks) < MIN_ROWS:
        return None
    run.processes.say("Fitting a temperature on the development rows.")
    if len(fitting := _marked(run, policy, "development")) < MIN_ROWS:
        return None
    temperature, held_out = fit_temperature(fitting), _marked(run, policy, "held_out")
    raw, fitted = (
        calibration([(max(tempered(spread, by).values()), likeliest(spread) == truth) for spread, truth in held_out])
        for by in (1, temperature)
    )
    counts = {"fitted_on": len(fitting), "n": len(held_out)}
    return {"temperature": temperature, **counts, "raw_calibration_error": raw["calibration_error"], **fitted}


def _marked(run: Resources, policy: Policy, part: str) -> list[tuple[Probabilities, str]]:
    """The student's probabilities, each with the key of the row's label, or else of what it would be taught."""
    marked = []
    for task in run.typed_tasks:
        problems = typed(getattr(task.data, part))
        problems = random.Random(0).sample(problems, min(len(problems), MAX_ROWS))
        labels_first = replace(task.teacher, uses_labels=True)
        truths = taught_answers(labels_first, problems, run.processes, part.replace("_", "-"))
        spreads = in_batches(policy, partial(answer_probabilities, policy, task.prompt_format), problems)
        rows = zip(spreads, truths, strict=True)
        marked += [(spread, key_of(truth)) for spread, truth in rows if spread and truth is not None]
    return marked
