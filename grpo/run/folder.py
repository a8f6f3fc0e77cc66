"""Claiming a run's folder, so that one run never overwrites another and two never write at once."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from grpo.config import INCIDENTAL, Config
from grpo.errors import SetupError
from grpo.run.files import read_json, recover, write_json

VERSION = 1
RESULTS = ("metrics.jsonl", "completions.jsonl", "checkpoints", "model")


def claim(config: Config, max_steps: int, metadata: Mapping[str, Any], resumes_anything: bool) -> BaseFileLock:
    """Lock the folder and write its config.json. Of `metadata`, only "identity" and "code" must match to resume."""
    folder = Path(config.output_dir)
    lock = _lock(folder)
    try:
        for name in ("model", "best"):
            recover(folder / name)
        resolved = {
            "max_steps": max_steps,
            "epsilon_high": config.clip_high,
            "local_model": Path(config.model).exists(),
        }
        record = {"version": VERSION, "train": asdict(config), "resolved": resolved, **metadata}
        edited = [] if resumes_anything else check_same_run(config, metadata)
        write_json(folder / "config.json", record | {"edited": edited})
    except Exception:
        lock.release()  # A notebook keeps the traceback, and would keep the lock with it.
        raise
    return lock


def _lock(folder: Path) -> BaseFileLock:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.resolve() / ".lock", is_singleton=True, thread_local=False)
        lock.acquire(timeout=0)
    except Timeout:
        raise SetupError(f"another process is training in {folder}. Stop it, or choose another folder.") from None
    except OSError as error:
        raise SetupError(f"cannot use {folder} as the output folder: {error.strerror}") from error
    return lock


def check_same_run(config: Config, metadata: Mapping[str, Any]) -> list[str]:
    """Raises SetupError if the folder holds another run. Returns the functions that were edited in its course."""
    folder = Path(config.output_dir)
    stored = read_json(folder / "config.json", VERSION) if (folder / "config.json").exists() else None
    if not has_begun(folder):
        return []
    if stored is None:
        raise SetupError(f"{folder} holds results but no config.json. Choose another output folder.")
    if changes := _changes(stored, config, metadata["identity"]):
        weights = (
            folder / "model"
            if (folder / "model").is_dir()
            else max(folder.glob("checkpoints/step-*[0-9]"), default=None)
        )
        advice = f" To go on from that run's weights, set model to {weights}." if weights else ""
        raise SetupError(
            f"{folder} holds a different run ({'; '.join(changes)}). Choose another output folder.{advice}"
        )
    was, now = stored.get("code", metadata["code"]), metadata["code"]  # Older runs did not record theirs.
    edited = sorted(name for name in was | now if was.get(name) != now.get(name))
    if edited and not config.allow_code_change:
        advice = "Choose another output folder, or to go on all the same, set train.allow_code_change=true."
        raise SetupError(f"{folder} holds a run that began with other code for {', '.join(edited)}. {advice}")
    return sorted({*stored.get("edited", ()), *edited})


def check_writable(folder: Path) -> None:
    """What `claim` would find, without making the folder."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise SetupError(f"cannot use {folder} as the output folder: {nearest} is not a folder that can be written to")
    if (folder / ".lock").is_file():
        _lock(folder).release()


def has_begun(folder: Path) -> bool:
    """A run that failed before its first step left nothing to protect."""
    return any((folder / name).exists() for name in RESULTS)


def _changes(stored: Mapping[str, Any], config: Config, identity: Mapping[str, Any]) -> list[str]:
    # Going through Config gives its default to a setting that is newer than the stored run.
    was, now = asdict(Config(**stored["train"])), asdict(config)
    changed = [key for key in now if was[key] != now[key] and key not in INCIDENTAL]
    settings = [f"{key} was {was[key]!r}, now {now[key]!r}" for key in changed]
    return settings + [f"{key} changed" for key, value in stored["identity"].items() if identity.get(key) != value]
