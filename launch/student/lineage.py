"""trained.json: hashes of all that a model and its parents were trained on, so that none of it is ever held out."""

import hashlib
import os
import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from grpo.errors import SetupError, TrainingError
from grpo.run.files import read_json, write_json
from launch.student.card import trained_folder
from problems.io.rows import folded
from problems.plain import Item
from problems.prepare.split import LATEST_SPLIT, state_key

FILE, VERSION = "trained.json", 1
TELLING, MIN_ROWS = 0.95, 10  # The share of a column's cells that must differ, and how many that must be


@dataclass(frozen=True)
class Lineage:
    states: frozenset[str] = frozenset()
    split: int = LATEST_SPLIT  # The version of the rule by which its held-out rows were chosen
    known: bool = True  # False if it was trained on rows of which there is no record

    def has(self, item: Item) -> bool:
        return bool(self.states) and not self.states.isdisjoint(map(_hashed, [state_key(item), *_cells(item).values()]))

    def after(self, items: Sequence[Item]) -> "Lineage":
        """A column whose cells nearly all differ tells a row by itself, even if other columns come or go."""
        texts, columns = list(map(state_key, items)), defaultdict(list)
        for item in {state_key(item): item for item in items}.values():
            for name, cell in _cells(item).items():
                columns[name].append(cell)
        texts += [
            cell
            for cells in columns.values()
            if len(set(cells)) >= max(MIN_ROWS, TELLING * len(cells))
            for cell in cells
        ]
        return replace(self, states=self.states | set(map(_hashed, texts)))


def read_lineage(model: str) -> Lineage:
    """`model` may be a run, a model or a checkpoint of one, an export, or any other model."""
    folder = Path(model).parent.parent if Path(model).parent.name == "checkpoints" else Path(model)
    if (folder / FILE).is_file():
        stored = read_json(folder / FILE, VERSION)
        if "export" in stored:
            with suppress(SetupError):  # It was made elsewhere.
                origin = read_json(_origin_file(stored["export"]), VERSION)
                if _digest(lineage := read_lineage(origin["run"])) == origin["digest"]:
                    return lineage
        return Lineage(frozenset(stored["states"]), stored["split"], stored["known"])
    # A student that has no hashes was split by the first rule, and only that keeps its held-out rows clean.
    is_ours = trained_folder(str(folder)) or (folder / "eval-before.json").is_file()
    return Lineage(split=1, known=False) if is_ours else Lineage()


def write_lineage(folder: Path, lineage: Lineage) -> None:
    write_json(folder / FILE, {"version": VERSION, **vars(lineage), "states": sorted(lineage.states)})


def export_lineage(folder: Path, run: Path) -> None:
    """A hash confirms a guessed row. So an export has only a random name, by which this user's cache finds the run."""
    lineage, name = read_lineage(str(run)), uuid.uuid4().hex
    write_json(
        folder / FILE, {"version": VERSION, "states": [], "split": lineage.split, "known": False, "export": name}
    )
    with suppress(TrainingError):  # With no cache, it is here as it is anywhere else.
        write_json(_origin_file(name), {"version": VERSION, "run": str(run.resolve()), "digest": _digest(lineage)})


def _origin_file(export: str) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "typed-grpo", "exports", f"{_hashed(export)}.json")


def _digest(lineage: Lineage) -> str:
    return _hashed("".join(sorted(lineage.states)))


def _cells(item: Item) -> dict[object, str]:
    """Those that hold several words. Ids and amounts recur in unrelated tables."""
    named: Iterable[tuple[object, object]] = enumerate(getattr(item, "values", ()))
    named = item.state.items() if isinstance(item.state, dict) else named
    return {name: text for name, cell in named if isinstance(cell, str) and " " in (text := folded(cell))}


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
