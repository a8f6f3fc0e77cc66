"""The problems, verifiers and tools of one run, read and checked against each other. Nothing here needs torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grpo.errors import SetupError
from grpo.tools import Tools
from judge.types import as_text
from launch.settings import Settings, TaskSettings
from problems import code
from problems.files import distinct, repeats
from problems.plain import Item, PlainRow
from problems.record import Problem, ProblemError, listing
from problems.rubric import Rubric
from problems.sources import read_items
from problems.split import overlaps, split_problems
from problems.weights import PARTS

HELD_OUT_SHARE = 0.2
CHAT_ONLY = "a prompt must be messages. Set problems.system or problems.prompt to make it so."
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


@dataclass(frozen=True)
class Data:
    tasks: dict[str, TaskData]
    notes: list[str]
    places: Places

    def pooled(self, *parts: str) -> list[Item]:
        return [item for task in self.tasks.values() for part in parts for item in getattr(task, part)]

    def place(self, item: Item) -> str:
        return "{}, line {}".format(*self.places[id(item)])


def data_so_far(settings: Settings) -> Data | None:
    """None if the training problems are still to be generated. All else is checked the same."""
    if not settings.generate:
        return load_data(settings)
    _read_task("", settings, [], {})
    return None


def load_data(settings: Settings) -> Data:
    notes: list[str] = []
    places: Places = {}
    data = Data({name: _read_task(name, settings, notes, places) for name in settings.all_tasks}, notes, places)
    if settings.anchor and len(data.pooled("development")) < 2:
        raise ProblemError(
            f"{settings.anchor.problems}: the anchor needs more than one problem, and dozens to see much"
        )
    for name, task in data.tasks.items():
        _check_task(f"tasks.{name}." if name else "", settings.all_tasks[name], task, settings, data)
        notes += _unlike(task.train, task.held_out + task.development)

    # The held-out set may not even pick the best model, so it is kept apart from the development set too.
    taught = data.pooled("train", "answers", "pairs")
    for items, kept, name in (
        (taught, data.pooled("held_out"), "held-out"),
        (taught + data.pooled("held_out"), data.pooled("development"), "development"),
    ):
        if found := overlaps(items, kept):
            where = [places[id(items[number])] for number, _, _ in found]
            lines = [str(line) for path, line in where if path == where[0][0]]
            raise ProblemError(
                f"{where[0][0]}, line {listing(lines, 50)}: a {name} problem has the same {found[0][2]}, so its score "
                "would mean nothing. `grpo problems decontaminate` removes such lines."
            )
    return data


def _read_task(name: str, settings: Settings, notes: list[str], places: Places) -> TaskData:
    own, anchor = settings.all_tasks[name], settings.anchor
    files = own.problems

    def read(path: Path | None, templated: bool = True, shared: bool = False) -> list[Item]:
        wording = (files.prompt, files.system) if templated else (None, None)
        numbered = read_items(path, notes, *wording, task=name if shared else None) if path else []
        # Several demonstrations may answer one prompt.
        repeats(path or Path(), [(line, item) for line, item in numbered if isinstance(item, Problem)])
        items = [_in_task(item, name) for _, item in numbered]
        places.update({id(item): (path or Path(), line) for item, (line, _) in zip(items, numbered, strict=True)})
        return items

    train, held_out = read(files.train), read(files.eval)
    if files.train and not files.eval:
        # Not the run's seed: runs that are to be compared must hold out the same problems.
        train, held_out = split_problems(train, HELD_OUT_SHARE, seed=0)
        notes.append(f"problems.eval is not set, so {len(held_out)} of the problems in {files.train} are held out.")
    answers, development = read(files.answers), read(anchor.problems if anchor else None, shared=True)
    for item in answers + (development if anchor and not anchor.judge else []):
        if isinstance(item, Problem) and item.label is None:
            where = "{}, line {}".format(*places[id(item)])
            raise ProblemError(f"{where}: a problem for the warm-up or the anchor needs a label")
    tools, rubric = [code.load(spec) for spec in files.tools], Rubric(own.reward.verifiers)
    rubric.check_tools([schema["function"]["name"] for schema in Tools(tools).schemas])
    notes += rubric.leaks(files.prompt or "")
    parts = train, distinct(held_out), answers, read(files.pairs, templated=False), distinct(development)
    return TaskData(*parts, rubric, tools)


def _in_task(item: Item, name: str) -> Item:
    if not name:
        return item
    name = f"{name}/{item.task}" if item.task in ("clean", "planted") else name  # Twins are reported apart.
    return replace(item, task=name) if isinstance(item, PlainRow) else item.model_copy(update={"task": name})


def _check_task(table: str, own: TaskSettings, task: TaskData, settings: Settings, data: Data) -> None:
    reward, objective = own.reward, own.train.get("objective", settings.train.objective)

    def require(items: Sequence[Item], holds: Callable[[Any], Any], complaint: str) -> None:
        if odd := next((item for item in items if not holds(item)), None):
            raise ProblemError(f"{data.place(odd)}: {complaint}")

    def having(*columns: str) -> Callable[[Item], bool]:
        return lambda item: isinstance(item, PlainRow) and all(item.columns.get(name) for name in columns)

    scored = task.held_out + task.development
    kind = "typed problems" if task.typed else "plain rows"
    require(
        scored + task.answers, lambda item: isinstance(item, Problem) == task.typed, f"{table}problems.train has {kind}"
    )
    require(task.pairs, having("chosen", "rejected"), 'a pair needs "chosen" and "rejected"')
    if task.pairs and objective != "dpo":
        raise SetupError(f'{table}problems.pairs is for train.objective = "dpo"')
    if not settings.judge and reward.reviews:
        raise SetupError(f"judge.spec must be set, as {table}reward asks a judge about replies")
    given = objective == "sft" or bool(task.pairs)

    if task.typed:
        if not settings.judge and reward.teacher == "judge" and not given:
            raise SetupError(f'judge.spec must be set; or to learn from the labels, {table}reward.teacher = "labels"')
        if task.tools or own.problems.system or reward.accuracy:
            raise SetupError(f"{table}problems.tools, problems.system and reward.accuracy are for plain rows only")
        if objective == "sft" or (reward.teacher == "labels" and not given):
            require(task.train, lambda problem: problem.label is not None, "this problem has no label to learn from")
    else:
        parts = reward.model_fields_set & {*PARTS} - ({"exploration"} if task.tools else set())
        if unused := sorted(part for part in parts if getattr(reward, part)):
            raise SetupError(
                f"{table}reward.{unused[0]} is for typed problems, and {own.problems.train} has plain rows"
            )
        if task.tools:
            require(task.train + scored, lambda row: isinstance(row.prompt, list), f"with tools, {CHAT_ONLY}")
        demonstrated = task.answers + (task.train if objective == "sft" else [])
        require(demonstrated, having("completion"), 'a demonstration needs a "completion"')
        if objective == "dpo" and not task.pairs and having("chosen")(task.train[0]):
            require(task.train, having("chosen", "rejected"), 'a pair needs "chosen" and "rejected"')
        elif not given:
            require(task.train + scored, lambda row: row.prompt, 'a pair with no "prompt" is for the objective dpo')
            if not reward.plain_weight:
                raise SetupError(
                    f"nothing is rewarded: give {table}reward.verifiers or reward.checks for the plain rows"
                )
        if task.development and (not reward.truth or (settings.anchor and settings.anchor.judge)):
            raise SetupError(f"for plain rows the anchor is the verifier {table}reward.accuracy, and no judge")
    task.rubric.check_references(scored if given else task.train + scored, data.place)


def _unlike(train: list[Item], held_out: list[Item]) -> list[str]:
    """Tables that are imported one by one can end up with other levels or spellings for the same question."""

    def offered(problem: Problem) -> set[str]:
        question = problem.question
        return {as_text(question.criteria)} if question.type == "score" else set(question.options())

    trained: dict[str, set[str]] = {}
    for problem in typed(train):
        trained.setdefault(as_text(problem.question.instructions), set()).update(offered(problem))
    unseen = {
        name for p in typed(held_out) for name in offered(p) - trained.get(as_text(p.question.instructions), offered(p))
    }
    warning = "Warning: a held-out question offers {}, and never does in training. Import both with the same --options."
    return [warning.format(listing(sorted(unseen), 5))] if unseen else []


def typed(items: Sequence[Item]) -> list[Problem]:
    return [item for item in items if isinstance(item, Problem)]
