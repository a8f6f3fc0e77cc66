"""Labelling a table with a student."""

import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from evaluation.probabilities import rows_needed
from grpo.errors import SetupError
from grpo.run.files import replacing
from judge.meter import Meter
from judge.settings import JudgeSettings
from judge.types import Question, Questions, Score, State, as_text, likeliest
from launch.deploy import states_in, student_spec
from launch.deploy.cascade import Answer, Cascade, calibration_sample, checked_target, draw, run_of, sample_size
from launch.deploy.progress import Progress, is_scratch, progress_at, scratch_files
from launch.pipeline.start import tell
from launch.settings.load import Overrides, settings_from_flags
from launch.student.card import StudentSpec
from problems.io.files import check_output, explain
from problems.io.formats import arrow_types
from problems.io.questions import abridged
from problems.io.rows import Row, folded
from problems.io.writers import check_format, defused, write_table
from problems.record import ProblemError

CHUNK = 256  # Rows. More would batch a little better, and lose more to a kill.
SAMPLED_SHARE = 0.25  # Of a table, at most, unless the target needs more. The judge is paid for each such row.
ARROW_TYPES = {"choice": "string", "decision": "bool", "score": "int64"}
MAX_COLUMNS = 16_384  # As in Excel. In JSON Lines, rows could each bring new ones without end.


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
    model, table, out = str(model).removeprefix("student:"), Path(table), Path(out)
    target = checked_target(fallback, agreement, calibration, escalated, url, cache, overrides)
    spec = student_spec(model, _checked(question), [state] if isinstance(state, str) else state, needs_one=True)
    check_format(out)
    stamp = _stamp(out)
    check_output(out, [table], may_exist=force and not out.is_dir())

    # The table is read twice, so that a broken row stops the job before anything is computed or paid for.
    tell(f"Reading {table}.")
    columns, notes = Columns(spec.questions, probabilities, bool(fallback)), list[str]()
    rows = columns.survey(table, (row for row, _ in states_in(table, spec.state, notes, encoding)))
    added = columns.added()
    check_format(out, header := [*columns.header, *added])
    tell(*abridged(notes))
    if columns.formulas and out.suffix.lower() in (".csv", ".tsv"):
        tell(f"{columns.formulas:,} cells get an apostrophe in front, so that no spreadsheet runs them as formulas.")

    answers_file, spending_file = scratch_files(out)
    cascade = None
    if fallback:
        source, kept = Path(calibration or table), Path(escalated or out.with_suffix(".escalated.jsonl"))
        cache = Path(cache or (run_of(model) or out.parent) / "judge.jsonl")
        check_output(out, [source, cache])
        check_output(cache, [answers_file, spending_file])
        check_output(kept, [table, out, source, cache])
        sample = _sample(source, table, rows, model, spec, target, encoding)
        settings = settings_from_flags(JudgeSettings, {"spec": fallback, "url": url, "cache": cache}, overrides)
        cascade = Cascade(model, spec.questions, settings, Meter(spending_file), kept)
        cascade.judge.tells_outages = True  # So that one stops the job, which can resume

    from launch.pipeline.resources import close, wait  # Only now torch, so that a mistake is reported at once.
    from launch.student.model import Student

    student, counts = cascade.student if cascade else Student(model), Counter[str]()
    with progress_at(answers_file, student, spec) as progress:
        try:
            thresholds, started = wait(cascade.calibrate(sample, target)) if cascade else {}, time.perf_counter()
            with student.policy.processes.progress(rows, "row") as bar, replacing(out.resolve()) as draft:
                cells = _labelled(states_in(table, spec.state, [], encoding), columns, progress, cascade, counts, bar)
                write_table(draft, out.suffix, header, cells, arrow_types(table) | added)
                if _stamp(out) != stamp:
                    advice = "Move it, or pass --force, and run this again: the answers are kept."
                    raise SetupError(f"something else wrote {out} meanwhile, and it is left as it is. {advice}")
        finally:
            if cascade:
                close(cascade.judge)

    result = {"out": str(out), "columns": list(added), "rows": rows, "seconds": time.perf_counter() - started}
    result |= {"empty": counts["empty"], "too_long": counts["too_long"]}
    result |= {"distinct": progress.distinct, "computed": progress.computed}
    if cascade:
        found = {"target": target, "calibrated_on": str(source), "thresholds": thresholds, "escalated_to": str(kept)}
        result["cascade"] = found | cascade.account(progress.distinct)
    for path in filter(is_scratch, (spending_file, answers_file)):
        path.unlink()
    return result


