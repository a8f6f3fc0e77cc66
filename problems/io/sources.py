"""Typed problems or plain rows, from a file or a Hugging Face data set."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from problems.io.files import read_records, validate_rows
from problems.io.formats import HUB, load_data_set
from problems.io.rows import Row
from problems.io.table import read_table
from problems.plain import Item, PlainRow, placeholders
from problems.record import Problem, ProblemError


def read_items(
    source: Path,
    notes: list[str] | None = None,
    template: str | None = None,
    system: str | None = None,
    task: str | None = None,
) -> list[tuple[int, Item]]:
    """With each one's line. With `task`, only the rows that name it."""

    def make(row: dict[str, Any]) -> Item | None:
        if task and row.get("task") != task:
            return None
        if template or (row.keys() & {"prompt", "chosen"} and not isinstance(row.get("question"), dict)):
            return PlainRow.of(row, template, system)
        if "state" not in row and not isinstance(row.get("question"), dict):
            raise ValueError('neither a problem nor a row with a "prompt". A prompt template makes one from columns')
        return Problem.model_validate(row)

    if template and not placeholders(template):
        raise ProblemError(f"the prompt template {template!r} has no {{column}}, so every prompt would be the same")
    if str(source).startswith(HUB):
        found = validate_rows(source, _hub_rows(str(source)), make, notes)
    elif template and source.suffix.lower() in (".csv", ".tsv", ".xlsx", ".xlsm", ".parquet"):
        rows = read_table(source, placeholders(template), notes if notes is not None else [])
        found = validate_rows(source, ((row.line, _columns(row)) for row in rows), make, notes)
    else:
        found = read_records(source, make, notes)
    items = [(line, item) for line, item in found if item]
    if odd := next((line for line, item in items if type(item) is not type(items[0][1])), None):
        raise ProblemError(f"{source}, line {odd}: typed problems and plain rows need a file and a task each")
    return items


def _hub_rows(source: str) -> Iterator[tuple[int, Any]]:
    for number, row in enumerate(load_data_set(source), 1):
        yield number, json.loads(json.dumps(row, default=str))


def _columns(row: Row) -> dict[str, Any] | ValueError:
    """The template's columns under its own names, and the others under theirs in lower case."""
    return ValueError(row.fault) if row.fault else row.by_name() | row.cells
