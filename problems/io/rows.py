"""A table's rows and header, whatever kind of file they came from."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from problems.record import ProblemError, listing, suggestion

HEADER_WITHIN_ROWS = 50


class MissingColumn(ProblemError):
    column = ""


class NoValue(str):
    """A cell that cannot be read: a workbook's error such as #N/A, a formula that was never computed, or raw bytes."""


@dataclass(frozen=True)
class Row:
    line: int  # Where it starts
    cells: dict[str, Any]  # The wanted columns, under the names by which they were asked for
    fault: str | None = None
    names: Sequence[str] = ()  # Of every column, as typed
    values: Sequence[Any] = ()  # One for each of those

    def by_name(self) -> dict[str, Any]:
        """Every column that has a name, under that name in lower case."""
        named = [(name, value) for name, value in zip(self.names, self.values, strict=True) if name.strip()]
        return {folded(name): None if isinstance(value, NoValue) else as_json(value) for name, value in named}


def as_json(value: Any) -> Any:
    """A cell as JSON can hold it: a date or a decimal becomes text, and NaN an empty cell."""
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, bytes):  # Hive and older Spark store text so.
        try:
            return value.decode()
        except UnicodeError:
            return NoValue(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    return value if isinstance(value, str | int | None) else str(value)


def folded(text: str) -> str:
    """Text without the differences that a person would not mean: case, spacing and Unicode composition."""
    composed = text if text.isascii() else unicodedata.normalize("NFKC", text).replace("\u200b", "")
    return " ".join(composed.casefold().split())


@dataclass(frozen=True)
class Header:
    line: int
    names: Sequence[str]

    def has(self, columns: Sequence[str]) -> bool:
        return set(map(folded, columns)) <= set(map(folded, self.names))

    def places(self, path: Path, columns: Sequence[str]) -> dict[str, int]:
        """Where each wanted column is. An exact name wins over one in another letter case."""
        if not self.has(columns):
            raise missing_column(path, columns, [self])
        places = {}
        for column in columns:
            alike = [place for place, name in enumerate(self.names) if folded(name) == folded(column)]
            places[column], *others = [place for place in alike if self.names[place].strip() == column] or alike
            if others:
                raise ProblemError(f"{path}, line {self.line}: two columns are called {column!r}. Rename one.")
        return places

    @property
    def filled(self) -> list[str]:
        return [name.strip() for name in self.names if name.strip()]


def skip_title(
    path: Path, columns: Sequence[str], header: Header, above: Sequence[Header], notes: list[str], every_row: bool
) -> None:
    """Notes that the rows above the header are left out.

    But what seems a header may be a row that happens to spell a column's name. So where every row is wanted, those
    above it are left out only if they cannot be a table themselves.
    """
    if not above:
        return
    if len(header.filled) == 1:
        may_be_data = sum(len(row.filled) for row in above) > 1 or header.filled != list(columns)
    else:
        may_be_data = any(len(row.filled) >= len(header.filled) for row in above)
    if every_row and may_be_data:
        doubt = f"line {header.line} may be the header, or a row under {listing(above[0].filled)[:80]!r}"
        raise MissingColumn(f"{path}: {doubt}. Delete any title above the header, or name the first line's column.")
    notes.append(f"{path}: the header is line {header.line}, and what is above it was left out.")


def missing_column(path: Path, columns: Sequence[str], candidates: Sequence[Header]) -> ProblemError:
    """The error, with the columns of whichever row looks most like the header that was meant."""
    if not columns:
        return ProblemError(f"{path} has no header that can be read")

    def likeness(header: Header) -> tuple[int, bool, int]:
        return sum(header.has([column]) for column in columns), len(header.filled) > 1, -header.line

    header = max(candidates, key=likeness, default=Header(0, []))
    column = next((column for column in columns if not header.has([column])), columns[0])
    names = [name[:40] for name in header.filled]
    error = MissingColumn(f"{path} has no column {column!r}.{suggestion(column, names)} Its columns: {listing(names)}")
    error.column = column
    return error
