"""trained.json: hashes of all that a model and its parents were trained on, so that none of it is ever held out."""

import hashlib
import os
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from evaluation.outcomes import Outcome
from grpo.errors import TrainingError
from grpo.run import migrate
from grpo.run.files import read_json, write_json
from grpo.run.folder import RunFolder
from judge.types import Question
from launch.student.card import COMMON, StudentSpec, read_card, spec_of, trained_folder
from problems.io.files import distinct
from problems.io.rows import folded
from problems.plain import Item, typed
from problems.prepare.split import LATEST_SPLIT, offers_of, state_key
from problems.record import Problem, by_question

FILE, VERSION = "trained.json", 1
TELLING, MIN_ROWS = 0.95, 10  # The share of a column's cells that must differ, and how many that must be


@dataclass(frozen=True)
class Lineage:
    states: frozenset[str] = frozenset()
    split: int = LATEST_SPLIT  # The version of the rule by which its held-out rows were chosen
    known: bool = True  # False if it was trained on rows of which there is no record
    # How often each option of each question was offered, by a hash. It is empty if there is no record of that.
    asked: Mapping[str, int] = field(default_factory=dict)

    def was_asked(self, question: Question) -> bool:
        """Words such as "Which fits best?" make another question when all their options are new."""
        return not self.asked.keys().isdisjoint(_offers(question))

    def never_asked(self, question: Question) -> bool:
        return bool(self.asked) and not self.was_asked(question)

    def has(self, item: Item) -> bool:
        return bool(self.states) and not self.states.isdisjoint(map(_hashed, [state_key(item), *_cells(item).values()]))

    def after(self, items: Sequence[Item], crossed: Sequence[Item] = ()) -> "Lineage":
        """A column whose cells nearly all differ tells a row by itself, even if other columns come or go."""
        texts, columns = list(map(state_key, items)), defaultdict(list)
        for item in {state_key(item): item for item in items}.values():
            for name, cell in _cells(item).items():
                columns[name].append(cell)
        for cells in columns.values():
            if len(set(cells)) >= max(MIN_ROWS, TELLING * len(cells)):
                texts += cells
        asked = Counter[str]()
        for alike in by_question(distinct(typed(items))).values():
            asked.update({key: len(alike) for key in _offers(alike[0].question)})
        asked |= Counter(self.asked)  # The greater count, and not their sum, as these may be the same rows again
        # Many of these can come from one row, so none of them counts as common.
        asked |= Counter({key: 1 for problem in typed(crossed) for key in _offers(problem.question)})
        return replace(self, states=self.states | set(map(_hashed, texts)), asked=dict(asked))

    def asking_only(self, drawn: Iterable[Problem], parent: "Lineage") -> "Lineage":
        """Without the questions that neither these problems nor the parent's training asked."""
        met = {key for alike in by_question(drawn).values() for key in _offers(alike[0].question)} | set(parent.asked)
        return replace(self, asked={key: count for key, count in self.asked.items() if key in met})


def with_unseen(outcomes: Sequence[Outcome], items: Sequence[Item], lineage: Lineage) -> list[Outcome]:
    """Marked where training never asked the item's question."""
    unseen = [isinstance(item, Problem) and lineage.never_asked(item.question) for item in items]
    return [replace(outcome, unseen=is_new) for outcome, is_new in zip(outcomes, unseen, strict=True)]


def read_lineage(model: str) -> Lineage:
    """`model` may be a run, a model or a checkpoint of one, an export, or any other model."""
    folder = Path(model).parent.parent if Path(model).parent.name == "checkpoints" else Path(model)
    if (folder / FILE).is_file():
        stored = read_json(folder / FILE, VERSION)
        if "export" in stored and (cached := _cached(stored["export"])).is_file():
            stored = read_json(cached, VERSION)
    elif trained_folder(str(folder)) or RunFolder(folder).has("eval-before"):
        stored = migrate.NO_LINEAGE
    else:
        return Lineage()
    asked = stored.get("asked") or _asked_by_card(spec_of(read_card(model)))
    return Lineage(frozenset(stored["states"]), stored["split"], stored["known"], asked)


def _asked_by_card(spec: StudentSpec) -> dict[str, int]:
    """All that an earlier release has recorded. A question that is not public may be that of one row."""
    counts = {name: COMMON if name in (spec.public or ()) else 1 for name in spec.questions}
    return {key: counts[name] for name, question in spec.questions.items() for key in _offers(question)}


def write_lineage(folder: Path, lineage: Lineage) -> None:
    write_json(folder / FILE, _stored(lineage))


def export_lineage(folder: Path, run: Path) -> None:
    """A hash confirms a guessed row. So an export has only a random name, under which this user's cache has them."""
    lineage, name = read_lineage(str(run)), uuid.uuid4().hex
    common = {key: count for key, count in lineage.asked.items() if count >= COMMON}  # These give no row away.
    write_json(folder / FILE, _stored(Lineage(split=lineage.split, known=False, asked=common)) | {"export": name})
    with suppress(OSError, TrainingError):  # With no cache, it is here as it is anywhere else.
        _cached(name).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_json(_cached(name), _stored(lineage))


def _cached(export: str) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "typed-grpo", "exports", f"{_hashed(export)}.json")


def _stored(lineage: Lineage) -> dict[str, Any]:
    return {"version": VERSION, **vars(lineage), "states": sorted(lineage.states)}


def _cells(item: Item) -> dict[object, str]:
    """Those that hold several words. Ids and amounts recur in unrelated tables."""
    named: Iterable[tuple[object, object]] = enumerate(getattr(item, "values", ()))
    named = item.state.items() if isinstance(item.state, dict) else named
    return {name: text for name, cell in named if isinstance(cell, str) and " " in (text := folded(cell))}


def _offers(question: Question) -> list[str]:
    return [_hashed(f"{wording} {option}") for wording, option in offers_of(question)]


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
