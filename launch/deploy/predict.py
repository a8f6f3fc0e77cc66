"""Labelling a table with a student."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from evaluation.threshold import rows_needed
from grpo.errors import SetupError
from judge.cache import CachedJudge
from judge.meter import Meter, Usage
from judge.settings import JudgeSettings
from judge.types import Question, State
from launch.deploy.cascade import (
    Cascade,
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
from launch.deploy.duty import duty_as_asked, require_questions, states_in
from launch.deploy.store import answers_at, discard_scratch, publishing, scratch_files, stamp_of
from launch.pipeline.start import tell
from launch.settings.load import Overrides, settings_from_flags
from launch.student.card import Duty
from launch.student.specs import open_judge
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
    """Writes `table` to `out` with the student's answers, and returns the counts. docs/predict.md has the rest."""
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

    from launch.deploy.labeller import Labeller  # Only now torch, so that a mistake is reported at once.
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

    with answers_at(work, [student.revision, TypeAdapter(Duty).dump_python(duty, mode="json")]) as store:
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
    given: str | Path | None, model: str, table: Path, rows: int, duty: Duty, target: float, encoding: str | None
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
