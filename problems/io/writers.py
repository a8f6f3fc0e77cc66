"""Writing a table a row at a time, in the format that its name asks for. Text stays text in a spreadsheet."""

import csv
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from datetime import date, time, timedelta
from decimal import Decimal
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from judge.types import as_text
from problems.io.rows import as_json
from problems.record import ProblemError

Rows = Iterable[Sequence[Any]]
MAX_SHEET_ROWS, MAX_SHEET_CELL = 1_048_575, 32_767  # Excel's limits, in rows below a header and in characters
SHEET_DIGITS = 15  # Excel rounds a number that has more.
_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_LIKE_AN_ESCAPE = re.compile("_(?=x[0-9A-Fa-f]{4}_)")  # In a workbook, _x000D_ stands for a carriage return.
_FORMULA = re.compile(r"\s*[-=+@].|[\t\r]", re.DOTALL)
_NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?%?\s*")


def check_format(path: Path, header: Sequence[str] = ()) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise ProblemError(f"{path}: the name of a table must end in one of {', '.join(_WRITERS)}")
    twice = [name for name, count in Counter(header).items() if count > 1]
    if twice and path.suffix.lower() in (".jsonl", ".parquet"):
        raise ProblemError(f"two columns are called {twice[0]!r}. Rename one, or write a .csv or .xlsx.")


def write_table(path: Path, suffix: str, header: Sequence[str], rows: Rows, types: Mapping[str, Any] = {}) -> None:
    """`types` has Arrow's type for each column of a Parquet file that is not text."""
    _WRITERS[suffix.lower()](path, header, rows, types)


def defused(text: str) -> str:
    """With an apostrophe in front if a spreadsheet would run it as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _csv(path: Path, header: Sequence[str], rows: Rows, _: Any, separator: str = ",") -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(map(defused, header))
        writer.writerows([defused(_text(value)) for value in row] for row in rows)


def _json_lines(path: Path, header: Sequence[str], rows: Rows, _: Any) -> None:
    with path.open("w", encoding="utf-8") as file:
        for row in rows:
            file.write(json.dumps(dict(zip(header, as_json(row), strict=True)), ensure_ascii=False) + "\n")


def _workbook(path: Path, header: Sequence[str], rows: Rows, _: Any) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell(value: Any) -> Any:
        if _fits_a_sheet(value):
            return value
        if len(text := _text(value)) > MAX_SHEET_CELL or _NOT_XML.search(text):
            raise ProblemError(f"a workbook cannot hold the cell {text[:40]!r}. Write a .csv instead.")
        made = WriteOnlyCell(sheet, _LIKE_AN_ESCAPE.sub("_x005F_", text))
        # openpyxl would write only 16 of a float's 17 digits.
        made.data_type = "n" if isinstance(value, float) and math.isfinite(value) else "s"
        return made

    with closing(sheet):
        sheet.append(list(map(cell, header)))
        for number, row in enumerate(rows):
            if number == MAX_SHEET_ROWS:
                raise ProblemError(f"a workbook holds at most {MAX_SHEET_ROWS:,} rows. Write a .csv instead.")
            sheet.append(list(map(cell, row)))
    book.save(path)


def _fits_a_sheet(value: Any) -> bool:
    """Whether a workbook has a type for it that loses nothing."""
    if isinstance(value, int | Decimal):
        return len(Decimal(value).as_tuple().digits) <= SHEET_DIGITS
    if isinstance(value, date | time | timedelta):  # A sheet has milliseconds since 1900, in no time zone.
        is_finer = re.search(r"\.\d{3}0*[1-9]", str(value))
        return not is_finer and not getattr(value, "tzinfo", None) and getattr(value, "year", 1900) >= 1900
    return value is None


def _parquet(path: Path, header: Sequence[str], rows: Rows, types: Mapping[str, Any]) -> None:
    import pyarrow
    from pyarrow import parquet

    def column(name: str, values: Sequence[Any]) -> list[Any]:
        return [value if name in types or value is None else _text(value) for value in values]

    schema, coming = pyarrow.schema([(name, types.get(name, "string")) for name in header]), iter(rows)
    with parquet.ParquetWriter(path, schema) as writer:
        while batch := list(islice(coming, 4096)):
            writer.write_table(pyarrow.table(list(map(column, header, zip(*batch, strict=True))), schema=schema))


def _text(value: Any) -> str:
    return f"{value:f}" if isinstance(value, Decimal) else as_text(as_json(value))


_WRITERS: dict[str, Callable[..., None]] = {".csv": _csv, ".tsv": partial(_csv, separator="\t"), ".jsonl": _json_lines}
_WRITERS |= {".xlsx": _workbook, ".parquet": _parquet}
