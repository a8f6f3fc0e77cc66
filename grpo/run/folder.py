"""Claiming a run's folder, so that one run never overwrites another and two never write at once."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from grpo.config import INCIDENTAL, Config
from grpo.errors import SetupError
from grpo.run.files import read_json, write_json

VERSION = 1
RESULTS = ("metrics.jsonl", "completions.jsonl", "checkpoints", "model")


def claim(config: Config, max_steps: int, metadata: Mapping[str, Any]) -> BaseFileLock:
    """Lock the folder and write its config.json. Of `metadata`, only the table "identity" must match to resume."""
    folder = Path(config.output_dir)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.resolve() / ".lock", is_singleton=True, thread_local=False)
        lock.acquire(timeout=0)
    except Timeout:
        raise SetupError(f"another process is training in {folder}. Stop it, or choose another folder.") from None
    except OSError as error:
        raise SetupError(f"cannot use {folder} as the output folder: {error.strerror}") from error

    try:
        _record_settings(folder, config, max_steps, metadata)
    except Exception:
        lock.release()  # A notebook keeps the traceback, and would keep the lock with it.
        raise
    return lock


def _record_settings(folder: Path, config: Config, max_steps: int, metadata: Mapping[str, Any]) -> None:
    path = folder / "config.json"
    stored = read_json(path, VERSION) if path.exists() else None
    # A run that failed before its first step left nothing to protect.
    if any((folder / name).exists() for name in RESULTS):
        if stored is None:
            raise SetupError(f"{folder} holds results but no config.json. Choose another output folder.")
        if changes := _changes(stored, config, metadata["identity"]):
            raise SetupError(
                f"{folder} holds a different run ({'; '.join(changes)}). Choose another output folder; "
                f"to go on from that run's weights, set model to {folder / 'model'}."
            )
    resolved = {"max_steps": max_steps, "epsilon_high": config.clip_high, "local_model": Path(config.model).exists()}
    write_json(path, {"version": VERSION, "train": asdict(config), "resolved": resolved, **metadata})


def _changes(stored: Mapping[str, Any], config: Config, identity: Mapping[str, Any]) -> list[str]:
    # Going through Config gives its default to a setting that is newer than the stored run.
    was, now = asdict(Config(**stored["train"])), asdict(config)
    changed = [key for key in now if was[key] != now[key] and key not in INCIDENTAL]
    settings = [f"{key} was {was[key]!r}, now {now[key]!r}" for key in changed]
    return settings + [f"{key} changed" for key, value in stored["identity"].items() if identity.get(key) != value]
