"""The problems, verifiers and tools of one run, as read from its files. Nothing here needs torch."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grpo.config import Config
from grpo.run.folder import RunFolder
from grpo.sampling.tools import Tools
from judge.types import as_text
from launch.settings.schema import Settings, TableSettings
from launch.student.card import read_card, spec_of
from launch.student.lineage import Lineage, read_lineage
from problems.io import code
from problems.io.files import SHOWN_FAULTS, Listed, distinct, holds_problems, repeats
from problems.io.importer import UNLABELLED, Import, Imported
from problems.io.questions import abridged, import_table
from problems.io.rows import MissingColumn, folded
from problems.io.table import read_items
from problems.plain import Item, PlainRow
from problems.prepare.split import overlaps, split_problems
from problems.prompt import written_replies
from problems.record import Problem, ProblemError, answers_to, by_question
from problems.rewards.rubric import Rubric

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
    lineage: Lineage  # The model's, and once the data is read, what it will be after training

    def pooled(self, *parts: str) -> list[Item]:
        return [item for task in self.tasks.values() for part in parts for item in getattr(task, part)]

    def sizes(self) -> list[str]:
        lines = []
        for name, task in self.tasks.items():
            development = f", {len(task.development)} for development" if task.development else ""
            if task.train:
                counts = f"{len(task.train)} to train on{development}, and {len(task.held_out)} held out"
                lines.append(f"{name or 'Problems'}: {counts}")
        return lines

    def place(self, item: Item) -> str:
        return "{}, line {}".format(*self.places[id(item)])

    def require(self, items: Iterable[Item], holds: Callable[[Any], Any], complaint: str) -> None:
        for item in items:
            if not holds(item):
                raise ProblemError(f"{self.place(item)}: {complaint}")


def read_data(settings: Settings) -> Data:
    data = Data({}, [], {}, _starting_lineage(settings.train))
    for name in settings.all_tasks:
        data.tasks[name] = _read_task(name, settings, data)
    return replace(data, lineage=data.lineage.after(data.pooled("train", "answers", "pairs")))


def _starting_lineage(config: Config) -> Lineage:
    """A run that has begun keeps the rule by which it was split."""
    lineage, begun = read_lineage(config.model), RunFolder(config.output_dir).begun_with
    # With another model, the folder holds another run, or the model is that run's own result.
    return replace(lineage, split=begun["split"]) if begun and begun["train"]["model"] == config.model else lineage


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
    task, table, notes, places = settings.all_tasks[name], settings.table, data.notes, data.places
    files, development = task.problems, settings.anchor.problems if settings.anchor else None

    def read(path: Path | None, templated: bool = True, shared: bool = False) -> list[Item]:
        if path is None:
            return []
        prompt_format = (files.prompt, files.system) if templated else (None, None)
        numbered = read_items(path, notes, *prompt_format, task=name if shared else None)
        # Several demonstrations may answer one prompt.
        repeats(path, [(line, item) for line, item in numbered if isinstance(item, Problem)])
        items = [_in_task(item, name) for _, item in numbered]
        places.update({id(item): (path, line) for item, (line, _) in zip(items, numbered, strict=True)})
        return items

    if table and table.state and files.train:
        train, held_out = _read_tables(files.train, files.eval, table, settings.train.model, data)
        held_out = held_out or read(files.eval)
    else:
        train, held_out = read(files.train), read(files.eval)
    if files.train and not files.eval:
        size = MAX_HELD_OUT if table and HELD_OUT_SHARE * len(train) > MAX_HELD_OUT else HELD_OUT_SHARE
        # Not the run's seed: runs that are to be compared must hold out the same problems.
        train, held_out = split_problems(train, size, 0, data.lineage.split)
        unset = "--eval is not given" if table else "problems.eval is not set"
        notes.append(f"{unset}, so {len(held_out)} of the problems in {files.train} are held out.")
    elif files.train:
        train = _without_held_out(train, held_out, files.train, notes)
    for_development = distinct(read(development, shared=True))
    spare = min(int(DEVELOPMENT_SHARE * len(train)), MAX_DEVELOPMENT)
    if table and not development and spare >= MIN_DEVELOPMENT:
        train, for_development = split_problems(train, spare, 0, data.lineage.split)
    tools, rubric = [code.load(spec) for spec in files.tools], Rubric(task.reward.verifiers)
    rubric.check_tools([schema["function"]["name"] for schema in Tools(tools).schemas])
    notes += rubric.leaks(files.prompt or "")
    answers, pairs = read(files.answers), read(files.pairs, templated=False)
    held_out = without_trained(distinct(held_out), data.lineage, "held-out", notes)
    for_development = without_trained(for_development, data.lineage, "development", notes)
    return TaskData(train, held_out, answers, pairs, for_development, rubric, tools)


def _read_tables(
    train: Path, held_out: Path | None, table: TableSettings, model: str, data: Data
) -> tuple[list[Item], list[Item]]:
    def read(path: Path, hows: list[Import], like: Imported | None = None) -> Imported:
        found = import_table(path, hows, like)
        if found.faults and (not table.skip_bad or not found.problems):
            advice = f"Fix the bad rows ({len(found.faults)} in all), or pass --skip-bad."
            raise ProblemError("\n".join([*found.faults[:SHOWN_FAULTS], advice]))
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


# For a run from a table, by the most training rows that each suits: problems in a step, the learning rate, and epochs
SIZES = ((1000, 4, 1e-4, 1), (4000, 8, 2e-4, 1), (math.inf, 16, 3e-4, 2))
# A run has more epochs if those would show it too few rows of each option. But it sees no more rows than two cores can
# read in about 40 minutes, which is more if they multiply in bf16.
ROWS_AN_OPTION, MAX_EPOCHS, MIN_STEPS, MAX_ROWS_SEEN, MAX_ROWS_SEEN_IN_BF16 = 150, 3, 60, 10_000, 12_800
SAMPLED_RATE = 2e-5  # Sampled groups collapse at the rates above.
TUNED_FOR = "SmolLM2-135M"


def planned(
    settings: Settings, problems: list[Problem], tokens_in: Callable[[str], int], bf16: bool = False
) -> tuple[Settings, str]:
    """With values that suit these training problems for what the user has not set, and those in words."""
    given, config = settings.given, settings.train
    batch, rate, epochs = next(sizes for most, *sizes in SIZES if len(problems) <= most)
    batch = config.prompts_per_step if "prompts_per_step" in given else int(batch)
    bf16 = config.cpu_bf16 if "cpu_bf16" in given else bf16
    firsts, fields = [alike[0] for alike in by_question(problems).values()], settings.reward.fields
    wanted = max(int(epochs) * len(problems), ROWS_AN_OPTION * sum(len(first.question.options()) for first in firsts))
    most = min(MAX_EPOCHS * len(problems), MAX_ROWS_SEEN_IN_BF16 if bf16 else MAX_ROWS_SEEN)
    steps = max(MIN_STEPS, min(wanted, most) // batch)
    if given & {"max_steps", "num_train_epochs"}:
        steps = config.max_steps if config.max_steps > 0 else math.ceil(config.num_train_epochs * len(problems) / batch)

    replies = [reply for first in firsts for reply in written_replies(first, answers_to(first.question), 0, fields)]
    longest = max(map(tokens_in, replies))
    length = longest + (48 if fields else 2)  # The stop token, and room for a reason

    plan: dict[str, Any] = {"prompts_per_step": batch, "max_steps": steps, "cpu_bf16": bf16}
    plan["learning_rate"] = rate if config.objective in ("exact", "sft") else SAMPLED_RATE
    plan |= {"warmup_steps": min(steps // 12, 30), "max_completion_length": length}
    config = replace(config, **{key: value for key, value in plan.items() if key not in given})
    words = f"{config.max_steps} steps of {batch} rows ({config.max_steps * batch / len(problems):.1f} epochs)"
    words += ", in bf16" if bf16 else ""
    words += f", at a rate of {config.learning_rate:g}, with replies of up to {config.max_completion_length} tokens."
    if config.max_completion_length <= longest:
        words += f" That cuts some off: raise train.max_completion_length above {longest}."
    if TUNED_FOR not in config.model and "learning_rate" not in given:
        words += f" That rate suits {TUNED_FOR}. A larger model wants a lower train.learning_rate."
    return settings.model_copy(update={"train": config}), f"The plan: {words}"
