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
VERSIONED = b'"version"'
# What a trainer replaces or cuts short, each with something that ours holds near its start
MARKS = dict.fromkeys(("config.json", "paths.json", "stopped.json", "wandb.json"), VERSIONED)
MARKS |= dict.fromkeys(RESULTS, b"")
HEAD = 2**16  # Bytes


def claim(config: Config, max_steps: int, metadata: Mapping[str, Any], resumes_anything: bool) -> BaseFileLock:
    """Lock the folder and write its config.json. Of `metadata`, "identity", "code" and "captured" must match."""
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
        history = {"edited": []} if resumes_anything else check_same_run(config, metadata)
        record.pop("functions", None)
        write_json(folder / "config.json", record | history)
    except Exception:
        lock.release()  # A notebook keeps the traceback, and would keep the lock with it.
        raise
    return lock


def forget_state(folder: Path, captured: Mapping[str, Mapping[str, str]]) -> None:
    """A value that has changed in the course of the run, as a counter or a cache does, is no setting of it."""
    record = read_json(folder / "config.json", VERSION)
    steady = {
        name: dict(values.items() & captured.get(name, {}).items()) for name, values in record["captured"].items()
    }
    if steady != record["captured"]:
        write_json(folder / "config.json", record | {"captured": steady})


def check_ours(folder: Path, marks: Mapping[str, bytes]) -> None:
    """Raises SetupError unless what has these names is a run's. A run writes its config.json before all else."""
    config = folder / "config.json"
    is_run = config.is_file() and {"train", "identity"} <= read_json(config, VERSION).keys()
    for name, mark in marks.items():
        path = folder / name
        if os.path.lexists(path) and not (is_run and has_mark(path, mark)):
            raise not_ours(path)


def has_mark(path: Path, mark: bytes) -> bool:
    if path.is_dir():
        return not path.suffix
    if path.is_symlink() or not path.suffix:
        return False
    with path.open("rb") as file:
        return mark in file.read(HEAD)


def not_ours(path: Path) -> SetupError:
    return SetupError(
        f"{path} was not written by typed-grpo, which needs that name. Move it, or choose another folder."
    )


def _lock(folder: Path) -> BaseFileLock:
    path = folder / ".lock"
    if path.is_symlink() or (path.is_file() and path.stat().st_size):  # Locking would empty it.
        raise not_ours(path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.resolve() / ".lock", is_singleton=True, thread_local=False)
        lock.acquire(timeout=0)
    except Timeout:
        raise SetupError(f"another process is training in {folder}. Stop it, or choose another folder.") from None
    except OSError as error:
        raise SetupError(f"cannot use {folder} as the output folder: {error.strerror}") from error
    return lock


def check_same_run(config: Config, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Raises SetupError if the folder holds another run. Returns what its config.json keeps of the run so far."""
    folder = Path(config.output_dir)
    check_ours(folder, MARKS)
    if not has_begun(folder):
        return {"edited": []}
    stored = read_json(folder / "config.json", VERSION)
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
    edited = {name for name in was | now if was.get(name) != now.get(name)}
    captured = stored.get("captured", {})
    for name, values in metadata["captured"].items():
        if any(values.get(place, value) != value for place, value in captured.get(name, {}).items()):
            edited.add(name)
        if name in edited:
            captured[name] = values
    if edited and not config.allow_code_change:
        advice = "Choose another output folder, or to go on all the same, set train.allow_code_change=true."
        change = f"other code for {', '.join(sorted(edited))}. The values that it captures count as its code."
        raise SetupError(f"{folder} holds a run that began with {change} {advice}")
    return {"edited": sorted({*stored.get("edited", ()), *edited}), "captured": captured}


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
