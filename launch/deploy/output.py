"""The user's table again, row for row, with columns added.

The student's answers so far are kept beside it, so that a repeat is computed once and a kill loses little.
"""

import hashlib
import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import count, islice
from pathlib import Path
from typing import Any

from grpo.errors import SetupError, TrainingError
from grpo.run.files import replacing
from judge.types import State
from launch.pipeline.start import tell
from problems.io.files import check_output
from problems.io.formats import arrow_types
from problems.io.questions import abridged
from problems.io.rows import Row, folded
from problems.io.writers import check_format, defused, write_table
from problems.record import ProblemError

CHUNK = 256  # Rows. More would batch a little better, and lose more to a kill.
MAX_COLUMNS = 16_384  # As in Excel. In JSON Lines, rows could each bring new ones without end.
VERSION, TABLE = 1, "answers (key BLOB PRIMARY KEY, probabilities BLOB)"  # For free text, the reply


class Progress:
    def __init__(self, database: sqlite3.Connection, identity: list[Any]) -> None:
        # Every key covers the identity, so that what another model left here is never taken for an answer.
        self._database, self._identity = database, json.dumps(identity)
        self.distinct, self.computed = 0, 0  # Answers that have been asked for, and those that were not on file

    def kept(self, name: str, states: Sequence[State], compute: Callable[[list[State]], list[bytes]]) -> list[bytes]:
        """Each state's answer to the question of this name. Only those that are not on file are computed."""
        keys = [hashlib.sha256((self._identity + json.dumps([name, state])).encode()).digest()[:16] for state in states]
        missing = {key: state for key, state in zip(keys, states, strict=True) if self._stored(key) is None}
        fresh = compute(list(missing.values()))
        with self._database as database:
            database.executemany("INSERT INTO answers VALUES (?, ?)", zip(missing, fresh, strict=True))
            self.distinct += database.executemany("INSERT OR IGNORE INTO met VALUES (?)", zip(keys)).rowcount
        self.computed += len(missing)
        return [self._stored(key) or b"" for key in keys]

    def _stored(self, key: bytes) -> bytes | None:
        found = self._database.execute("SELECT probabilities FROM answers WHERE key = ?", [key]).fetchone()
        return None if found is None else bytes(found[0])


class Output:
    """The table is read twice, so that a broken row stops the job before anything is computed or paid for."""

    def __init__(self, table: Path, out: Path, force: bool) -> None:
        check_format(out)
        self._table, self.path, self._stamp = table, out, _stamp(out)
        check_output(out, [table], may_exist=force and not out.is_dir())
        self._header: list[str] = []  # The user's columns
        self.added: dict[str, str] = {}  # Each new column's type, by its name
        self.rows = 0
        self.answers_file, self.spending_file = _scratch_files(out)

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

    @contextmanager
    def resuming(self, identity: list[Any]) -> Iterator[None]:
        """Opens `progress`, which holds the answers of the student of that `identity` until the job is done."""
        path = self.answers_file
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(path, timeout=0)) as database:
                database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
                if database.execute("PRAGMA user_version").fetchone()[0] > VERSION:
                    raise SetupError(f"{path} is from a newer typed-grpo. Upgrade, or delete it to start afresh.")
                database.executescript(f"""
                    PRAGMA user_version = {VERSION};
                    CREATE TABLE IF NOT EXISTS {TABLE};
                    CREATE TEMP TABLE met (key BLOB PRIMARY KEY) WITHOUT ROWID;
                """)
                self.progress = Progress(database, identity)
                yield
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY":
                raise SetupError(f"another process is using {path}. Stop it, or choose another --out.") from None
            raise TrainingError(f"cannot use {path}: {error}. If it is damaged, delete it to start afresh.") from error
        for scratch in filter(_is_scratch, (self.spending_file, path)):
            scratch.unlink()

    def write(
        self, rows: Iterator[tuple[Row, Any]], answer: Callable[[list[Any]], Iterator[list[Any]]], processes: Any
    ) -> dict[str, Any]:
        """Each row comes with what it asks, or None. `answer` gives the new cells for several. Returns the counts."""
        counts, started = {"rows": self.rows, "empty": 0}, time.perf_counter()

        def filled() -> Iterator[list[Any]]:
            while chunk := list(islice(rows, CHUNK)):
                answers = answer([asked for _, asked in chunk if asked is not None])
                for row, asked in chunk:
                    counts["empty"] += asked is None
                    yield self._cells(row) + ([None] * len(self.added) if asked is None else next(answers))
                bar.update(len(chunk))

        header, types = [*self._header, *self.added], arrow_types(self._table) | self.added
        with replacing(self.path.resolve()) as draft, processes.progress(self.rows, "row") as bar:
            write_table(draft, self.path.suffix, header, filled(), types)
            if _stamp(self.path) != self._stamp:
                advice = "Move it, or pass --force, and run this again: the answers are kept."
                raise SetupError(f"something else wrote {self.path} meanwhile, and it is left as it is. {advice}")
        counts |= {"distinct": self.progress.distinct, "computed": self.progress.computed}
        return {"out": str(self.path), "columns": list(self.added), "seconds": time.perf_counter() - started, **counts}

    def _cells(self, row: Row) -> list[Any]:
        if list(row.names) == self._header[: len(row.names)]:  # By place, as two columns may have one name
            return [*row.values, *[None] * (len(self._header) - len(row.names))]
        return list(map(dict(zip(row.names, row.values, strict=True)).get, self._header))


def _stamp(path: Path) -> tuple[int, int, int] | None:
    """It changes if the file is written or replaced."""
    status = path.stat() if path.exists() else None
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status else None


def _scratch_files(out: Path) -> tuple[Path, Path]:
    """For the answers and the judge's spending: those of an interrupted job, or else names that nobody has taken."""
    for number in count(1):
        stem = f"{out}.{number}" if number > 1 else out
        answers, journal, spending = (Path(f"{stem}.{kind}") for kind in ("progress", "progress-journal", "spend"))
        is_resumable = _is_scratch(answers) and (_is_scratch(spending) or not os.path.lexists(spending))
        if is_resumable or not any(map(os.path.lexists, (answers, journal, spending))):
            break
    return answers, spending


def _is_scratch(path: Path) -> bool:
    """Whether its contents show that a job wrote it."""
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:  # Not through SQLite, which may write to a database that it opens
        page = file.read(4096)
    holds_answers = page.startswith(b"SQLite format 3") and f"CREATE TABLE {TABLE}".encode() in page
    return holds_answers or page.startswith(b'{"version":1,"requests":')
