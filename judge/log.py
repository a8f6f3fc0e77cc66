"""An append-only JSON Lines file that several processes can share, and that outlives any of them being killed.

A record is acknowledged when `append` returns. Bytes once written are never changed: a line that a killed writer left
unfinished is closed off by the next writer, and readers skip it.
"""

import logging
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson
from filelock import lock_descriptor

# Ends a torn line, and tells readers that it was an interrupted write rather than damage to a whole record.
TORN = b" <torn>\n"
OPENING = b'{"version":'  # Of every record
REPORTED_LINES = 5

logger = logging.getLogger(__name__)


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.damaged: list[int] = []  # Numbers of the lines that could not be read
        self._offset = self._lines = 0

    def append(self, record: dict[str, Any]) -> None:
        line = orjson.dumps(record) + b"\n"
        if not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab+") as file:
            lock_descriptor(file.fileno(), poll_interval=0.001)  # Closing the file flushes it, and then unlocks it.
            if end := file.seek(0, os.SEEK_END):
                file.seek(end - 1)
                if file.read(1) != b"\n":
                    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as whole:
                        last = whole[whole.rfind(b"\n") + 1 :]
                    line = (b"\n" if parse_line(last) is not None else TORN) + line
            file.write(line)

    def read_new(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each record that this object has not yet yielded, with its offset."""
        if not self.path.exists() or self.path.stat().st_size == self._offset:
            return
        known = len(self.damaged)
        with self.path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                offset, record = self._offset, parse_line(line)
                if record is None and not line.endswith(b"\n"):
                    break  # Torn, or still being written.
                self._offset += len(line)
                self._lines += line.endswith(b"\n")
                if record is not None:
                    yield offset, record
                elif is_damaged(line):
                    self.damaged.append(self._lines)
        if found := self.damaged[known:]:
            shown = ", ".join(map(str, found[:REPORTED_LINES])) + (", ..." if found[REPORTED_LINES:] else "")
            logger.warning(f"Warning: {self.path}: skipped {len(found)} damaged lines ({shown}). The rest was read.")

    def is_blank_or_torn(self) -> bool:
        """For a file in which no record was found: whether it can be one of ours, cut off in its first write."""
        if not self.path.exists():
            return True
        with self.path.open("rb") as file:
            start = file.read(len(OPENING)).removeprefix(b"\xef\xbb\xbf").split(b" <")[0].strip()
        return not self.damaged and OPENING.startswith(start)

    def read_at(self, offset: int) -> dict[str, Any]:
        with self.path.open("rb") as file:
            file.seek(offset)
            return parse_line(file.readline()) or {}


def is_damaged(line: bytes) -> bool:
    """For a line that is no record: whether it is neither blank nor an interrupted write."""
    return line.endswith(b"\n") and bool(line.strip()) and not line.rstrip().endswith(TORN.strip())


def parse_line(line: bytes) -> dict[str, Any] | None:
    try:
        record = orjson.loads(line.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError:
        return None
    return record if isinstance(record, dict) else None
