"""The user's table again, row for row, with columns added."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from grpo.errors import SetupError
from grpo.run.files import replacing
from launch.deploy.progress import Progress
from launch.pipeline.start import tell
from problems.io.files import check_output
from problems.io.formats import arrow_types
from problems.io.questions import abridged
from problems.io.rows import Row, folded
from problems.io.writers import check_format, defused, write_table
from problems.record import ProblemError

CHUNK = 256  # Rows. More would batch a little better, and lose more to a kill.
MAX_COLUMNS = 16_384  # As in Excel. In JSON Lines, rows could each bring new ones without end.


class Output:
    """The table is read twice, so that a broken row stops the job before anything is computed or paid for."""

    def __init__(self, table: Path, out: Path, force: bool) -> None:
        check_format(out)
        self._table, self.path, self._stamp = table, out, _stamp(out)
        check_output(out, [table], may_exist=force and not out.is_dir())
        self._header: list[str] = []  # The user's columns
        self.added: dict[str, str] = {}  # Each new column's type, by its name
        self.rows = 0

    def survey(self, rows: Iterable[Row], added: dict[str, str], notes: list[str]) -> None:
        """Finds the header, which in JSON any row may add to. If it has one of our names, all of ours get a number."""
        tell(f"Reading {self._table}.")
        formulas = 0  # The user's cells that a spreadsheet would run
        for row in rows:
            self.rows += 1
            formulas += sum(isinstance(cell, str) and defused(cell) != cell for cell in row.values)
            if list(row.names[: len(self._header)]) == self._header:
                self._header = list(row.names)
            else:
                known = set(self._header)
                self._header += [name for name in row.names if name not in known]
            if len(self._header) > MAX_COLUMNS:
                raise ProblemError(f"{self._table} has more than {MAX_COLUMNS:,} columns")
        if not self.rows:
            raise ProblemError(f"{self._table} has a header and no rows")

        suffixes, used = (f"_{number}" if number > 1 else "" for number in count(1)), set(map(folded, self._header))
        suffix = next(end for end in suffixes if not any(folded(name + end) in used for name in added))
        self.added = {name + suffix: kind for name, kind in added.items()}
        check_format(self.path, [*self._header, *self.added])
        tell(*abridged(notes))
        if formulas and self.path.suffix.lower() in (".csv", ".tsv"):
            tell(f"{formulas:,} cells get an apostrophe in front, so that no spreadsheet runs them as formulas.")

    def write(self, rows: Iterator[tuple[Row, Sequence[Any]]]) -> None:
        """Each row comes with its new cells."""
        header, cells = [*self._header, *self.added], ([*self._cells(row), *new] for row, new in rows)
        with replacing(self.path.resolve()) as draft:
            write_table(draft, self.path.suffix, header, cells, arrow_types(self._table) | self.added)
            if _stamp(self.path) != self._stamp:
                advice = "Move it, or pass --force, and run this again: the answers are kept."
                raise SetupError(f"something else wrote {self.path} meanwhile, and it is left as it is. {advice}")

    def account(self, progress: Progress, seconds: float) -> dict[str, Any]:
        counts = {"rows": self.rows, "distinct": progress.distinct, "computed": progress.computed}
        return {"out": str(self.path), "columns": list(self.added), "seconds": seconds, **counts}

    def _cells(self, row: Row) -> list[Any]:
        if list(row.names) == self._header[: len(row.names)]:  # By place, as two columns may have one name
            return [*row.values, *[None] * (len(self._header) - len(row.names))]
        return list(map(dict(zip(row.names, row.values, strict=True)).get, self._header))


def _stamp(path: Path) -> tuple[int, int, int] | None:
    """It changes if the file is written or replaced."""
    status = path.stat() if path.exists() else None
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status else None
