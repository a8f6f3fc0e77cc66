"""Reading a table as people save it: CSV with any usual separator, TSV, or JSON Lines."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from problems.io.strict_json import MAX_ROW_CHARACTERS, json_rows
from problems.io.text import read_text
from problems.record import ProblemError, listing, suggestion

SEPARATORS = ",\t;|"
HEADER_WITHIN_ROWS = 50


class MissingColumn(ProblemError):
    column = ""


@dataclass(frozen=True)
class Row:
    line: int  # Where it starts
    cells: dict[str, Any]  # The wanted columns, under the names by which they were asked for
    fault: str | None = None


def folded(text: str) -> str:
    """Text without the differences that a person would not mean: case, spacing and Unicode composition."""
    composed = text if text.isascii() else unicodedata.normalize("NFKC", text).replace("\u200b", "")
    return " ".join(composed.casefold().split())


def read_table(path: Path, columns: list[str], notes: list[str], others: bool = False, encoding: str = "") -> list[Row]:
    """With `others`, a CSV's or TSV's other columns come too, under their names in lower case."""
    text = read_text(path, notes, encoding)
    if not text.strip():
        raise ProblemError(f"{path} is empty")
    is_json = re.match(r'\s*(\[\s*)?\{\s*"', text) or path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    return list(_json_table(path, text, columns) if is_json else _separated_table(path, text, columns, notes, others))


def _json_table(path: Path, text: str, columns: Sequence[str]) -> Iterator[Row]:
    seen: dict[str, str] = {}
    for line, value in json_rows(text):
        if isinstance(value, dict):
            seen |= {folded(key): key for key in value}
            by_name = {folded(key): cell for key, cell in value.items()}
            yield Row(line, {name: value.get(name, by_name.get(folded(name))) for name in columns})
        else:
            yield Row(line, {}, str(value) if isinstance(value, ValueError) else "not a JSON object")
    if seen and any(folded(name) not in seen for name in columns):
        raise _missing_column(path, columns, list(seen.values()))


def _separated_table(path: Path, text: str, columns: Sequence[str], notes: list[str], others: bool) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    separator, header_line, header = _find_header(path, text, columns)
    names = [folded(cell) for cell in header]
    places = {name: place for place, name in enumerate(names) if name and others}
    for name in columns:
        exact = [place for place, cell in enumerate(header) if cell.strip() == name]
        if len(exact) != 1 and names.count(folded(name)) > 1:
            raise ProblemError(f"{path}, line {header_line}: two columns are called {name!r}. Rename one.")
        places[name] = exact[0] if exact else names.index(folded(name))
    width = max(place for place, name in enumerate(names) if name) + 1
    for line, cells in _records(text, separator, after=header_line):
        if isinstance(cells, str):
            yield Row(line, {}, cells)
        elif [folded(cell) for cell in cells[:width]] == names[:width]:
            notes.append(f"{path}, line {line}: skipped a repeat of the header")
        elif any(cell.strip() for cell in cells[width:]):
            fault = f"has {len(cells)} cells and the header {width}. Put quotes around text with {separator!r} in it."
            yield Row(line, {}, fault)
        elif len(cells) <= max(places.values()):
            yield Row(line, {}, f"has only {len(cells)} of the header's {width} cells")
        else:
            if separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                notes.append(f"{path}, line {line}: a quoted cell holds tabs and line breaks. Is a quote left open?")
            yield Row(line, {name: cells[place] for name, place in places.items()})


def _find_header(path: Path, text: str, columns: Sequence[str]) -> tuple[str, int, list[str]]:
    """The header is the first row that, under some separator, names every wanted column. Above it may be a title."""
    wanted = {folded(name) for name in columns}
    candidates = [
        (separator, line, cells)
        for separator in SEPARATORS
        for line, cells in islice(_records(text, separator), HEADER_WITHIN_ROWS)
        if isinstance(cells, list)
    ]
    if found := [entry for entry in candidates if wanted <= set(map(folded, entry[2]))]:
        separator, line, cells = min(found, key=lambda entry: (len(entry[2]) == 1, entry[1], -len(entry[2])))
        # With one column, a comma is part of the text.
        return separator if len(cells) > 1 else "\t", line, cells

    def likeness(entry: tuple[str, int, list[str]]) -> tuple[int, bool, int]:
        return len(wanted & set(map(folded, entry[2]))), sum(map(bool, entry[2])) > 1, -entry[1]

    raise _missing_column(path, columns, max(candidates, key=likeness)[2] if candidates else [])


def _records(text: str, separator: str, after: int = 0) -> Iterator[tuple[int, list[str] | str]]:
    """Each row that is not blank, with its first line: its cells, or what is wrong with it."""
    source, line = io.StringIO(text), 1
    while (start := source.tell()) < len(text):
        reader = csv.reader(source, delimiter=separator, strict=True, skipinitialspace=separator != "\t")
        cells: list[str] | str
        try:
            cells, length = next(reader), reader.line_num
        except csv.Error as error:
            # An open quote would swallow the rows below it, so go back and take this line alone.
            source.seek(start)
            raw, length = source.readline().rstrip("\n"), 1
            if len(raw) > MAX_ROW_CHARACTERS:
                cells = f"longer than {MAX_ROW_CHARACTERS:,} characters"
            elif separator == "\t":
                cells = raw.split("\t")  # Many programs write TSV in which a quote is just a character.
            elif re.fullmatch(rf'(\s*("(?:[^"]|"")*+"\s*|[^"{separator}]*)({re.escape(separator)}|$))*+', raw):
                cells = next(csv.reader([raw], delimiter=separator, skipinitialspace=True))  # Spaces after a quote
            else:
                cells = f"a quote is not closed, or is not doubled inside a quoted cell ({error})"
        if line > after and (isinstance(cells, str) or any(cell.strip() for cell in cells)):
            yield line, cells
        line += length


def _missing_column(path: Path, columns: Sequence[str], header: Sequence[str]) -> ProblemError:
    header = [cell.strip()[:40] for cell in header if cell.strip()]
    name = next((name for name in columns if folded(name) not in map(folded, header)), columns[0])
    error = MissingColumn(f"{path} has no column {name!r}.{suggestion(name, header)} Its columns: {listing(header)}")
    error.column = name
    return error
