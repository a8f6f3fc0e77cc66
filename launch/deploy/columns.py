"""The columns of a labelled table: the user's own, and those that are added."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from judge.types import Probabilities, Questions, Score, State, as_text, likeliest
from problems.io.rows import Row, folded
from problems.io.writers import defused
from problems.record import ProblemError

ARROW_TYPES = {"choice": "string", "decision": "bool", "score": "int64"}
MAX_COLUMNS = 16_384  # As in Excel. In JSON Lines, rows could each bring new ones without end.


class Answer(NamedTuple):
    probabilities: Probabilities | None = None
    by: str | None = None


@dataclass
class Survey:
    rows: int = 0
    formulas: int = 0  # Cells of text that a spreadsheet would run
    header: list[str] = field(default_factory=list)


def survey(table: Path, rows: Iterable[tuple[Row, State | None]]) -> Survey:
    found = Survey()
    for row, _ in rows:
        found.rows += 1
        found.formulas += sum(isinstance(cell, str) and defused(cell) != cell for cell in row.values)
        if list(row.names[: len(found.header)]) == found.header:
            found.header = list(row.names)
        elif list(row.names) != found.header[: len(row.names)]:
            found.header += [name for name in row.names if name not in found.header]
        if len(found.header) > MAX_COLUMNS:
            raise ProblemError(f"{table} has more than {MAX_COLUMNS:,} columns")
    if not found.rows:
        raise ProblemError(f"{table} has a header and no rows")
    return found


def own_cells(row: Row, header: list[str]) -> list[Any]:
    if list(row.names) == header[: len(row.names)]:
        return [*row.values, *[None] * (len(header) - len(row.names))]
    return list(map(dict(zip(row.names, row.values, strict=True)).get, header))


def scale_of(question: Score) -> list[int] | list[str]:
    """What the user calls each level. Importing writes a level as NAME, or as "NAME: what it means"."""
    levels = [as_text(level) or key for key, level in question.options().items()]
    names = [level.partition(": ")[0] for level in levels]
    if len(set(names)) < len(names):
        return levels
    return list(map(int, names)) if all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", name) for name in names) else names


@dataclass(frozen=True)
class Added:
    questions: Questions
    every_option: bool
    cascade: bool

    def types(self, taken: Sequence[str]) -> dict[str, str]:
        """By the column's name. Where the table has such a name already, all of ours get a number."""
        columns = []
        for name, question in self.questions.items():
            of = f"_{name}" if len(self.questions) > 1 else ""
            columns += [(f"answer{of}", ARROW_TYPES[question.type]), (f"probability{of}", "double")]
            if question.type == "score":
                columns += [(f"answer_level{of}", "int64" if isinstance(scale_of(question)[0], int) else "string")]
            columns += [(f"answered_by{of}", "string")] * self.cascade
            columns += [(f"probability{of}:{key}", "double") for key in question.options()] * self.every_option
        suffixes, used = (f"_{number}" if number > 1 else "" for number in count(1)), set(map(folded, taken))
        suffix = next(own for own in suffixes if not any(folded(name + own) in used for name, _ in columns))
        return {name + suffix: kind for name, kind in columns}

    def cells(self, answers: Sequence[Answer]) -> list[Any]:
        """From an answer to each question."""
        cells: list[Any] = []
        for question, (found, by) in zip(self.questions.values(), answers, strict=True):
            rounded = {key: round(found[key], 6) if found else None for key in question.options()}
            cells += [question.value(likeliest(found)), rounded[likeliest(found)]] if found else [None, None]
            if question.type == "score":
                cells += [scale_of(question)[int(likeliest(found))] if found else None]
            cells += [by] * self.cascade + list(rounded.values()) * self.every_option
        return cells
