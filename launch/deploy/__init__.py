"""A student at work. Here: the questions that it is asked, and how a table's row or a message becomes a state."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from grpo.errors import SetupError
from judge.types import Question, State
from launch.pipeline.start import tell
from launch.student.card import StudentSpec, read_card, spec_of, trained_folder
from launch.student.lineage import read_lineage
from problems.io.importer import state_of
from problems.io.rows import MissingColumn, Row, folded
from problems.io.strict_json import decode_json
from problems.io.table import read_table
from problems.record import ProblemError, listing

USUAL_COLUMNS = ("state", "text")


def student_spec(model: str, question: Question | None, state: Sequence[str] | None, needs_one: bool) -> StudentSpec:
    """From its card, with the user's `question` and `state` columns in place of the card's."""
    if not trained_folder(model):
        raise SetupError(f"{model} is not a model that `grpo train` finished: it has no student.json")
    spec = spec_of(read_card(model))
    if needs_one and not question and not spec.questions:
        raise SetupError(f"{model} does not record one question. Give the --question to ask, with any --options.")
    if state and spec.state and max(len(state), len(spec.state)) > 1:
        if sorted(map(folded, state)) != sorted(map(folded, spec.state)):
            raise SetupError(f"the student reads {listing(spec.state)}, by those names. Rename the table's columns.")
        state = spec.state
    if question and read_lineage(model).never_asked(question):
        tell("Warning: training never asked that question, so the student may only guess. Check it on labelled rows.")
    elif question and spec.questions and question not in spec.questions.values():
        tell("Warning: the student was not trained on that question with those options, so it may only guess.")
    return replace(spec, questions={"answer": question} if question else spec.questions, state=state or spec.state)


def every_row(table: Path, columns: Sequence[str], notes: list[str], encoding: str | None) -> Iterator[Row]:
    """Empty ones too. A broken one stops the job, as the output must match the table row for row."""
    for row in read_table(table, columns, notes, encoding, every_row=True):
        if row.fault:
            raise ProblemError(f"{table}, line {row.line}: {row.fault}")
        yield row


def header_of(table: Path, encoding: str | None) -> Sequence[str]:
    return next((row.names for row in read_table(table, [], [], encoding, every_row=True)), ())


def states_in(
    table: Path, columns: Sequence[str], notes: list[str], encoding: str | None
) -> Iterator[tuple[Row, State | None]]:
    """Every row, with None as the state of one that is empty."""
    rows = every_row(table, columns or _likely_column(table, encoding), notes, encoding)
    return ((row, state_of(row.cells)) for row in rows)


def _likely_column(table: Path, encoding: str | None) -> list[str]:
    for name in USUAL_COLUMNS:
        with suppress(MissingColumn):
            rows = read_table(table, [name], [], encoding, every_row=True)
            if any(row.cells.get(name) is not None for row in islice(rows, 100)):
                return [name]
    if len(names := [name for name in header_of(table, encoding) if name.strip()]) != 1:
        raise SetupError(f"give --state, the column of {table} to ask about. Its columns: {listing(names)}")
    return names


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
