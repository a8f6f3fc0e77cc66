"""A run's folder: what its files are called, how far the run has come, and who may write there.

One run never overwrites another or a user's file, and two never write at once. Nothing here needs torch.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from grpo.config import INCIDENTAL, Config
from grpo.errors import SetupError
from grpo.run import logs, migrate
from grpo.run.files import read_json, recover, write_json

VERSION = 1
UPGRADES = {"config": migrate.config, "eval": migrate.result}
RESULTS = ("metrics.jsonl", "completions.jsonl", "checkpoints", "model")
# What a trainer replaces or cuts short, each with something that ours holds in its first bytes
VERSIONED, HEAD = b'"version"', 2**16
MARKS = dict.fromkeys(("config.json", "paths.json", "stopped.json", "wandb.json"), VERSIONED)
MARKS |= dict.fromkeys(RESULTS, b"")


class RunFolder:
    """Its JSON files go by their stems: `read("config")` reads config.json. docs/settings.md says what each holds."""

    def __init__(self, path: str | Path) -> None:
        self.path = path = Path(path)
        self.metrics, self.completions = path / "metrics.jsonl", path / "completions.jsonl"
        self.model, self.best = path / "model", path / "best"
        # `grpo train` adds these.
        self.generated, self.held_out = path / "generated.jsonl", path / "held-out.jsonl"
        self.judge_cache, self.anchor_cache = path / "judge.jsonl", path / "anchor-judge.jsonl"
        self.spending, self.wrong = path / "spend.jsonl", path / "wrong.csv"
        self._lock: BaseFileLock | None = None

    def __str__(self) -> str:
        return str(self.path)

    @property
    def exact_stage(self) -> "RunFolder":
        """A first stage on exact groups is a run of its own, inside this one."""
        return RunFolder(self.path / "exact")

    @property
    def warm_up_stage(self) -> "RunFolder":
        """So is the warm-up of a run on free text."""
        return RunFolder(self.path / "warm-up")

    def has(self, name: str) -> bool:
        return (self.path / f"{name}.json").is_file()

    def read(self, name: str, version: int = VERSION) -> dict[str, Any]:
        stored = read_json(self.path / f"{name}.json", version)
        return UPGRADES[name](stored) if name in UPGRADES else stored

    def write(self, name: str, value: Mapping[str, Any]) -> None:
        write_json(self.path / f"{name}.json", {"version": VERSION, **value})

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06d}"

    @property
    def latest_checkpoint(self) -> Path | None:
        return next(reversed(checkpoints(self.path)), None)

    @property
    def is_run(self) -> bool:
        """A run writes its config.json before all else."""
        return self.has("config") and {"train", "identity"} <= self.read("config").keys()

    @property
    def has_begun(self) -> bool:
        """A run that failed before its first step left nothing to protect."""
        return any((self.path / name).exists() for name in RESULTS)

    @property
    def has_begun_a_stage(self) -> bool:
        return self.has_begun or self.exact_stage.path.exists() or self.warm_up_stage.has_begun

    @property
    def begun_with(self) -> dict[str, Any]:
        """Its config.json, once a step has been made. Until then nothing binds it, and this is empty."""
        return self.read("config") if self.metrics.is_file() and self.is_run else {}

    def has_ended(self, max_steps: int) -> bool:
        """A model alone does not show that: it may be from `save_model`, in a run that was then killed."""
        steps = sum(1 for _ in logs.read(self.metrics)) if self.model.is_dir() else 0
        return steps > 0 and (steps == max_steps or self.has("stopped") or self.has("eval"))

    @property
    def is_examined(self) -> bool:
        """Whether `grpo train` has scored the model and given its verdict."""
        return self.model.is_dir() and self.has("eval")

    def reopen(self) -> None:
        """A run that had stopped has gone on, so its verdict is on a model that is no longer its last."""
        if not self.has("stopped"):
            return
        if self.wrong.exists():  # It may have the user's notes.
            self.wrong.replace(self.wrong.with_stem(f"wrong-at-step-{self.read('stopped')['step']}"))
        for name in ("eval", "stopped"):
            (self.path / f"{name}.json").unlink(missing_ok=True)

    def check_writable(self) -> None:
        """What `claim` would find, without making the folder."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            cause = f"{nearest} is not a folder that can be written to"
            raise SetupError(f"cannot use {self} as the output folder: {cause}")
        if (self.path / ".lock").is_file():
            self._locked().release()

    def claim(self, config: Config, record: Mapping[str, Any], resumes_anything: bool = False) -> None:
        """Locks the folder and writes config.json, which is `record` beside the settings."""
        self._lock = self._locked()
        try:
            recover(self.model)
            recover(self.best)
            history = {"edited": []} if resumes_anything else self.check_same_run(config, record)
            self.write("config", {"train": asdict(config), **record, **history})
        except Exception:
            self._lock.release()  # A notebook keeps the traceback, and would keep the lock with it.
            raise

    def release(self) -> None:
        if self._lock:
            self._lock.release(force=True)

    def check_same_run(self, config: Config, record: Mapping[str, Any]) -> dict[str, Any]:
        """Raises SetupError if the folder holds another run. Returns what config.json must keep of the run so far."""
        check_ours(self.path, MARKS)
        if not self.has_begun:
            return {"edited": []}
        stored = self.read("config")
        if changes := "; ".join(_changes(stored, config, record["identity"])):
            weights = self.model if self.model.is_dir() else self.latest_checkpoint
            advice = f" To go on from that run's weights, set model to {weights}." if weights else ""
            raise SetupError(f"{self} holds a different run ({changes}). Choose another output folder.{advice}")
        edited = _edited_functions(stored, record)
        if edited and not config.allow_code_change:
            advice = "Choose another output folder, or to go on all the same, set train.allow_code_change=true."
            change = f"other code for {', '.join(sorted(edited))}. The values that it captures count as its code."
            raise SetupError(f"{self} holds a run that began with {change} {advice}")
        captured = stored["captured"] | {name: values for name, values in record["captured"].items() if name in edited}
        return {"edited": sorted({*stored["edited"], *edited}), "captured": captured}

    def forget_state(self, captured: Mapping[str, Mapping[str, str]]) -> None:
        """A captured value that has changed during the run, as a counter or a cache does, is no setting of it."""
        stored = self.read("config")
        steady = {name: dict(was.items() & captured.get(name, {}).items()) for name, was in stored["captured"].items()}
        if steady != stored["captured"]:
            self.write("config", stored | {"captured": steady})

    def _locked(self) -> BaseFileLock:
        path = self.path / ".lock"
        if path.is_symlink() or (path.is_file() and path.stat().st_size):  # Locking would empty it.
            raise not_ours(path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(path.resolve(), is_singleton=True, thread_local=False)
            lock.acquire(timeout=0)
        except Timeout:
            raise SetupError(f"another process is training in {self}. Stop it, or choose another folder.") from None
        except OSError as error:
            raise SetupError(f"cannot use {self} as the output folder: {error.strerror}") from error
        return lock


def checkpoints(folder: Path) -> list[Path]:
    """The whole checkpoints in a run's folder, oldest first."""
    found = (path for path in (folder / "checkpoints").glob("step-*") if re.fullmatch(r"step-\d+", path.name))
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def _changes(stored: Mapping[str, Any], config: Config, identity: Mapping[str, Any]) -> list[str]:
    # Going through Config gives its default to a setting that is newer than the stored run.
    was, now = asdict(Config(**stored["train"])), asdict(config)
    model = Path(config.model)
    if model.parent.parent == Path(config.output_dir).resolve() and Path(was["model"]).parts[-2:] == model.parts[-2:]:
        was["model"] = config.model  # That of a first stage, which has moved with the run's folder
    changed = [key for key in now if was[key] != now[key] and key not in INCIDENTAL]
    settings = [f"{key} was {was[key]!r}, now {now[key]!r}" for key in changed]
    return settings + [f"{key} changed" for key, value in stored["identity"].items() if identity.get(key) != value]


def _edited_functions(stored: Mapping[str, Any], record: Mapping[str, Any]) -> set[str]:
    """Those with other code than they began with, or another value in a place that both records have."""
    was, now = record["code"] if stored["code"] is None else stored["code"], record["code"]
    edited = {name for name in was | now if was.get(name) != now.get(name)}
    for name, values in record["captured"].items():
        if any(values.get(place, value) != value for place, value in stored["captured"].get(name, {}).items()):
            edited.add(name)
    return edited


def check_ours(folder: Path, marks: Mapping[str, bytes]) -> None:
    """Raises SetupError if the folder holds something under one of these names that no run wrote."""
    is_run = RunFolder(folder).is_run
    for name, mark in marks.items():
        path = folder / name
        if os.path.lexists(path) and not (is_run and has_mark(path, mark)):
            raise not_ours(path)


def has_mark(path: Path, mark: bytes) -> bool:
    """A name with no suffix is one of our folders, and a name with one is a file."""
    if path.is_dir():
        return not path.suffix
    if path.is_symlink() or not path.suffix:
        return False
    with path.open("rb") as file:
        return mark in file.read(HEAD)


def not_ours(path: Path) -> SetupError:
    advice = "Move it, or choose another folder."
    return SetupError(f"{path} was not written by typed-grpo, which needs that name. {advice}")
