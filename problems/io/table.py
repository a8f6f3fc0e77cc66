"""Reading a table of any kind, a row at a time."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from judge.types import as_text
from problems.io.files import read_records, validate_rows
from problems.io.formats import HUB, data_set_rows, load_data_set, parquet_rows, workbook_rows
from problems.io.rows import NoValue, Row, folded, missing_column
from problems.io.separated import separated_rows
from problems.io.strict_json import MAX_ROW_CHARACTERS, json_rows
from problems.io.text import file_size, read_lines
from problems.plain import Item, PlainRow, placeholders
from problems.record import Problem, ProblemError

STREAMED_BYTES = 2**20  # Larger JSON Lines are parsed a line at a time.
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".parquet", *JSON_SUFFIXES)


def is_data_set(path: Path) -> bool:
    return str(path).startswith(HUB) or path.is_dir()


def read_table(
    path: Path, columns: Sequence[str], notes: list[str], encoding: str | None = None, every_row: bool = False
) -> Iterator[Row]:
    """With `every_row`, empty and short rows come too, and cells keep their spaces."""
    if is_data_set(path):
        rows = data_set_rows(path, columns)
    elif path.suffix.lower() == ".parquet":
        rows = parquet_rows(path, columns, every_row)
    elif path.suffix.lower() in (".xlsx", ".xlsm"):
        rows = workbook_rows(path, columns, notes, every_row)
    else:
        return map(_checked, _text_rows(path, columns, notes, encoding, every_row))
    return (_checked(row) for row in rows if every_row or any(value not in (None, "") for value in row.values))


def _checked(row: Row) -> Row:
    for name, cell in row.cells.items():
        if isinstance(cell, NoValue):
            advice = "Open the workbook and save it, to compute that." if cell.startswith("=") else "That is an error."
            return Row(row.line, {}, f"the column {name!r} has {cell[:40]} and no value. {advice}")
    if sum(len(as_text(cell)) for cell in row.cells.values()) > MAX_ROW_CHARACTERS:
        return Row(row.line, {}, f"longer than {MAX_ROW_CHARACTERS:,} characters")
    return row


def _text_rows(
    path: Path, columns: Sequence[str], notes: list[str], encoding: str | None, every_row: bool
) -> Iterator[Row]:
    lines, opening = read_lines(path, notes, encoding), list[str]()
    for line in lines:
        opening.append(line)
        if line.strip(" \t\n[{"):
            break
    if not (start := "".join(opening)).strip():
        raise ProblemError(f"{path} is empty")
    if not re.match(r'\s*(\[\s*)?\{\s*"', start) and path.suffix.lower() not in JSON_SUFFIXES:
        return separated_rows(path, chain(opening, lines), columns, notes, every_row)
    if (
        file_size(path) > STREAMED_BYTES
        and start.lstrip().startswith("{")
        and isinstance(next(json_rows(start))[1], dict)
    ):
        by_line = enumerate(chain(opening, lines), 1)
        return _json_table(path, ((line, value) for line, text in by_line for _, value in json_rows(text)), columns)
    return _json_table(path, _as_records(json_rows("".join(chain(opening, lines)))), columns)


def _as_records(values: Iterable[tuple[int, Any]]) -> Iterable[tuple[int, Any]]:
    """By default pandas writes one object, with each column's cells under the rows' numbers."""
    values = list(values)
    first = values[0][1] if len(values) == 1 and isinstance(values[0][1], dict) else {}
    columns = list(first.values())
    if not columns or not all(isinstance(own, dict) and own.keys() == columns[0].keys() for own in columns):
        return values
    return enumerate(({name: cells[row] for name, cells in first.items()} for row in columns[0]), 1)


def _json_table(path: Path, values: Iterable[tuple[int, Any]], columns: Sequence[str]) -> Iterator[Row]:
    seen: dict[str, str] = {}
    for line, value in values:
        if isinstance(value, dict):
            seen |= {folded(key): key for key in value}
            by_name = {folded(key): cell for key, cell in value.items()}
            cells = {name: value.get(name, by_name.get(folded(name))) for name in columns}
            yield Row(line, cells, None, list(value), list(value.values()))
        else:
            yield Row(line, {}, str(value) if isinstance(value, ValueError) else "not a JSON object")
    if seen and any(folded(name) not in seen for name in columns):
        raise missing_column(path, columns, list(seen.values()))


# Typed problems or plain rows, from a file or a Hugging Face data set.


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
