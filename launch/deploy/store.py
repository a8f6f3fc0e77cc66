"""A job's files: its table, and the answers so far, so that a repeat is computed once and a kill loses little.

Nothing here changes or deletes a file that it cannot show to be its own, but the one that --force names.
"""

import hashlib
import json
import os
import shutil
import sqlite3
from array import array
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from grpo.errors import SetupError, TrainingError
from grpo.run.files import unwritable

VERSION = 1
TABLE = "answers (key BLOB PRIMARY KEY, probabilities BLOB)"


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
                CREATE TABLE IF NOT EXISTS {TABLE};
                CREATE TEMP TABLE met (key BLOB PRIMARY KEY) WITHOUT ROWID;
            """)
            yield Answers(database, identity)
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY":
            raise SetupError(f"another process is using {path}. Stop it, or choose another --out.") from None
        raise TrainingError(f"cannot use {path}: {error}. If it is damaged, delete it to start afresh.") from error


def scratch_files(out: Path) -> tuple[Path, Path]:
    """For the answers and the spending: those of an interrupted job, or else names that nobody has taken."""
    for number in count(1):
        stem = f"{out}.{number}" if number > 1 else out
        progress, journal, spending = (Path(f"{stem}.{kind}") for kind in ("progress", "progress-journal", "spend"))
        is_resumable = _is_scratch(progress) and (_is_scratch(spending) or not os.path.lexists(spending))
        if is_resumable or not any(map(os.path.lexists, (progress, journal, spending))):
            break
    return progress, spending


def discard_scratch(*paths: Path) -> None:
    for path in filter(_is_scratch, paths):
        path.unlink()


def _is_scratch(path: Path) -> bool:
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:  # Not through SQLite, which may write to a database that it opens
        page = file.read(4096)
    is_store = page.startswith(b"SQLite format 3") and f"CREATE TABLE {TABLE}".encode() in page
    return is_store or page.startswith(b'{"version":1,"requests":')


def stamp_of(path: Path) -> tuple[int, int, int] | None:
    """It changes if the file is written or replaced."""
    if not path.exists():
        return None
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def publishing(out: Path, stamp: tuple[int, int, int] | None, job: bytes) -> Iterator[Path]:
    """Yields a private path at which to build `out`, and moves that into place if `out` still has this stamp.

    `job` is a hash. It gives a name that no user would choose, and by which a resumed job finds what a kill left.
    """
    target = out.resolve()
    folder = target.with_name(f"{job.hex()}.partial")
    try:
        folder.mkdir(0o700, exist_ok=True)
        yield (partial := folder / target.name)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if stamp_of(target) != stamp:
            raise FileExistsError
        if stamp:
            if (group := target.stat().st_gid) != partial.stat().st_gid:
                shutil.chown(partial, group=group)
            shutil.copystat(target, partial)  # Unlike copymode, this takes the access control list too.
            os.utime(partial)
        else:
            target.touch(exist_ok=False)  # Claims the name, or fails, in one step
        partial.replace(target)
    except FileExistsError:
        advice = "Move it, or pass --force, and run this again: the answers are kept."
        raise SetupError(f"something else wrote {out} meanwhile, and it is left as it is. {advice}") from None
    except OSError as error:
        raise unwritable(out, error) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)
