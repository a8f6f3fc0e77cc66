"""The student's answers so far, on disk. So a repeat is computed once, memory stays flat, and a kill loses little."""

import hashlib
import json
import sqlite3
from array import array
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from grpo.errors import SetupError, TrainingError

VERSION = 1


class Answers:
    def __init__(self, database: sqlite3.Connection, identity: Any) -> None:
        self._database, self._identity = database, json.dumps(identity)

    def key(self, *asked: Any) -> bytes:
        """It covers the model and its questions, so that what another left here is never taken for an answer."""
        return hashlib.sha256((self._identity + json.dumps(asked)).encode()).digest()[:16]

    def get(self, key: bytes) -> list[float] | None:
        found = self._database.execute("SELECT probabilities FROM answers WHERE key = ?", [key]).fetchone()
        return None if found is None else array("d", found[0]).tolist()

    def add(self, found: dict[bytes, list[float]]) -> None:
        rows = [(key, array("d", probabilities).tobytes()) for key, probabilities in found.items()]
        with self._database:
            self._database.executemany("INSERT INTO answers VALUES (?, ?)", rows)

    def is_new(self, key: bytes) -> bool:
        """True the first time that it is asked about this key since the store was opened."""
        return self._database.execute("INSERT OR IGNORE INTO met VALUES (?)", [key]).rowcount == 1


@contextmanager
def answers_at(path: Path, identity: Any) -> Iterator[Answers]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=0)) as database:
            database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
            if database.execute("PRAGMA user_version").fetchone()[0] > VERSION:
                raise SetupError(f"{path} is from a newer typed-grpo. Upgrade, or delete it to start afresh.")
            database.executescript(f"""
                PRAGMA user_version = {VERSION};
                CREATE TABLE IF NOT EXISTS answers (key BLOB PRIMARY KEY, probabilities BLOB);
                CREATE TEMP TABLE met (key BLOB PRIMARY KEY) WITHOUT ROWID;
            """)
            yield Answers(database, identity)
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY":
            raise SetupError(f"another process is using {path}. Stop it, or choose another --out.") from None
        raise TrainingError(f"cannot use {path}: {error}. If it is damaged, delete it to start afresh.") from error
