"""A student's answers so far, kept beside the table, so that a repeat is computed once and a kill loses little."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from grpo.errors import SetupError, TrainingError
from judge.types import State

VERSION = 1
TABLE = "answers (key BLOB PRIMARY KEY, probabilities BLOB)"  # For free text, the reply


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


@contextmanager
def progress_at(path: Path, identity: list[Any]) -> Iterator[Progress]:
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
            yield Progress(database, identity)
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
