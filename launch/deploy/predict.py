"""Labelling a table with a student."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from judge.types import JudgeError, Probabilities, Questions, State
from launch.deploy.cascade import Cascade
from launch.deploy.columns import Answer
from launch.deploy.store import Answers
from launch.pipeline.resources import wait
from problems.label import ask_each
from problems.record import Problem

if TYPE_CHECKING:
    from launch.student.model import Student

import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from evaluation.probabilities import rows_needed
from grpo.errors import SetupError
from judge.cache import CachedJudge
from judge.meter import Meter, Usage
from judge.settings import JudgeSettings
from judge.types import Question
from launch.deploy.cascade import (
    Escalated,
    calibration_states,
    checked_target,
    drawn,
    require_enough,
    run_of,
    sample_size,
    unseen,
)
from launch.deploy.columns import Added, own_cells, survey
from launch.deploy.spec import duty_as_asked, require_questions, states_in
from launch.deploy.store import answers_at, discard_scratch, publishing, scratch_files, stamp_of
from launch.pipeline.start import tell
from launch.settings.load import Overrides, settings_from_flags
from launch.student import open_judge
from launch.student.card import StudentSpec
from problems.io.files import check_output, explain
from problems.io.formats import arrow_types
from problems.io.questions import abridged
from problems.io.writers import check_format, write_table

CHUNK = 256  # Rows. More would batch a little better, and lose more to a kill.
SAMPLED_SHARE = 0.25  # Of a table, at most, unless the target needs more. The judge is paid for each such row.


def predict(
    model: str | Path,
    table: str | Path,
    out: str | Path,
    overrides: Overrides = (),
    *,
    state: str | Sequence[str] | None = None,
    question: Question | dict[str, Any] | None = None,
    probabilities: bool = False,
    encoding: str | None = None,
    force: bool = False,
    fallback: str | None = None,
    agreement: float | None = None,
    calibration: str | Path | None = None,
    escalated: str | Path | None = None,
    url: str | None = None,
    cache: str | Path | None = None,
) -> dict[str, Any]:
    """Writes `table` to `out` with the student's answers, and returns the counts. docs/deploy.md has the rest."""
    model, table, out, notes = str(model).removeprefix("student:"), Path(table), Path(out), list[str]()
    target = checked_target(fallback, agreement, (calibration, escalated, url, cache, overrides))
    duty = duty_as_asked(model, _checked(question), [state] if isinstance(state, str) else state)
    require_questions(duty, model)
    check_format(out)
    stamp = stamp_of(out)
    check_output(out, [table], may_exist=force and not out.is_dir())
    tell(f"Reading {table}.")
    surveyed = survey(table, states_in(table, duty.state, notes, encoding))
    added = Added(duty.questions, probabilities, bool(fallback))
    types = added.types(surveyed.header)
    check_format(out, [*surveyed.header, *types])
    tell(*abridged(notes))
    if surveyed.formulas and out.suffix.lower() in (".csv", ".tsv"):
        tell(f"{surveyed.formulas:,} cells get an apostrophe in front, so that no spreadsheet runs them as formulas.")

    work, spending = scratch_files(out)
    judge, meter = None, Meter(spending)
    earlier_cost = meter.total().cost  # Before an interruption
    if fallback:
        source, sample = _calibration(calibration, model, table, surveyed.rows, duty, target, encoding)
        kept = Path(escalated or out.with_suffix(".escalated.jsonl"))
        cache = Path(cache or (run_of(model) or out.parent) / "judge.jsonl")
        check_output(out, [source, cache])
        check_output(cache, [work, spending])
        check_output(kept, [table, out, source, cache])
        flags = {"spec": fallback, "url": url, "cache": cache}
        judge = open_judge(settings_from_flags(JudgeSettings, flags, overrides), meter)
        log = Escalated(kept, judge.name)
        judge.tells_outages = True  # So that one stops the job, which can resume

    from launch.deploy.predict import Labeller  # Only now torch, so that a mistake is reported at once.
    from launch.pipeline.resources import close, wait
    from launch.student.model import Student

    student = Student(model)
    cascade = Cascade(student, judge, duty.questions, log) if judge else None

    def labelled(labeller: Labeller) -> Iterator[list[Any]]:
        rows = states_in(table, duty.state, [], encoding)
        with student.policy.processes.progress(surveyed.rows, "row") as bar:
            while chunk := list(islice(rows, CHUNK)):
                for (row, _), answers in zip(chunk, labeller.answer([own for _, own in chunk]), strict=True):
                    yield own_cells(row, surveyed.header) + added.cells(answers)
                bar.update(len(chunk))

    with answers_at(work, [student.revision, TypeAdapter(StudentSpec).dump_python(duty, mode="json")]) as store:
        try:
            thresholds = wait(cascade.calibrate(sample, target)) if cascade else {}
            labeller, started = Labeller(student, duty.questions, store, cascade), time.perf_counter()
            with publishing(out, stamp, store.key(work.name)) as partial:
                write_table(
                    partial, out.suffix, [*surveyed.header, *types], labelled(labeller), arrow_types(table) | types
                )
        finally:
            if judge:
                close(judge)

    counts = labeller.counts
    result: dict[str, Any] = {
        "out": str(out),
        "columns": list(types),
        "rows": surveyed.rows,
        "seconds": time.perf_counter() - started,
    }
    result |= {key: counts[key] for key in ("empty", "too_long", "distinct", "computed")}
    if judge:
        result["cascade"] = {"target": target, "calibrated_on": str(source), "thresholds": thresholds}
        result["cascade"] |= {"escalated_to": str(kept), "judge_error": labeller.judge_error}
        result["cascade"] |= _savings(counts, meter.total(), earlier_cost, judge)
    discard_scratch(spending, work)
    return result


