"""CSV and TSV as people save them: with any usual separator, a title above the header, or a stray quote."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, tee
from pathlib import Path

from problems.io.rows import (
    HEADER_WITHIN_ROWS,
    Row,
    folded,
    has_columns,
    likeness,
    missing_column,
    places_of,
    refuse_if_data,
)
from problems.io.strict_json import MAX_ROW_CHARACTERS

SEPARATORS = ",\t;|"


def separated_rows(
    path: Path, lines: Iterable[str], columns: Sequence[str], notes: list[str], every_row: bool
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    (separator, header_line, header), lines = _find_header(path, lines, columns, every_row)
    names, places = list(map(folded, header)), places_of(path, header_line, header, columns)
    width = len(header) if every_row else max(place for place, name in enumerate(names) if name) + 1
    if every_row and header_line > 1:
        notes.append(f"{path}: the header is line {header_line}, and what is above it was left out.")
    blank_lines: list[int] = []
    header_text = ""
    for line, cells, text in _records(lines, separator, keep_spaces=every_row):
        header_text = text if line == header_line else header_text
        if line <= header_line or (not every_row and _is_blank(cells)):
            continue
        if isinstance(cells, str):
            yield Row(line, {}, cells)
        elif not cells:  # In a table of one column, a blank line is an empty row, unless it ends the file.
            blank_lines += [line] * (width == 1)
        elif [folded(cell) for cell in cells[:width]] == names[:width] and width > 1 and not every_row:
            notes.append(f"{path}, line {line}: skipped a repeat of the header")
        elif not _is_blank(cells[width:]):
            fault = f"has {len(cells)} cells and the header {width}. Put quotes around text with {separator!r} in it."
            yield Row(line, {}, fault)
        elif not every_row and len(cells) <= max(places.values(), default=0):
            yield Row(line, {}, f"has only {len(cells)} of the header's {width} cells")
        else:
            if _swallows_rows(text, separator, width):
                notes.append(
                    f"{path}, line {line}: a quoted cell holds what look like whole rows. Is a quote left open?"
                )
            if f"{separator} " not in header_text and (name := _cut_short(text, separator, places)):
                advice = f"If that {separator!r} is part of the text, put quotes around it."
                notes.append(f"{path}, line {line}: the cell after {name!r} starts with a space. {advice}")
            yield from (Row(blank, dict.fromkeys(places, ""), None, header, [""]) for blank in blank_lines)
            blank_lines, values = [], (cells + [""] * len(header))[: len(header)]
            yield Row(line, {name: values[place] for name, place in places.items()}, None, header, values)


def _swallows_rows(text: str, separator: str, width: int) -> bool:
    """Prose has a space after a comma, and a row has none."""
    lines = text.splitlines()
    counts = (own.count(separator) - own.count(f"{separator} ") for own in lines)
    return len(lines) > 1 and sum(count >= max(1, width - 1) for count in counts) > len(lines) / 2


def _cut_short(text: str, separator: str, places: dict[str, int]) -> str | None:
    """A wanted column whose text seems to go on in the next cell."""
    if f"{separator} " not in text or '"' in text:
        return None
    cells = [*text.split(separator), ""]
    is_spaced = [cell.startswith(" ") and bool(cell.strip()) for cell in cells]
    return next((name for name, place in places.items() if place + 1 < len(cells) and is_spaced[place + 1]), None)


def _find_header(
    path: Path, lines: Iterable[str], columns: Sequence[str], strict: bool
) -> tuple[tuple[str, int, list[str]], Iterator[str]]:
    """The first row that, under some separator, names every wanted column; and the lines again, from the top."""
    separators = sorted(SEPARATORS, key=lambda own: own != "\t") if path.suffix.lower() == ".tsv" else SEPARATORS
    again, *copies = tee(lines, len(separators) + 1)
    candidates = []
    for separator, copy in zip(separators, copies, strict=True):
        filled = (record for record in _records(copy, separator) if not _is_blank(record[1]))
        opening = islice(filled, HEADER_WITHIN_ROWS)
        candidates += [(separator, line, cells, text) for line, cells, text in opening if isinstance(cells, list)]
    if found := [entry for entry in candidates if has_columns(entry[2], columns)]:
        first = min(line for _, line, _, _ in found)
        # A title may be a column's name, but a message such as "call, text, or write" is no header below it.
        found = [own for own in found if own[1] == first or (columns and f"{own[0]} " not in own[3])]
        separator, line, cells, _ = min(found, key=lambda entry: (len(entry[2]) == 1, entry[1], -len(entry[2])))
        above = [
            own[2] for own in candidates if own[0] == separator and own[1] < line and f"{separator} " not in own[3]
        ]
        refuse_if_data(path, columns, cells, above, strict)
        # With one column, a comma is part of the text.
        return (separator if len(cells) > 1 else "\t", line, cells), again
    nearest = max(candidates, key=lambda entry: (likeness(entry[2], columns), -entry[1]), default=("", 0, [], ""))
    raise missing_column(path, columns, nearest[2])


def _records(
    lines: Iterable[str], separator: str, keep_spaces: bool = False
) -> Iterator[tuple[int, list[str] | str, str]]:
    """For each row: its first line; its cells, or what is wrong with it; and its text."""
    coming, put_back, taken, line = iter(lines), deque[str](), list[str](), 1
    spaced_quote = re.compile(rf'(^|{re.escape(separator)}) +"')

    def source() -> Iterator[str]:
        yield taken[0]
        while more := put_back.popleft() if put_back else next(coming, ""):
            taken.append(more)
            yield more

    while first := put_back.popleft() if put_back else next(coming, ""):
        taken[:] = [first]
        skip_spaces = separator != "\t" and (not keep_spaces or bool(spaced_quote.search(first)))
        cells: list[str] | str
        try:
            cells = next(csv.reader(source(), delimiter=separator, strict=True, skipinitialspace=skip_spaces))
        except csv.Error as error:
            # An open quote would swallow the rows below it, so go back and take this line alone.
            put_back.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells = _one_line(first.rstrip("\n"), separator, error)
        yield line, cells, "".join(taken)
        line += len(taken)


def _one_line(raw: str, separator: str, error: csv.Error) -> list[str] | str:
    if len(raw) > MAX_ROW_CHARACTERS:
        return f"longer than {MAX_ROW_CHARACTERS:,} characters"
    if separator == "\t":
        return raw.split("\t")  # Many programs write TSV in which a quote is just a character.
    if re.fullmatch(rf'(\s*("(?:[^"]|"")*+"\s*|[^"{separator}]*)({re.escape(separator)}|$))*+', raw):
        return next(csv.reader([raw], delimiter=separator, skipinitialspace=True))  # Spaces after a quote
    return f"a quote is not closed, or is not doubled inside a quoted cell ({error})"


def _is_blank(cells: list[str] | str) -> bool:
    return isinstance(cells, list) and not any(cell.strip() for cell in cells)
