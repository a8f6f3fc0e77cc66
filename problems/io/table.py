"""Reading a table of any kind: as rows of cells, or as typed problems and plain rows."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from judge.types import as_text
from problems.io.files import read_records, validate_rows
from problems.io.formats import HUB, data_set_rows, load_data_set, parquet_rows, workbook_rows
from problems.io.rows import Header, NoValue, Row, folded, missing_column
from problems.io.separated import separated_rows
from problems.io.strict_json import MAX_ROW_CHARACTERS, TOO_LONG, json_rows
from problems.io.text import read_lines
from problems.plain import Item, PlainRow, placeholders
from problems.record import Problem, ProblemError

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".parquet", *JSON_SUFFIXES)


def read_table(
    path: Path, columns: Sequence[str], notes: list[str], encoding: str | None = None, every_row: bool = False
) -> Iterator[Row]:
    """A row at a time. With `every_row`, empty and short rows come too, and cells keep their spaces."""
    if str(path).startswith(HUB) or path.is_dir():
        rows = data_set_rows(path, columns)
    elif path.suffix.lower() == ".parquet":
        rows = parquet_rows(path, columns, every_row)
    elif path.suffix.lower() in (".xlsx", ".xlsm"):
        rows = workbook_rows(path, columns, notes, every_row)
    else:
        return map(_checked, _text_rows(path, columns, notes, encoding, every_row))
    return (_checked(row) for row in rows if every_row or any(value not in (None, "") for value in row.values))


def read_items(
    source: Path,
    notes: list[str] | None = None,
    template: str | None = None,
    system: str | None = None,
    task: str | None = None,
) -> list[tuple[int, Item]]:
    """Typed problems or plain rows, each with its line. With `task`, only the rows that name it."""

    def make(row: dict[str, Any]) -> Item | None:
        if task and row.get("task") != task:
            return None
        has_question = isinstance(row.get("question"), dict)
        if template or (row.keys() & {"prompt", "chosen"} and not has_question):
            return PlainRow.of(row, template, system)
        if "state" not in row and not has_question:
            raise ValueError('neither a problem nor a row with a "prompt". A prompt template makes one from columns')
        return Problem.model_validate(row)

    if template and not placeholders(template):
        raise ProblemError(f"the prompt template {template!r} has no {{column}}, so every prompt would be the same")
    if str(source).startswith(HUB):
        records = (json.loads(json.dumps(row, default=str)) for row in load_data_set(str(source)))
        found = validate_rows(source, enumerate(records, 1), make)
    elif template and source.suffix.lower() in set(SUFFIXES) - set(JSON_SUFFIXES):
        # The template's columns keep its spelling, and the others are in lower case.
        rows = read_table(source, placeholders(template), [] if notes is None else notes)
        values = ((row.line, ValueError(row.fault) if row.fault else row.by_name() | row.cells) for row in rows)
        found = validate_rows(source, values, make)
    else:
        found = read_records(source, make, notes)
    items = [(line, item) for line, item in found if item]
    if odd := next((line for line, item in items if type(item) is not type(items[0][1])), None):
        raise ProblemError(f"{source}, line {odd}: typed problems and plain rows need a file and a task each")
    return items


def _checked(row: Row) -> Row:
    for name, cell in row.cells.items():
        if isinstance(cell, NoValue):
            advice = " Open the workbook and save it, to compute that." if cell.startswith("=") else ""
            return Row(row.line, {}, f"the column {name!r} has {cell[:40]} in place of a value.{advice}")
    is_too_long = sum(len(as_text(cell)) for cell in row.cells.values()) > MAX_ROW_CHARACTERS
    return Row(row.line, {}, TOO_LONG) if is_too_long else row


def _text_rows(
    path: Path, columns: Sequence[str], notes: list[str], encoding: str | None, every_row: bool
) -> Iterator[Row]:
    pieces, opening = read_lines(path, notes, encoding), list[str]()
    for piece in pieces:
        opening.append(piece)
        if piece.strip(" \t\n[{"):
            break
    if not (start := "".join(opening).strip()):
        raise ProblemError(f"{path} is empty")
    pieces = chain(opening, pieces)
    if path.suffix.lower() not in JSON_SUFFIXES and not re.match(r'(\[\s*)?\{\s*"', start):
        return separated_rows(path, _cut_short(pieces), columns, notes, every_row)
    if re.fullmatch(r"\{.*\}", start) or (start[0] == "{" and len(start) > MAX_ROW_CHARACTERS):  # JSON Lines
        values = ((line, value) for line, text in enumerate(_cut_short(pieces), 1) for _, value in json_rows(text))
        return _json_table(path, values, columns)
    return _json_table(path, json_rows("".join(pieces)), columns)


def _cut_short(pieces: Iterable[str]) -> Iterator[str]:
    """Only the first piece of each line, which is enough to show that it is too long."""
    starts_a_line = True
    for piece in pieces:
        if starts_a_line:
            yield piece
        starts_a_line = piece.endswith("\n")


def _json_table(path: Path, values: Iterator[tuple[int, Any]], columns: Sequence[str]) -> Iterator[Row]:
    opening = list(islice(values, 2))
    if len(opening) == 1 and (records := _pandas_records(opening[0][1])):
        opening = list(enumerate(records, 1))
    seen: dict[str, str] = {}
    for line, value in chain(opening, values):
        if isinstance(value, dict):
            keys = {folded(key): key for key in value}
            seen |= keys
            cells = {name: value.get(name, value.get(keys.get(folded(name)))) for name in columns}
            yield Row(line, cells, None, list(value), list(value.values()))
        else:
            yield Row(line, {}, str(value) if isinstance(value, ValueError) else "not a JSON object")
    if seen and not (header := Header(0, list(seen.values()))).has(columns):
        raise missing_column(path, columns, [header])


def _pandas_records(table: Any) -> list[dict[str, Any]]:
    """By default pandas writes one object, with each column's cells under the rows' numbers. Other JSON gives none."""
    columns = list(table.values()) if isinstance(table, dict) else []
    if not columns or not all(isinstance(cells, dict) and cells.keys() == columns[0].keys() for cells in columns):
        return []
    return [{name: cells[row] for name, cells in table.items()} for row in columns[0]]
