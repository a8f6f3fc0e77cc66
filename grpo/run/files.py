"""Writing so that a crash or a full disk leaves the old contents or the new, never a mixture."""

import filecmp
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from grpo.errors import SetupError, TrainingError

PARTIAL = ".typed-grpo.partial"  # What has this ending is deleted unseen, so it must be one that nobody else uses.
NEARLY_FULL = 2**30  # Bytes free


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a path at which to build a file or folder, then moves that into place.

    It keeps the old one's permissions, and a folder keeps whatever else was in it. A link is replaced, not followed.
    """
    partial = _scratch(target) / target.name
    try:
        recover(target)
        partial.parent.mkdir(mode=0o700, parents=True)
        yield partial
        for path in (*partial.rglob("*"), partial):
            _sync(path)
            _copy_permissions(target / path.relative_to(partial), path)
        if target.is_dir() and partial.is_dir():  # A folder cannot be renamed over another, so the old one steps aside.
            target.replace(_previous(target))
        partial.replace(target)
        _sync(target.parent)
        recover(target)
    except Exception as error:
        with suppress(OSError):
            recover(target)
        # torch and safetensors each report a full disk by an error of their own. A ValueError is about the contents.
        if isinstance(error, ValueError | TrainingError):
            raise
        raise unwritable(target, error) from error


def recover(target: Path) -> None:
    """Ends a replacement. If a folder has stepped aside, it comes back, unless its successor is in place."""
    previous = _previous(target)
    if os.path.lexists(previous) and not target.exists():
        previous.replace(target)
    elif previous.is_dir():
        _move_missing(previous, target)
        discard(previous)
    delete(_scratch(target))


def _scratch(target: Path) -> Path:
    return target.with_name(target.name + PARTIAL)


def _previous(target: Path) -> Path:
    return _scratch(target) / f"{target.name}.previous"


def _move_missing(old: Path, new: Path) -> None:
    if old.is_dir() and not old.is_symlink():
        for entry in list(old.iterdir()):
            if os.path.lexists(new / entry.name):
                _move_missing(entry, new / entry.name)
            else:
                entry.replace(new / entry.name)


def _copy_permissions(old: Path, new: Path) -> None:
    if not old.exists() or old.is_dir() != new.is_dir():
        return
    shutil.copystat(old, new)  # Unlike `copymode`, with any access control list
    os.utime(new)
    if new.stat().st_gid != old.stat().st_gid:
        try:
            os.chown(new, -1, old.stat().st_gid)
        except PermissionError:  # What the old group could do must not pass to ours.
            new.chmod(new.stat().st_mode & 0o700)


def same_weights(first: Path, second: Path) -> bool:
    names = [path.name for path in first.glob("*.safetensors")]
    return bool(names) and filecmp.cmpfiles(first, second, names, shallow=False)[0] == names


def unwritable(path: Path, error: Exception) -> TrainingError:
    cause = getattr(error, "strerror", None) or str(error)
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    advice = " The disk is nearly full." if shutil.disk_usage(folder).free < NEARLY_FULL else ""
    return TrainingError(f"cannot write {path}: {cause}. What was there before is intact.{advice}")


def discard(folder: Path) -> None:
    """Renamed first, so that a half-deleted folder is never taken for a whole one."""
    doomed = folder.with_name(f"{folder.name}.old{PARTIAL}")
    delete(doomed)
    delete(folder.replace(doomed))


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


def delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def _sync(path: Path) -> None:
    if os.name == "posix":  # Windows can open neither a folder nor a read-only file for this.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