def _sample(
    source: Path, table: Path, rows: int, model: str, spec: StudentSpec, target: float, encoding: str | None
) -> list[State]:
    """To choose the threshold by. If the table has too few rows to prove anything, the judge answers them all."""
    if source.resolve() != table.resolve():
        return calibration_sample(source, model, spec, target, encoding)
    size = max(rows_needed(target), min(sample_size(target), int(SAMPLED_SHARE * rows)))
    return draw((state for _, state in states_in(table, spec.state, [], encoding)), size)


def _labelled(
    rows: Iterator[tuple[Row, State | None]],
    columns: "Columns",
    progress: Progress,
    cascade: Cascade | None,
    counts: Counter[str],
    bar: Any,
) -> Iterator[list[Any]]:
    """Each row's cells, with the new ones."""
    from launch.pipeline.resources import wait

    while chunk := list(islice(rows, CHUNK)):
        states, by_question = [state for _, state in chunk if state is not None], []
        counts["empty"] += len(chunk) - len(states)
        for name in columns.questions:
            found = progress.answers(name, states)
            counts["too_long"] += 0 if cascade else found.count(None)  # A cascade gives those to the judge.
            by_question.append(wait(cascade.review(name, states, found)) if cascade else list(map(Answer, found)))
        by_row, blank = zip(*by_question, strict=True), [Answer()] * len(by_question)
        yield from (columns.cells(row, blank if state is None else next(by_row)) for row, state in chunk)
        bar.update(len(chunk))


def _checked(question: Any) -> Question | None:
    try:
        return None if question is None else TypeAdapter[Question](Question).validate_python(question)
    except ValidationError as error:
        raise SetupError(f"question: {explain(error)}") from error


def _stamp(path: Path) -> tuple[int, int, int] | None:
    """It changes if the file is written or replaced."""
    status = path.stat() if path.exists() else None
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status else None


@dataclass
class Columns:
    """Of a labelled table: the user's, and those that are added."""

    questions: Questions
    every_option: bool  # Whether each option's probability gets a column
    cascade: bool
    header: list[str] = field(default_factory=list)  # The user's columns
    formulas: int = 0  # The user's cells that a spreadsheet would run

    def survey(self, table: Path, rows: Iterable[Row]) -> int:
        """Finds the header, which in JSON any row may add to. Returns the number of rows."""
        total = 0
        for row in rows:
            total += 1
            self.formulas += sum(isinstance(cell, str) and defused(cell) != cell for cell in row.values)
            if list(row.names[: len(self.header)]) == self.header:
                self.header = list(row.names)
            else:
                known = set(self.header)
                self.header += [name for name in row.names if name not in known]
            if len(self.header) > MAX_COLUMNS:
                raise ProblemError(f"{table} has more than {MAX_COLUMNS:,} columns")
        if not total:
            raise ProblemError(f"{table} has a header and no rows")
        return total

    def added(self) -> dict[str, str]:
        """Each new column's type, by its name. Where the table has such a name already, all of ours get a number."""
        columns = []
        for name, question in self.questions.items():
            of = f"_{name}" if len(self.questions) > 1 else ""
            columns += [(f"answer{of}", ARROW_TYPES[question.type]), (f"probability{of}", "double")]
            if question.type == "score":
                columns += [(f"answer_level{of}", "int64" if isinstance(_scale(question)[0], int) else "string")]
            columns += [(f"answered_by{of}", "string")] * self.cascade
            columns += [(f"probability{of}:{key}", "double") for key in question.options()] * self.every_option
        suffixes, used = (f"_{number}" if number > 1 else "" for number in count(1)), set(map(folded, self.header))
        suffix = next(end for end in suffixes if not any(folded(name + end) in used for name, _ in columns))
        return {name + suffix: kind for name, kind in columns}

    def cells(self, row: Row, answers: Sequence[Answer]) -> list[Any]:
        """The row's, and then those of an answer to each question."""
        if list(row.names) == self.header[: len(row.names)]:  # By place, as two columns may have one name
            cells = [*row.values, *[None] * (len(self.header) - len(row.names))]
        else:
            cells = list(map(dict(zip(row.names, row.values, strict=True)).get, self.header))
        for question, (found, by) in zip(self.questions.values(), answers, strict=True):
            rounded = {key: round(found[key], 6) if found else None for key in question.options()}
            cells += [question.value(likeliest(found)), rounded[likeliest(found)]] if found else [None, None]
            if question.type == "score":
                cells += [_scale(question)[int(likeliest(found))] if found else None]
            cells += [by] * self.cascade + list(rounded.values()) * self.every_option
        return cells


def _scale(question: Score) -> list[int] | list[str]:
    """What the user calls each level. Importing writes a level as NAME, or as "NAME: what it means"."""
    levels = [as_text(level) or key for key, level in question.options().items()]
    names = [level.partition(": ")[0] for level in levels]
    if len(set(names)) < len(names):
        return levels
    return list(map(int, names)) if all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", name) for name in names) else names
