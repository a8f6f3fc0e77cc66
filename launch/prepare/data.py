"""The problems, verifiers and tools of one run, as read from its files. Nothing here needs torch."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from grpo.run.folder import RunFolder
from grpo.sampling.tools import Tools
from judge.types import as_text
from launch.settings.schema import FreeTextSettings, Settings, TableSettings
from launch.student.card import read_card, spec_of
from launch.student.lineage import Lineage, read_lineage
from problems.io import code
from problems.io.files import Listed, distinct, holds_problems, refusal, repeats
from problems.io.importer import UNLABELLED, Import, Imported
from problems.io.questions import abridged, import_table
from problems.io.rows import MissingColumn, folded
from problems.io.table import read_items
from problems.plain import Item, PlainRow, is_chat, reference_in, tidied, typed
from problems.prepare.cross import crossed
from problems.prepare.split import asks_many, hold_out_questions, overlaps, split_problems, wording_of
from problems.record import Problem, ProblemError
from problems.rewards.settings import check_rubric
from problems.rewards.verifiers import Verifiers

HELD_OUT_SHARE = 0.2
MAX_REPEATED_SHARE = 0.1  # Of the training rows, that may be held out too
MAX_HELD_OUT, MAX_DEVELOPMENT, DEVELOPMENT_SHARE = 1000, 300, 0.1  # Of a table's rows
MIN_DEVELOPMENT = 20  # Fewer rows would choose a checkpoint by luck, and are better trained on.
UNKNOWN_LINEAGE = "the model has no record of its earlier training, so it may have met some {} problems"
Places = dict[int, tuple[Path, int]]  # By an item's identity, its file and line


@dataclass(frozen=True)
class TaskData:
    train: list[Item]
    held_out: list[Item]
    answers: list[Item]
    pairs: list[Item]
    development: list[Item]
    verifiers: Verifiers
    tools: list[Callable[..., Any]]
    crosses: bool = False
    crossed: list[Problem] = field(default_factory=list)  # What it then trains on in place of `train`, once planned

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
    lineage: Lineage  # The model's, and once the data is read, what it will be after training
    warm_up: str | None = None  # For free text, what an earlier stage has imitated

    def pooled(self, *parts: str) -> list[Item]:
        return [item for task in self.tasks.values() for part in parts for item in getattr(task, part)]

    def sizes(self) -> list[str]:
        lines = []
        for name, task in self.tasks.items():
            development = f", {len(task.development)} for development" if task.development else ""
            if task.train:
                counts = f"{len(task.train)} to train on{development}, and {len(task.held_out)} held out"
                lines.append(f"{name or 'Problems'}: {counts}")
            if (count := len({problem.id for problem in task.crossed})) > len(task.train):
                lines.append(f"Their texts are asked other questions too, which makes {count} problems.")
        return lines

    def place(self, item: Item) -> str:
        return "{}, line {}".format(*self.places[id(item)])

    def require(self, items: Iterable[Item], holds: Callable[[Any], Any], complaint: str) -> None:
        for item in items:
            if not holds(item):
                raise ProblemError(f"{self.place(item)}: {complaint}")


def read_data(settings: Settings) -> Data:
    data = Data({}, [], {}, _starting_lineage(settings))
    for name in settings.all_tasks:
        data.tasks[name] = _read_task(name, settings, data)
    return replace(data, lineage=data.lineage.after(data.pooled("train", "answers", "pairs")))


def with_crossed(data: Data, seed: int, seen: int) -> Data:
    """For a run of one task. `seen` is about how many crossed problems it will go through."""
    task = data.tasks[""]
    cross = partial(crossed, typed(task.train), held_out=typed(task.held_out + task.development), seen=seen)
    # As many as for seed 0. Their number sets the steps, and seeds must differ in nothing else.
    made = list(islice(cycle(cross(seed)), len(cross(0))))
    return replace(data, tasks={"": replace(task, crossed=made)}, lineage=data.lineage.after([], made))


def _starting_lineage(settings: Settings) -> Lineage:
    """A run that has begun keeps the rule by which it was split."""
    config = settings.train
    lineage, begun = read_lineage(config.model), RunFolder(config.output_dir).begun_with
    # With another model, the folder holds another run, or the model is that run's own result.
    goes_on = begun and ("model" not in settings.given or begun["train"]["model"] == config.model)
    return replace(lineage, split=begun["split"]) if goes_on else lineage


def without_trained(items: list[Listed], lineage: Lineage, what: str, notes: list[str]) -> list[Listed]:
    kept = [item for item in items if not lineage.has(item)]
    if items and not lineage.known:
        notes.append(f"Warning: {UNKNOWN_LINEAGE.format(what)}.")
    if items and not kept:
        raise ProblemError(
            f"the model was trained on all {len(items)} {what} problems, so their score would mean nothing"
        )
    if len(kept) < len(items):
        notes.append(
            f"Left out {len(items) - len(kept)} of the {len(items)} {what} problems: the model was trained on them."
        )
    return kept


def _read_task(name: str, settings: Settings, data: Data) -> TaskData:
    """It adds to the notes and places of `data`."""
    task, table, free_text, notes = settings.all_tasks[name], settings.table, settings.free_text, data.notes
    files, development = task.problems, settings.anchor.problems if settings.anchor else None

    def read(path: Path | None, templated: bool = True, shared: bool = False) -> list[Item]:
        return _read(path, name, settings, data, templated, shared) if path else []

    if table and table.state and files.train:
        train, held_out = _read_tables(files.train, files.eval, table, settings.train.model, data)
        held_out = held_out or read(files.eval)
    else:
        train, held_out = read(files.train), read(files.eval)
    # A table's questions are its flags, and each generated problem may have its own.
    has_many = data.lineage.split >= 3 and not (table and table.state) and not settings.generate
    has_many = has_many and asks_many(typed(train))
    if files.train and not files.eval:
        size = MAX_HELD_OUT if (table or free_text) and HELD_OUT_SHARE * len(train) > MAX_HELD_OUT else HELD_OUT_SHARE
        # Not the run's seed: runs that are to be compared must hold out the same problems.
        train, held_out = split_problems(train, size, 0, data.lineage.split)
        unset = "--eval is not given" if table or free_text else "problems.eval is not set"
        notes.append(f"{unset}, so {len(held_out)} of the problems in {files.train} are held out.")
        if has_many and files.unseen:
            train, held_out = _without_some_questions(typed(train), held_out, files.unseen, data)
    elif files.train:
        train = _without_held_out(train, held_out, files.train, notes)
    for_development = distinct(read(development, shared=True))
    if not development and (spare := _development_size(settings, train)):
        with suppress(ProblemError):  # Its families are too large to spare one, and a run can do without.
            train, for_development = split_problems(train, spare, 0, data.lineage.split)
    tools, verifiers = [code.load(spec) for spec in files.tools], Verifiers(task.reward.verifiers)
    verifiers.check_tools([schema["function"]["name"] for schema in Tools(tools).schemas])
    notes += verifiers.leaks(files.prompt or "")
    answers, pairs = read(files.answers), read(files.pairs, templated=False)
    held_out = without_trained(distinct(held_out), data.lineage, "held-out", notes)
    for_development = without_trained(for_development, data.lineage, "development", notes)
    from_labels = table and settings.train.objective == "exact" and task.reward.teacher != "judge"
    crosses = bool(has_many and files.cross and from_labels)
    return TaskData(train, held_out, answers, pairs, for_development, verifiers, tools, crosses)


def _without_some_questions(
    train: list[Problem], held_out: list[Item], share: float, data: Data
) -> tuple[list[Item], list[Item]]:
    kept, scored = hold_out_questions(train, share, data.lineage.was_asked)
    gone = {wording_of(problem.question) for problem in train} - {wording_of(problem.question) for problem in kept}
    if gone:
        rows = f"That takes {len(train) - len(kept)} more rows out of training, and {len(scored)} of them are scored"
        advice = "To train on every question, set problems.unseen=0"
        data.notes.append(f"{len(gone)} whole questions are held out too, as a test of new ones. {rows}. {advice}.")
    return [*kept], [*held_out, *scored]


def _development_size(settings: Settings, train: list[Item]) -> int:
    spare = min(int(DEVELOPMENT_SHARE * len(train)), MAX_DEVELOPMENT)
    if settings.free_text and sum(bool(item.label) for item in train) >= max(MIN_DEVELOPMENT, len(train) / 2):
        return max(spare, min(MIN_DEVELOPMENT, len(train) // 4))  # The anchor is worth a larger share of a small table.
    return spare if settings.table and spare >= MIN_DEVELOPMENT else 0


def data_to_score(settings: Settings, path: Path, include_trained: bool) -> Data:
    """Every row of a table of prompts, as held out."""
    data = Data({}, [], {}, read_lineage(settings.train.model))
    rows = distinct(_read(path, "", settings, data))
    rows = rows if include_trained else without_trained(rows, data.lineage, "given", data.notes)
    return replace(data, tasks={"": TaskData(rows, rows, [], [], [], Verifiers([]), [])})


def _read(
    path: Path, task: str, settings: Settings, data: Data, templated: bool = True, shared: bool = False
) -> list[Item]:
    """A `shared` file has rows for every task."""
    files, free_text, notes = settings.all_tasks[task].problems, settings.free_text, list[str]()
    prompt_format = (files.prompt, files.system) if templated else (None, None)
    options = _reading_free_text(settings, free_text, prompt_format[0]) if free_text else {}
    numbered = read_items(path, notes, *prompt_format, task=task if shared else None, **options)
    data.notes.extend(abridged(notes) if free_text else notes)
    # Several demonstrations may answer one prompt.
    repeats(path, [(line, item) for line, item in numbered if isinstance(item, Problem)])
    items = [_in_task(_as_free_text(item, free_text), task) for _, item in numbered]
    data.places.update({id(item): (path, line) for item, (line, _) in zip(items, numbered, strict=True)})
    return items


def _reading_free_text(settings: Settings, free_text: FreeTextSettings, template: str | None) -> dict[str, Any]:
    """Options for `read_items`. A bad rubric is otherwise left for the checks, which refuse it."""

    def prepare(row: dict[str, Any]) -> dict[str, Any]:
        if free_text.skip_bad and settings.reward.rubric:
            check_rubric(reference_in(PlainRow(None, row), settings.reward.rubric))
        return tidied(row, template)

    return {"encoding": free_text.encoding, "skip_bad": free_text.skip_bad, "prepare": prepare}


def _as_free_text(item: Item, free_text: FreeTextSettings | None) -> Item:
    """No column is its truth unless it is named, and none sorts it into tasks."""
    if not (free_text and isinstance(item, PlainRow)):
        return item
    family = {"family": reference_in(item, free_text.family)} if free_text.family else {}
    label_columns = (free_text.label,) if free_text.label else ()
    named = {name: reference_in(item, name) for name in (free_text.reference, free_text.label) if name}
    replies = {name: chat[-1].get("content") for name, chat in named.items() if is_chat(chat)}
    columns = {**item.columns, **family, **replies}
    return replace(item.as_chat(), columns=columns, label_columns=label_columns, task=None)


def _read_tables(
    train: Path, held_out: Path | None, table: TableSettings, model: str, data: Data
) -> tuple[list[Item], list[Item]]:
    def read(path: Path, hows: list[Import], like: Imported | None = None) -> Imported:
        found = import_table(path, hows, like)
        if found.faults and (not table.skip_bad or not found.problems):
            raise refusal(found.faults, f"Fix the bad rows ({len(found.faults)} in all), or pass --skip-bad.")
        others = [note for note in found.notes if not note.endswith(UNLABELLED)]
        if len(others) < len(found.notes):
            data.notes.append(f"{path}: {len(found.notes) - len(others)} rows have no label.")
        data.notes.extend(abridged([*others, *(f"{fault} (skipped)" for fault in found.faults)]))
        data.places.update({id(item): (path, line) for item, line in zip(found.problems, found.lines, strict=True)})
        return found

    taught = {folded(as_text(asked.instructions)): asked for asked in spec_of(read_card(model)).questions.values()}
    hows = [replace(how, taught=taught.get(folded(how.question))) for how in table.imports()]
    try:
        first = read(train, hows)
    except MissingColumn as error:
        if not held_out or error.column not in table.label or not (hows[0].options or "decision" in table.type):
            raise
        data.notes.append(f"{train} has no column {error.column!r}, so only the held-out rows have those labels.")
        first = read(train, [replace(how, label=None, keep=(), rename={}) for how in hows])
    if not held_out or holds_problems(held_out):
        return [*first.problems], []
    return [*first.problems], [*read(held_out, hows, like=first).problems]


def _without_held_out(train: list[Item], held_out: list[Item], path: Path, notes: list[str]) -> list[Item]:
    """Many such rows suggest the wrong file, and are left for the checks to refuse."""
    repeated = {number for number, _, _ in overlaps(train, held_out)}
    if not 0 < len(repeated) <= MAX_REPEATED_SHARE * len(train):
        return train
    notes.append(f"{path}: left {len(repeated)} of {len(train)} rows out of training, as they are held out too.")
    return [item for number, item in enumerate(train) if number not in repeated]


def _in_task(item: Item, name: str) -> Item:
    if not name:
        return item
    name = f"{name}/{item.task}" if item.task in ("clean", "planted") else name  # Twins are reported apart.
    return replace(item, task=name) if isinstance(item, PlainRow) else item.model_copy(update={"task": name})
