"""Writing so that a crash or a full disk leaves the old contents or the new, never a mixture."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from grpo.errors import SetupError, TrainingError

PARTIAL = ".partial"
NEARLY_FULL = 2**30  # Bytes free


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a path beside `target` at which to build a file or folder, then moves that into place."""
    partial = target.with_name(target.name + PARTIAL)
    try:
        recover(target)
        _delete(partial)
        target.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        for path in (*partial.rglob("*"), partial):
            _sync(path)
        if target.is_dir():  # A folder cannot be renamed over another, so the old one steps aside first.
            target.replace(_previous(target))
        partial.replace(target)
        _sync(target.parent)
        recover(target)
    except Exception as error:
        with suppress(OSError):
            recover(target)
            _delete(partial)
        # torch and safetensors each report a full disk by an error of their own. A ValueError is about the contents.
        if isinstance(error, ValueError | TrainingError):
            raise
        raise unwritable(target, error) from error


def recover(target: Path) -> None:
    """If a folder has stepped aside, it comes back, unless its successor is in place."""
    if (previous := _previous(target)).is_dir():
        discard(previous) if target.exists() else previous.replace(target)


def _previous(target: Path) -> Path:
    return target.with_name(f"{target.name}.previous{PARTIAL}")


def unwritable(path: Path, error: Exception) -> TrainingError:
    cause = getattr(error, "strerror", None) or str(error)
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    advice = " The disk is nearly full." if shutil.disk_usage(folder).free < NEARLY_FULL else ""
    return TrainingError(f"cannot write {path}: {cause}. What was there before is intact.{advice}")


def discard(folder: Path) -> None:
    """Renamed first, so that a half-deleted folder is never taken for a whole one."""
    doomed = folder.with_name(f"{folder.name}.old{PARTIAL}")
    _delete(doomed)
    _delete(folder.replace(doomed))


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path, version: int) -> dict[str, Any]:
    """One of our own files, of this format version or an earlier one."""
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error
    if not isinstance(value, dict) or not isinstance(value.get("version"), int):
        raise SetupError(f"{path} was not written by typed-grpo")
    if value["version"] > version:
        raise SetupError(f"{path} has format version {value['version']}, from a newer typed-grpo. Upgrade to open it.")
    return value


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


def _sync(path: Path) -> None:
    if os.name == "posix":  # Windows can open neither a folder nor a read-only file for this.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
