"""Reading a table of any kind: as rows of cells, or as typed problems and plain rows.

JSON and CSV are read here, and the kinds that are not text in `formats.py`.
"""

import csv
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, dropwhile, islice, tee
from pathlib import Path
from typing import Any, NamedTuple

from judge.types import as_text
from problems.io.files import read_records, validate_rows
from problems.io.formats import HUB, data_set_rows, load_data_set, parquet_rows, workbook_rows
from problems.io.rows import HEADER_WITHIN_ROWS, Header, NoValue, Row, folded, missing_column, skip_title
from problems.io.strict_json import MAX_ROW_CHARACTERS, TOO_LONG, json_rows
from problems.io.text import read_lines
from problems.plain import Item, PlainRow, placeholders
from problems.record import Problem, ProblemError

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".parquet", *JSON_SUFFIXES)
SEPARATORS = ",\t;|"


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
    encoding: str | None = None,
    skip_bad: bool = False,
    prepare: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> list[tuple[int, Item]]:
    """Typed problems or plain rows, each with its line. With `task`, only the rows that name it.

    `prepare` is given each row first, and raises ValueError for a bad one.
    """

    def make(row: dict[str, Any]) -> Item | None:
        if task and row.get("task") != task:
            return None
        row = prepare(row)
        has_question = isinstance(row.get("question"), dict)
        if template or (row.keys() & {"prompt", "chosen"} and not has_question):
            return PlainRow.of(row, template, system)
        if "state" not in row and not has_question:
            raise ValueError('neither a problem nor a row with a "prompt". A prompt template makes one from columns')
        return Problem.model_validate(row)

    if template and not placeholders(template):
        raise ProblemError(f"the prompt template {template!r} has no {{column}}, so every prompt would be the same")
    skipped = notes if skip_bad else None
    if str(source).startswith(HUB):
        records = (json.loads(json.dumps(row, default=str)) for row in load_data_set(str(source)))
        found = validate_rows(source, enumerate(records, 1), make, skipped)
    elif (template and source.suffix.lower() in set(SUFFIXES) - set(JSON_SUFFIXES)) or encoding or skip_bad:
        # The template's columns keep its spelling, and the others are in lower case.
        rows = read_table(source, placeholders(template or "{prompt}"), [] if notes is None else notes, encoding)
        values = ((row.line, ValueError(row.fault) if row.fault else row.by_name() | row.cells) for row in rows)
        found = validate_rows(source, values, make, skipped)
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
        return _csv_rows(path, _cut_short(pieces), columns, notes, every_row)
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


class Record(NamedTuple):
    """One line of a CSV file, or several where a quoted cell has line breaks."""

    line: int
    text: str
    separator: str
    cells: list[str]
    fault: str | None = None

    @property
    def is_prose(self) -> bool:
        """Prose has a space after a comma, and a row has none."""
        return f"{self.separator} " in self.text

    @property
    def as_header(self) -> Header:
        return Header(self.line, self.cells)


