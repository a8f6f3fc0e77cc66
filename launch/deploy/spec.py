"""Opening a student for work: its questions, and the columns that it reads, from its card or from the user."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from grpo.errors import SetupError
from judge.types import Question, State
from launch.pipeline.start import tell
from launch.student.card import StudentSpec, duty_of, read_card
from problems.io.importer import state_of
from problems.io.rows import MissingColumn, Row, folded
from problems.io.strict_json import decode_json
from problems.io.table import read_table
from problems.record import ProblemError, listing

USUAL_COLUMNS = ("state", "text")


def duty_as_asked(model: str, question: Question | None, state: Sequence[str] | None) -> StudentSpec:
    if not (card := read_card(model)):
        raise SetupError(f"{model} is not a model that `grpo train` finished: it has no student.json")
    duty = duty_of(card)
    if state and duty.state and max(len(state), len(duty.state)) > 1:
        if sorted(map(folded, state)) != sorted(map(folded, duty.state)):
            raise SetupError(f"the student reads {listing(duty.state)}, by those names. Rename the table's columns.")
        state = duty.state
    if question and duty.questions and question not in duty.questions.values():
        tell("Warning: the student was not trained on that question with those options, so it may only guess.")
    return replace(duty, questions={"answer": question} if question else duty.questions, state=state or duty.state)


def require_questions(duty: StudentSpec, model: str) -> None:
    if not duty.questions:
        raise SetupError(f"{model} does not record one question. Give the --question and --options it was trained on.")


def states_in(
    table: Path, columns: Sequence[str], notes: list[str], encoding: str | None = None
) -> Iterator[tuple[Row, State | None]]:
    """Every row, with None as the state of one that is empty."""
    columns = columns or _likely_column(table, encoding)
    for row in read_table(table, columns, notes, encoding, every_row=True):
        if row.fault:
            raise ProblemError(f"{table}, line {row.line}: {row.fault}")
        yield row, state_of(row.cells)


def state_in_message(columns: Sequence[str], text: str) -> State:
    """As a table's row would give it. Several columns come as a JSON object."""
    cells = {"": text}
    if len(columns) > 1:
        try:
            given, _ = decode_json(text.strip())
            cells = {name: given[name] for name in columns}
        except (ValueError, LookupError, TypeError):
            raise ValueError(f"The message must be a JSON object with {listing(columns)}.") from None
    if (state := state_of(cells)) is None:
        raise ValueError("The message is empty.")
    return state


def _likely_column(table: Path, encoding: str | None) -> list[str]:
    for name in USUAL_COLUMNS:
        with suppress(MissingColumn):
            rows = read_table(table, [name], [], encoding, every_row=True)
            if any(row.cells.get(name) is not None for row in islice(rows, 100)):
                return [name]
    first = next(read_table(table, [], [], encoding, every_row=True), None)
    if len(names := [name for name in (first.names if first else ()) if name.strip()]) != 1:
        raise SetupError(f"give --state, the column of {table} to ask about. Its columns: {listing(names)}")
    return names
