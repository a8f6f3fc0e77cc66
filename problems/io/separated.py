"""CSV and TSV as people save them: with any usual separator, a title above the header, or a stray quote."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, dropwhile, islice, tee
from pathlib import Path
from typing import NamedTuple

from problems.io.rows import HEADER_WITHIN_ROWS, Header, Row, folded, missing_column, skip_title
from problems.io.strict_json import MAX_ROW_CHARACTERS, TOO_LONG

SEPARATORS = ",\t;|"


class Record(NamedTuple):
    """One line of the file, or several where a quoted cell has line breaks."""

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


def separated_rows(
    path: Path, lines: Iterable[str], columns: Sequence[str], notes: list[str], every_row: bool
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines, opening = tee(lines)
    top = _find_header(path, opening, columns, notes, every_row)
    del opening  # Or `tee` would keep every line for it.
    header, places = top.cells, top.as_header.places(path, columns)
    separator = top.separator if len(header) > 1 else "\t"  # With one column, a comma is part of the text.
    width = len(header) if every_row else max(place for place, name in enumerate(header) if name.strip()) + 1
    names, blank_lines = list(map(folded, header[:width])), list[int]()
    for record in dropwhile(lambda record: record.line <= top.line, _records(lines, separator, every_row)):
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
        filled = (record for record in _records(copy, separator) if record.fault or not _is_blank(record.cells))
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


def _records(lines: Iterable[str], separator: str, keep_spaces: bool = False) -> Iterator[Record]:
    coming, put_back, taken, line = iter(lines), deque[str](), list[str](), 1
    spaced_quote = re.compile(rf'(^|{re.escape(separator)}) +"')

    def next_line() -> str:
        taken.append(put_back.popleft() if put_back else next(coming, ""))
        return taken[-1]

    while first := next_line():
        skip_spaces = separator != "\t" and (not keep_spaces or bool(spaced_quote.search(first)))
        source = chain([first], iter(next_line, ""))
        try:
            cells, fault = (
                next(csv.reader(source, delimiter=separator, strict=True, skipinitialspace=skip_spaces)),
                None,
            )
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
