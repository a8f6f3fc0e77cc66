"""Listing, following and fetching the runs on a Modal volume."""

import io
import json
import math
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Any

from modal.exception import NotFoundError
from modal.types import FileEntryType

from grpo.errors import SetupError
from grpo.run.files import replacing
from launch.modal.container import HEARTBEAT, LOG, STATUS, VERSION, status
from launch.pipeline.report import check_folder

POLL = 5.0  # Seconds
ACTIVE = {"queued": 900.0, "running": 6 * HEARTBEAT}  # And the seconds of silence after which each is not believed
MARK = "modal-run.txt"  # In a fetched folder: whose copy it is


def state(volume: Any, name: str) -> str | None:
    """None if there is no such run. One whose container vanished never said so, but it has been silent too long."""
    stored = json.loads(_read(volume, f"{name}/{STATUS}") or "null")
    if stored is None:
        return None
    if stored["version"] > VERSION:
        raise SetupError(f"{name} was started by a newer typed-grpo. Upgrade to open it.")
    stale = time.time() - stored["time"] > ACTIVE.get(stored["state"], math.inf)
    return "interrupted" if stale else str(stored["state"])


def mark(volume: Any, name: str, now: str) -> None:
    with volume.batch_upload(force=True) as batch:
        batch.put_file(io.BytesIO(status(now)), f"/{name}/{STATUS}")


def listing(volume: Any) -> list[str]:
    entries = sorted(volume.listdir("/"), key=lambda entry: entry.mtime)
    rows = [(entry, state(volume, entry.path)) for entry in entries if entry.type == FileEntryType.DIRECTORY]
    return [f"{datetime.fromtimestamp(e.mtime):%Y-%m-%d %H:%M}  {now:<12} {e.path}" for e, now in rows if now]


def follow(volume: Any, name: str, show: Callable[[str], None]) -> str:
    """Passes on the run's output until it ends, and returns its state."""
    shown = 0
    while True:
        now, log = _known_state(volume, name), _read(volume, f"{name}/{LOG}")
        show(log[shown:].decode(errors="replace"))
        shown = max(shown, len(log))
        if now not in ACTIVE:
            return now
        time.sleep(POLL)


def fetch(volume: Any, name: str, folder: Path) -> str:
    """All but the checkpoints, which are large and serve only to resume. Returns the run's state."""
    now, mark = _known_state(volume, name), folder / MARK
    empty = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if not empty and not (mark.is_file() and mark.read_text() == name):
        raise SetupError(f"{folder} holds something else. Choose another folder with --out.")
    if (folder / "config.json").exists():
        check_folder(folder)
    if link := next((path for path in folder.rglob("*") if path.is_symlink() and path.is_dir()), None):
        raise SetupError(f"{link} is a link, through which files elsewhere would be replaced. Choose another --out.")
    with replacing(mark) as partial:
        partial.write_text(name)
    for entry in volume.listdir(name, recursive=True):
        path = PurePosixPath(entry.path.lstrip("/")).relative_to(name)
        wanted = not any(part == "checkpoints" or part.endswith((".lock", ".busy", ".partial")) for part in path.parts)
        if entry.type == FileEntryType.FILE and wanted:
            with replacing(folder / path) as partial, partial.open("wb") as file:
                file.writelines(volume.read_file(entry.path))
    return now


def _known_state(volume: Any, name: str) -> str:
    if (now := state(volume, name)) is None:
        raise SetupError(f"there is no run {name}. See `grpo modal --list`.")
    return now


def _read(volume: Any, path: str) -> bytes:
    try:
        return b"".join(volume.read_file(path))
    except (FileNotFoundError, NotFoundError):
        return b""
