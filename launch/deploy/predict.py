"""Labelling a table with a student."""

import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError

from evaluation.probabilities import rows_needed
from grpo.errors import SetupError
from judge.meter import Meter
from judge.settings import JudgeSettings
from judge.types import Probabilities, Question, Questions, Score, State, as_text, likeliest
from launch.deploy import states_in, student_spec
from launch.deploy.cascade import Answer, Cascade, calibration_sample, checked_target, draw, run_of, sample_size
from launch.deploy.free_text import check_usable, write_replies
from launch.deploy.output import Output, Progress
from launch.settings.load import Overrides, settings_from_flags
from launch.student.card import StudentSpec, read_card, writing_of
from problems.io.files import check_output, explain
from problems.record import Problem

if TYPE_CHECKING:
    from launch.student.model import Student

SAMPLED_SHARE = 0.25  # Of a table, at most, unless the target needs more. The judge is paid for each such row.
ARROW_TYPES = {"choice": "string", "decision": "bool", "score": "int64"}
Cell = tuple[str, Any]  # Its column's type in Arrow, and its value


def predict(
    model: str | Path,
    table: str | Path,
    out: str | Path,
    overrides: Overrides = (),
    *,
    state: str | Sequence[str] | None = None,
    question: Question | dict[str, Any] | None = None,
    prompt: str | None = None,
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
    if writing := writing_of(read_card(model)):
        check_usable(model, writing, state or question or probabilities or fallback)
        writing = replace(writing, prompt=prompt or writing.prompt)
        return write_replies(model, writing, table, Output(table, out, force), encoding)
    spec = student_spec(model, _checked(question), [state] if isinstance(state, str) else state, needs_one=True)
    if prompt:
        raise SetupError(f"{model} answers typed questions, so it takes --state and not --prompt")
    output, notes = Output(table, out, force), list[str]()
    cells = partial(_cells, spec.questions, probabilities, bool(fallback))
    added = {name: kind for name, (kind, _) in cells([Answer()] * len(spec.questions)).items()}
    output.survey((row for row, _ in states_in(table, spec.state, notes, encoding)), added, notes)

    cascade = None
    if fallback:
        source, kept = Path(calibration or table), Path(escalated or out.with_suffix(".escalated.jsonl"))
        cache = Path(cache or (run_of(model) or out.parent) / "judge.jsonl")
        check_output(out, [source, cache])
        check_output(cache, [output.answers_file, output.spending_file])
        check_output(kept, [table, out, source, cache])
        sample = _sample(source, table, output.rows, model, spec, target, encoding)
        settings = settings_from_flags(JudgeSettings, {"spec": fallback, "url": url, "cache": cache}, overrides)
        cascade = Cascade(model, spec.questions, settings, Meter(output.spending_file), kept)
        cascade.judge.tells_outages = True  # So that one stops the job, which can resume

    from launch.pipeline.resources import close, wait  # Only now torch, so that a mistake is reported at once.
    from launch.student.model import Student

    student, counts = cascade.student if cascade else Student(model), Counter[str]()
    described = TypeAdapter(StudentSpec).dump_python(spec, mode="json", exclude={"public"})

    def label(states: list[State]) -> Iterator[list[Any]]:
        by_question = []
        for name, found in _answers(student, output.progress, spec.questions, states):
            counts["too_long"] += 0 if cascade else found.count(None)  # A cascade gives those to the judge.
            by_question.append(wait(cascade.review(name, states, found)) if cascade else list(map(Answer, found)))
        return ([cell for _, cell in cells(answers).values()] for answers in zip(*by_question, strict=True))

    with output.resuming([student.revision, described]):
        try:
            thresholds = wait(cascade.calibrate(sample, target)) if cascade else {}
            result = output.write(states_in(table, spec.state, [], encoding), label, student.policy.processes)
        finally:
            if cascade:
                close(cascade.judge)
        if cascade:
            about = {"target": target, "calibrated_on": str(source), "escalated_to": str(kept)}
            result["cascade"] = about | {"thresholds": thresholds} | cascade.account(result["distinct"])
    is_unseen = any(map(student.lineage.never_asked, spec.questions.values()))
    return result | {"too_long": counts["too_long"], "unseen": is_unseen}


def _sample(
    source: Path, table: Path, rows: int, model: str, spec: StudentSpec, target: float, encoding: str | None
) -> list[State]:
    """To choose the threshold by. If the table has too few rows to prove anything, the judge answers them all."""
    if source.resolve() != table.resolve():
        return calibration_sample(source, model, spec, target, encoding)
    size = max(rows_needed(target), min(sample_size(target), int(SAMPLED_SHARE * rows)))
    return draw((state for _, state in states_in(table, spec.state, [], encoding)), size)


def _answers(
    student: "Student", progress: Progress, questions: Questions, states: Sequence[State]
) -> Iterator[tuple[str, list[Probabilities | None]]]:
    """For each question. None for a state that is too long for the student."""
    ready: dict[tuple[str, str], Probabilities | None] = {}  # By question and state

    def compute(name: str, missing: list[State]) -> list[bytes]:
        # A student that reads the state first answers all its questions from one reading.
        names = list(questions) if student.prompt_format.begins_with_state else [name]
        fresh = [(each, state) for state in missing if (name, repr(state)) not in ready for each in names]
        answers = student.answers([Problem.model_construct(state=s, question=questions[each]) for each, s in fresh])
        ready.update({(each, repr(state)): answer for (each, state), answer in zip(fresh, answers, strict=True)})
        found = (ready[name, repr(state)] or {} for state in missing)
        return [array("d", [answer[key] for key in questions[name].options() if answer]).tobytes() for answer in found]

    for name, question in questions.items():
        options, packed = question.options(), progress.kept(name, states, partial(compute, name))
        yield name, [dict(zip(options, array("d", data), strict=True)) if data else None for data in packed]


def _checked(question: Any) -> Question | None:
    try:
        return None if question is None else TypeAdapter[Question](Question).validate_python(question)
    except ValidationError as error:
        raise SetupError(f"question: {explain(error)}") from error


def _cells(questions: Questions, every_option: bool, cascade: bool, answers: Sequence[Answer]) -> dict[str, Cell]:
    """One row's new ones, by their columns' names."""
    cells: dict[str, Cell] = {}
    for (name, question), (found, by) in zip(questions.items(), answers, strict=True):
        of, best = f"_{name}" if len(questions) > 1 else "", likeliest(found) if found else ""
        cells[f"answer{of}"] = ARROW_TYPES[question.type], found and question.value(best)
        cells[f"probability{of}"] = "double", found and round(found[best], 6)
        if question.type == "score":
            scale = _scale(question)
            cells[f"answer_level{of}"] = "int64" if isinstance(scale[0], int) else "string", found and scale[int(best)]
        if cascade:
            cells[f"answered_by{of}"] = "string", by
        for key in question.options() if every_option else ():
            cells[f"probability{of}:{key}"] = "double", found and round(found[key], 6)
    return cells


def _scale(question: Score) -> list[int] | list[str]:
    """What the user calls each level. Importing writes a level as NAME, or as "NAME: what it means"."""
    levels = [as_text(level) or key for key, level in question.options().items()]
    names = [level.partition(": ")[0] for level in levels]
    if len(set(names)) < len(names):
        return levels
    return list(map(int, names)) if all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", name) for name in names) else names
