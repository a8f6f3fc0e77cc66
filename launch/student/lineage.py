"""trained.json: hashes of all that a model and its parents were trained on, so that none of it is ever held out."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from grpo.run.files import read_json, write_json
from launch.student.card import trained_folder
from problems.plain import Item
from problems.prepare.split import LATEST_SPLIT, state_key

FILE, VERSION = "trained.json", 1


@dataclass(frozen=True)
class Lineage:
    states: frozenset[str] = frozenset()
    split: int = LATEST_SPLIT  # The version of the rule by which its held-out rows were chosen
    known: bool = True  # False if it was trained on rows of which there is no record

    def has(self, item: Item) -> bool:
        return bool(self.states) and _hashed(item) in self.states

    def after(self, items: Iterable[Item]) -> "Lineage":
        return Lineage(self.states | set(map(_hashed, items)), self.split, self.known)


def read_lineage(model: str) -> Lineage:
    """`model` may be a run, a model or a checkpoint of one, an export, or any other model."""
    folder = Path(model).parent.parent if Path(model).parent.name == "checkpoints" else Path(model)
    if (folder / FILE).is_file():
        stored = read_json(folder / FILE, VERSION)
        return Lineage(frozenset(stored["states"]), stored["split"], stored["known"])
    # A student that has no hashes was split by the first rule, and only that keeps its held-out rows clean.
    is_ours = trained_folder(str(folder)) or (folder / "eval-before.json").is_file()
    return Lineage(split=1, known=False) if is_ours else Lineage()


def write_lineage(folder: Path, lineage: Lineage) -> None:
    write_json(folder / FILE, {"version": VERSION, **vars(lineage), "states": sorted(lineage.states)})


def _hashed(item: Item) -> str:
    return hashlib.sha256(state_key(item).encode(errors="replace")).hexdigest()[:12]
