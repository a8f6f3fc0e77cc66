"""The problems, verifiers and tools of one run, as read from its files. Nothing here needs torch."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grpo.sampling.tools import Tools
from launch.settings.schema import TaskSettings
from problems.io import code
from problems.io.files import distinct, repeats
from problems.io.sources import read_items
from problems.plain import Item, PlainRow
from problems.prepare.split import split_problems
from problems.record import Problem, ProblemError
from problems.rewards.rubric import Rubric

HELD_OUT_SHARE = 0.2
Places = dict[int, tuple[Path, int]]  # By an item's identity, its file and line


@dataclass(frozen=True)
class TaskData:
    train: list[Item]
    held_out: list[Item]
    answers: list[Item]
    pairs: list[Item]
    development: list[Item]
    rubric: Rubric
    tools: list[Callable[..., Any]]

    @property
    def typed(self) -> bool:
        return isinstance(self.train[0], Problem)

    @property
    def items(self) -> list[Item]:
        return self.train + self.held_out + self.answers + self.development


@dataclass(frozen=True)
class Data:
    tasks: dict[str, TaskData]
    notes: list[str]
    places: Places

    def pooled(self, *parts: str) -> list[Item]:
        return [item for task in self.tasks.values() for part in parts for item in getattr(task, part)]

    def place(self, item: Item) -> str:
        return "{}, line {}".format(*self.places[id(item)])

    def require(self, items: Iterable[Item], holds: Callable[[Any], Any], complaint: str) -> None:
        for item in items:
            if not holds(item):
                raise ProblemError(f"{self.place(item)}: {complaint}")


def read_data(tasks: Mapping[str, TaskSettings], development: Path | None) -> Data:
    data = Data({}, [], {})
    for name, own in tasks.items():
        data.tasks[name] = _read_task(name, own, development, data.notes, data.places)
    return data


def _read_task(name: str, own: TaskSettings, development: Path | None, notes: list[str], places: Places) -> TaskData:
    files = own.problems

    def read(path: Path | None, templated: bool = True, shared: bool = False) -> list[Item]:
        if path is None:
            return []
        wording = (files.prompt, files.system) if templated else (None, None)
        numbered = read_items(path, notes, *wording, task=name if shared else None)
        # Several demonstrations may answer one prompt.
        repeats(path, [(line, item) for line, item in numbered if isinstance(item, Problem)])
        items = [_in_task(item, name) for _, item in numbered]
        places.update({id(item): (path, line) for item, (line, _) in zip(items, numbered, strict=True)})
        return items

    train, held_out = read(files.train), read(files.eval)
    if files.train and not files.eval:
        # Not the run's seed: runs that are to be compared must hold out the same problems.
        train, held_out = split_problems(train, HELD_OUT_SHARE, seed=0)
        notes.append(f"problems.eval is not set, so {len(held_out)} of the problems in {files.train} are held out.")
    tools, rubric = [code.load(spec) for spec in files.tools], Rubric(own.reward.verifiers)
    rubric.check_tools([schema["function"]["name"] for schema in Tools(tools).schemas])
    notes += rubric.leaks(files.prompt or "")
    answers, pairs = read(files.answers), read(files.pairs, templated=False)
    return TaskData(train, distinct(held_out), answers, pairs, distinct(read(development, shared=True)), rubric, tools)


def _in_task(item: Item, name: str) -> Item:
    if not name:
        return item
    name = f"{name}/{item.task}" if item.task in ("clean", "planted") else name  # Twins are reported apart.
    return replace(item, task=name) if isinstance(item, PlainRow) else item.model_copy(update={"task": name})