def _csv_rows(
    path: Path, lines: Iterable[str], columns: Sequence[str], notes: list[str], every_row: bool
) -> Iterator[Row]:
    """CSV and TSV as people save them: with any usual separator, a title above the header, or a stray quote."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines, opening = tee(lines)
    top = _find_header(path, opening, columns, notes, every_row)
    del opening  # Or `tee` would keep every line for it.
    header, places = top.cells, top.as_header.places(path, columns)
    separator = top.separator if len(header) > 1 else "\t"  # With one column, a comma is part of the text.
    width = len(header) if every_row else max(place for place, name in enumerate(header) if name.strip()) + 1
    names, blank_lines = list(map(folded, header[:width])), list[int]()
    for record in dropwhile(lambda record: record.line <= top.line, _csv_records(lines, separator, every_row)):
        line, cells = record.line, record.cells
        if record.fault:
            yield Row(line, {}, record.fault)
        elif not cells or (not every_row and _is_blank(cells)):
            # In a table of one column, a blank line is an empty row, unless it ends the file.
            blank_lines += [line] * (every_row and width == 1)
        elif not every_row and width > 1 and list(map(folded, cells[:width])) == names:
            notes.append(f"{path}, line {line}: skipped a repeat of the header")
        elif not _is_blank(cells[width:]):
            fault = f"has {len(cells)} cells and the header {width}. Put quotes around text with {separator!r} in it."
            yield Row(line, {}, fault)
        elif not every_row and len(cells) <= max(places.values(), default=0):
            yield Row(line, {}, f"has only {len(cells)} of the header's {width} cells")
        else:
            notes += (f"{path}, line {line}: {slip}" for slip in _possible_slips(record, top, width, places))
            yield from (Row(blank, dict.fromkeys(places, ""), None, header, [""]) for blank in blank_lines)
            blank_lines, values = [], (cells + [""] * len(header))[: len(header)]
            yield Row(line, {name: values[place] for name, place in places.items()}, None, header, values)


def _find_header(path: Path, lines: Iterable[str], columns: Sequence[str], notes: list[str], every_row: bool) -> Record:
    """The first row that, under some separator, names every wanted column."""
    separators = "\t" + SEPARATORS.replace("\t", "") if path.suffix.lower() == ".tsv" else SEPARATORS
    opening: list[Record] = []
    for separator, copy in zip(separators, tee(lines, len(separators)), strict=True):
        filled = (record for record in _csv_records(copy, separator) if record.fault or not _is_blank(record.cells))
        opening += (record for record in islice(filled, HEADER_WITHIN_ROWS) if not record.fault)
    if not (found := [record for record in opening if record.as_header.has(columns)]):
        raise missing_column(path, columns, [record.as_header for record in opening])
    # A title may be a column's name, but a message such as "call, text, or write" is no header below it.
    first_line = min(record.line for record in found)
    found = [record for record in found if record.line == first_line or (columns and not record.is_prose)]
    top = min(found, key=lambda record: (len(record.cells) == 1, record.line, -len(record.cells)))
    above = [record for record in opening if record.separator == top.separator and record.line < top.line]
    titles = [Header(record.line, [record.text] if record.is_prose else record.cells) for record in above]
    skip_title(path, columns, top.as_header, titles, notes, every_row)
    return top


def _possible_slips(record: Record, top: Record, width: int, places: dict[str, int]) -> Iterator[str]:
    """What is valid CSV, and yet may not be what was meant."""
    separator, lines = record.separator, record.text.splitlines()
    like_rows = sum(line.count(separator) - line.count(f"{separator} ") >= max(1, width - 1) for line in lines)
    if len(lines) > 1 and like_rows > len(lines) / 2:
        yield "a quoted cell holds what look like whole rows. Is a quote left open?"
    if record.is_prose and not top.is_prose and '"' not in record.text:
        following = dict(enumerate(record.text.split(separator)[1:]))
        if cut := [name for name, place in places.items() if re.match(r" +\S", following.get(place, ""))]:
            advice = f"If that {separator!r} is part of the text, put quotes around it."
            yield f"the cell after {cut[0]!r} starts with a space. {advice}"


def _csv_records(lines: Iterable[str], separator: str, keep_spaces: bool = False) -> Iterator[Record]:
    coming, put_back, taken, line = iter(lines), deque[str](), list[str](), 1
    spaced_quote = re.compile(rf'(^|{re.escape(separator)}) +"')

    def next_line() -> str:
        taken.append(put_back.popleft() if put_back else next(coming, ""))
        return taken[-1]

    while first := next_line():
        skip_spaces = separator != "\t" and (not keep_spaces or bool(spaced_quote.search(first)))
        source = chain([first], iter(next_line, ""))
        try:
            cells = next(csv.reader(source, delimiter=separator, strict=True, skipinitialspace=skip_spaces))
            fault = None
        except csv.Error as error:
            # An open quote would swallow the rows below it, so go back and take this line alone.
            put_back.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells = _lenient_cells(first.rstrip("\n"), separator)
            fault = None if cells else f"a quote is not closed, or is not doubled inside a quoted cell ({error})"
        is_cut = any(len(text.rstrip("\n")) > MAX_ROW_CHARACTERS for text in taken)
        yield Record(line, "".join(taken), separator, cells, TOO_LONG if is_cut else fault)
        line += len(taken)
        taken.clear()


def _lenient_cells(line: str, separator: str) -> list[str]:
    """Those of a line that is not strictly CSV, or none if it is unclear what they are."""
    if separator == "\t":
        return line.split("\t")  # Many programs write TSV in which a quote is just a character.
    spaces_after_quotes = rf'(\s*("(?:[^"]|"")*+"\s*|[^"{separator}]*)({re.escape(separator)}|$))*+'
    if len(line) <= MAX_ROW_CHARACTERS and re.fullmatch(spaces_after_quotes, line):
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return []


def _is_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)
