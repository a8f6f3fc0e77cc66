"""A student's answers so far, kept beside the table, so that a repeat is computed once and a kill loses little."""

import hashlib
import json
import os
import sqlite3
from array import array
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from grpo.errors import SetupError, TrainingError
from judge.types import Probabilities, State
from launch.student.card import StudentSpec
from problems.record import Problem

if TYPE_CHECKING:
    from launch.student.model import Student

VERSION = 1
TABLE = "answers (key BLOB PRIMARY KEY, probabilities BLOB)"  # Empty for a state that is too long for the student


class Progress:
    def __init__(self, database: sqlite3.Connection, student: "Student", spec: StudentSpec) -> None:
        self._database, self._student, self._questions = database, student, spec.questions
        # Every key covers this, so that what another model left here is never taken for an answer.
        described = TypeAdapter(StudentSpec).dump_python(spec, mode="json", exclude={"public"})
        self._identity = json.dumps([student.revision, described])
        self.distinct, self.computed = 0, 0  # Answers that have been asked for, and those that were not on file

    def answers(self, name: str, states: Sequence[State]) -> list[Probabilities | None]:
        """To the question of this name. None for a state that is too long."""
        question, options = self._questions[name], self._questions[name].options()
        keys = [hashlib.sha256((self._identity + json.dumps([name, state])).encode()).digest()[:16] for state in states]
        missing = {key: state for key, state in zip(keys, states, strict=True) if self._stored(key) is None}
        fresh = self._student.answers([Problem.model_construct(state=s, question=question) for s in missing.values()])
        packed = [array("d", [answer[option] for option in options]).tobytes() if answer else b"" for answer in fresh]
        with self._database as database:
            database.executemany("INSERT INTO answers VALUES (?, ?)", zip(missing, packed, strict=True))
            self.distinct += database.executemany("INSERT OR IGNORE INTO met VALUES (?)", zip(keys)).rowcount
        self.computed += len(missing)
        return [dict(zip(options, row, strict=True)) if row else None for row in map(self._stored, keys)]

    def _stored(self, key: bytes) -> list[float] | None:
        found = self._database.execute("SELECT probabilities FROM answers WHERE key = ?", [key]).fetchone()
        return None if found is None else array("d", found[0]).tolist()


@contextmanager
def progress_at(path: Path, student: "Student", spec: StudentSpec) -> Iterator[Progress]:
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
            yield Progress(database, student, spec)
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY":
            raise SetupError(f"another process is using {path}. Stop it, or choose another --out.") from None
        raise TrainingError(f"cannot use {path}: {error}. If it is damaged, delete it to start afresh.") from error


def scratch_files(out: Path) -> tuple[Path, Path]:
    """For the answers and the judge's spending: those of an interrupted job, or else names that nobody has taken."""
    for number in count(1):
        stem = f"{out}.{number}" if number > 1 else out
        answers, journal, spending = (Path(f"{stem}.{kind}") for kind in ("progress", "progress-journal", "spend"))
        is_resumable = is_scratch(answers) and (is_scratch(spending) or not os.path.lexists(spending))
        if is_resumable or not any(map(os.path.lexists, (answers, journal, spending))):
            break
    return answers, spending


def is_scratch(path: Path) -> bool:
    """Whether its contents show that a job wrote it."""
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:  # Not through SQLite, which may write to a database that it opens
        page = file.read(4096)
    holds_answers = page.startswith(b"SQLite format 3") and f"CREATE TABLE {TABLE}".encode() in page
    return holds_answers or page.startswith(b'{"version":1,"requests":')
