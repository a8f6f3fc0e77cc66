"""A table's row, whatever kind of file it came from, and finding the wanted columns by their names."""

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
    """What a workbook's cell holds in place of a value: an error such as #N/A, or a formula that was never computed."""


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
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    return value if isinstance(value, str | int | None) else str(value)


def folded(text: str) -> str:
    """Text without the differences that a person would not mean: case, spacing and Unicode composition."""
    composed = text if text.isascii() else unicodedata.normalize("NFKC", text).replace("\u200b", "")
    return " ".join(composed.casefold().split())


def has_columns(header: Sequence[str], columns: Sequence[str]) -> bool:
    return set(map(folded, columns)) <= set(map(folded, header))


def places_of(path: Path, line: int, header: Sequence[str], columns: Sequence[str]) -> dict[str, int]:
    if not has_columns(header, columns):
        raise missing_column(path, columns, header)
    names, places = list(map(folded, header)), {}
    for name in columns:
        exact = [place for place, cell in enumerate(header) if cell.strip() == name]
        if len(exact) != 1 and names.count(folded(name)) > 1:
            raise ProblemError(f"{path}, line {line}: two columns are called {name!r}. Rename one.")
        places[name] = exact[0] if exact else names.index(folded(name))
    return places


def refuse_if_data(
    path: Path, columns: Sequence[str], header: Sequence[str], above: Sequence[Sequence[str]], strict: bool
) -> None:
    """What seems a header below a title may be a row that holds a column's name, and the rows above would be lost."""
    names, above = [cell.strip() for cell in header if cell.strip()], [cells for cells in above if any(cells)]
    if len(names) == 1 and above and (len(above) > 1 or names != list(columns)):
        raise missing_column(path, columns, above[0])
    for earlier in above if strict else ():
        if sum(map(bool, earlier)) >= max(2, len(names)):
            raise missing_column(path, columns, earlier)


def likeness(header: Sequence[str], columns: Sequence[str]) -> tuple[int, bool]:
    """How much a row looks like the header that was meant."""
    return len(set(map(folded, columns)) & set(map(folded, header))), sum(map(bool, header)) > 1


def missing_column(path: Path, columns: Sequence[str], header: Sequence[str]) -> ProblemError:
    header = [cell.strip()[:40] for cell in header if cell.strip()]
    if not columns:
        return ProblemError(f"{path} has no header that can be read")
    name = next((name for name in columns if folded(name) not in map(folded, header)), columns[0])
    error = MissingColumn(f"{path} has no column {name!r}.{suggestion(name, header)} Its columns: {listing(header)}")
    error.column = name
    return error