def _checked(question: Any) -> Question | None:
    try:
        return None if question is None else TypeAdapter[Question](Question).validate_python(question)
    except ValidationError as error:
        raise SetupError(f"question: {explain(error)}") from error


def _calibration(
    given: str | Path | None, model: str, table: Path, rows: int, duty: StudentSpec, target: float, encoding: str | None
) -> tuple[Path, list[State]]:
    """The file that the threshold is chosen on, and a sample of its states."""
    source = Path(given or table)
    if source.resolve() == table.resolve():  # If it has too few rows to prove anything, the judge answers them all.
        size = max(rows_needed(target), min(sample_size(target), int(SAMPLED_SHARE * rows)))
        return table, drawn((state for _, state in states_in(table, duty.state, [], encoding)), size)
    sample = unseen(calibration_states(source, duty, target, encoding), model, duty)
    require_enough(sample, source, target)
    return source, sample


def _savings(counts: Counter[str], usage: Usage, earlier_cost: float, judge: CachedJudge) -> dict[str, Any]:
    """Against asking the judge once about each distinct row, at the price of the answers that were just bought."""
    answers, priced = counts["student"] + counts["judge"] + counts["judge_failed"], usage.requests > usage.unpriced
    found: dict[str, Any] = {"escalated": (counts["judge"] + counts["judge_failed"]) / max(1, answers)}
    found |= {"judge_failed": counts["judge_failed"], "spared": max(0, counts["distinct"] - judge.asked)}
    saved = (
        (usage.cost - earlier_cost) / judge.bought * counts["distinct"] - usage.cost
        if judge.bought and priced
        else None
    )
    return found | {"usage": asdict(usage), "saved": saved}


# Answering a table's rows, a few hundred at a time, with an account of how each was answered.


class Labeller:
    def __init__(self, student: "Student", questions: Questions, store: Answers, cascade: Cascade | None) -> None:
        self._student, self._questions, self._store, self._cascade = student, questions, store, cascade
        self.counts = Counter[str]()  # "empty" counts rows. The others count answers, one to each question of a row.
        self.judge_error: str | None = None

    def answer(self, states: Sequence[State | None]) -> list[tuple[Answer, ...]]:
        """For each row, an answer to each question."""
        self.counts["empty"] += states.count(None)
        return list(zip(*(self._answers_to(name, states) for name in self._questions), strict=True))

    def _answers_to(self, name: str, states: Sequence[State | None]) -> list[Answer]:
        keys = [None if state is None else self._store.key(name, state) for state in states]
        distinct = {key: state for key, state in zip(keys, states, strict=True) if key and state is not None}
        answers = {key: Answer(own, "student" if own else None) for key, own in self._students(name, distinct).items()}
        unsure = {}
        if self._cascade:
            unsure = {key: distinct[key] for key, own in answers.items() if not self._cascade.is_sure(name, own[0])}
            judged = zip(unsure, wait(self._judges(name, list(unsure.values()))), strict=True)
            # If the judge fails, the student's guess is no stand-in: the promised agreement would not cover it.
            answers |= {key: Answer(found, "judge" if found else None) for key, found in judged}

        for key in filter(None, keys):
            self.counts[answers[key].by or ("judge_failed" if key in unsure else "too_long")] += 1
            self.counts["distinct"] += self._store.is_new(key)
        return [answers[key] if key else Answer() for key in keys]

    def _students(self, name: str, states: dict[bytes, State]) -> dict[bytes, Probabilities | None]:
        question, stored = self._questions[name], {key: self._store.get(key) for key in states}
        missing = [key for key, own in stored.items() if own is None]
        problems = [Problem.model_construct(state=states[key], question=question) for key in missing]
        answers = zip(missing, self._student.answers(problems), strict=True)
        fresh = {key: [found[option] for option in question.options()] if found else [] for key, found in answers}
        self._store.add(fresh)
        self.counts["computed"] += len(fresh)
        return {
            key: dict(zip(question.options(), own, strict=True)) if own else None
            for key, own in (stored | fresh).items()
        }

    async def _judges(self, name: str, states: list[State]) -> list[Probabilities | None]:
        assert self._cascade
        answers = [own async for own in ask_each(partial(self._cascade.escalate, name), states, hidden=True)]
        self.judge_error = next((str(own) for own in answers if isinstance(own, JudgeError)), self.judge_error)
        return [None if isinstance(own, Exception) else own for own in answers]
