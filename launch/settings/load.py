"""A run's settings: a TOML file or a bundled recipe, with overrides from the command line."""

import dataclasses
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from grpo.config import Config, check_objectives, check_task
from grpo.errors import SetupError
from grpo.run.folder import RunFolder
from launch.settings import RECIPES, is_recipe, settings_file
from launch.settings.schema import TABLES, Settings, TaskSettings
from launch.student.card import CARD
from problems.io import code
from problems.io.files import holds_problems
from problems.io.formats import HUB
from problems.io.text import read_text
from problems.record import first_fault, suggestion
from problems.rewards.settings import Check

# The keys whose values are files, and those whose values may name the user's code.
_TASK = r"(tasks\.[^.]+\.)?"
_FILES = r"(free_text\.second_)?judge\.cache|anchor\.problems|table\.options_file(\.\d+)?|\w+\.certificate"
PATHS = re.compile(rf"{_TASK}problems\.(train|eval|answers|pairs)|{_FILES}")
JUDGES = re.compile(r"(free_text\.second_)?judge\.spec|anchor\.judge")
CODE = re.compile(rf"{_TASK}(problems\.tools\.\d+|reward\.verifiers\.\d+(\.use|\.schema)?)|{JUDGES.pattern}")
FREE_TEXT = re.compile(r"free_text\.|problems\.prompt|reward\.(checks|compare|rubric)")
FOR_DATA = RECIPES / "init" / "table.toml"  # The settings of a run that is given only its data
REQUIRED = ("train", "problems")  # Any other table may be left out.

Overrides = Sequence[str] | Mapping[str, Any]  # Each as "TABLE.KEY=VALUE", or by its dotted key
Model = TypeVar("Model", bound=BaseModel)


def load_settings(source: str | Path, overrides: Overrides = (), out: str | Path | None = None) -> Settings:
    """`source` is a recipe, a settings file or a file of problems; or a table, if the overrides say how to read it."""
    source, overrides = str(source), parsed(overrides)
    recipe = source if is_recipe(source) else None
    if is_data(source, overrides):
        is_typed = "table.state" in overrides or holds_problems(Path(source))
        kind = {"table.state": ()} if is_typed else {"free_text.warm_up": True}
        path, overrides = FOR_DATA, {"problems.train": source} | kind | overrides
    else:
        path = settings_file(source)
    tables = _read_tables(path)
    _override(tables, overrides)
    if tables["tasks"] and (extra := [name for name in ("problems", "reward", "generate") if tables[name]]):
        raise SetupError(f"{source}: with [tasks] there is no [{extra[0]}]. Each task has its own problems and reward.")
    if not tables["tasks"] and bool(tables["generate"]) == ("train" in tables["problems"]):
        raise SetupError(f"{source}: give either problems.train or a table [generate]")

    name, train = recipe or Path(source.removeprefix(HUB).replace(":", "-")).stem, tables["train"]
    train["output_dir"] = out or train.get("output_dir", f"runs/{name}")
    if isinstance(train.get("model"), str | Path):
        _follow_stage(train)
    if tables["table"] and not tables["exact"]:
        train.setdefault("objective", "exact")
    if tables["table"].get("label") or tables["table"].get("state") == ():
        tables["reward"].setdefault("teacher", "both" if tables["judge"] else "labels")

    try:
        settings = Settings.model_validate({key: table for key, table in tables.items() if table or key in REQUIRED})
    except ValidationError as error:
        raise SetupError(_explain(error, source, overrides)) from error
    _check_together(settings, source)
    settings._recipe, settings._given = recipe, frozenset(train)
    if path == FOR_DATA:  # The plan may change these two, unless the user has set them.
        settings._given -= {key for key in ("model", "token_budget") if f"train.{key}" not in overrides}
    judged = any(task.reward.imitates_judge or task.reward.reviews for task in settings.all_tasks.values())
    if judged or (settings.anchor and settings.anchor.judge):  # An anchor's judge shares the cap of this one.
        return settings
    return settings.model_copy(update={"judge": None})


def is_data(source: str, overridden: Iterable[str]) -> bool:
    """Whether it is what to train on, and not settings: a file of problems, or a table that these keys describe."""
    if is_recipe(source) or source.endswith(".toml"):
        return False
    return any(key == "table.state" or FREE_TEXT.match(key) for key in overridden) or holds_problems(Path(source))


def keys_in(source: str) -> list[str]:
    """The dotted keys that a recipe or a settings file sets. A table has none."""
    is_settings = is_recipe(source) or source.endswith(".toml")
    return [key for key, _, _ in leaves(_read_tables(settings_file(source)))] if is_settings else []


def parsed(overrides: Overrides) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return deepcopy(dict(overrides))
    values = {}
    for override in [overrides] if isinstance(overrides, str) else overrides or ():
        key, equals, text = (part.strip() for part in override.partition("="))
        if not equals:
            raise SetupError(f"--set {override}: write TABLE.KEY=VALUE, as in train.max_steps=5.{_suggest(key)}")
        values[key] = _parse_value(text)
    return values


def _read_tables(path: Path) -> dict[str, Any]:
    try:
        tables = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SetupError(f"{path} is not valid TOML: {error}") from error
    if tables.get("exact") == {}:  # An empty table still asks for the stage.
        tables["exact"] = {"objective": "exact"}
    if tables.get("free_text") == {}:
        tables["free_text"] = {"warm_up": True}
    for name in TABLES:
        if not isinstance(tables.setdefault(name, {}), dict):
            raise SetupError(f"{path}: {name} must be a table, written [{name}]")
    _place_files(tables, path.parent)
    return tables


def _override(tables: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    for key, value in overrides.items():
        if "." not in key:
            hint = "" if key in TABLES else _suggest(key)
            raise SetupError(f"--set {key}: write TABLE.KEY=VALUE, as in train.max_steps=5.{hint}")
        table, is_path = _table_at(tables, key), PATHS.fullmatch(key) and not isinstance(value, list)
        table[_place_in(table, key.rpartition(".")[2], key)] = Path(str(value)).expanduser() if is_path else value
    # The file's held-out set, anchor and generator belong to the file's own problems.
    for key in overrides:
        if key.endswith("problems.train") and f"{key.removesuffix('train')}eval" not in overrides:
            _table_at(tables, key).pop("eval", None)
    if "problems.train" in overrides:
        tables["generate"] = {}
        if not any(key.startswith("anchor.") for key in overrides):
            tables["anchor"] = {}


def leaves(tree: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """For each value in nested tables and lists: its dotted key, what holds it, and its place there."""
    for place, value in list(tree.items() if isinstance(tree, dict) else enumerate(tree)):
        if isinstance(value, dict | list):
            yield from leaves(value, f"{key}{place}.")
        else:
            yield f"{key}{place}", tree, place


def _place_files(tables: dict[str, Any], folder: Path) -> None:
    """A path in a settings file is relative to that file."""
    for key, holder, place in leaves(tables):
        value = holder[place]
        if PATHS.fullmatch(key) and isinstance(value, str) and not value.startswith(HUB):
            holder[place] = folder / Path(value).expanduser()
        elif CODE.fullmatch(key) and (file := code.file_of(value)):
            holder[place] = code.moved(value, folder / file.expanduser())


def _parse_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return {"True": True, "False": False}.get(text, text)  # Text needs no quotes.


def _table_at(tables: dict[str, Any], key: str) -> Any:
    """The table or list that holds this dotted key."""
    table: Any = tables
    parents = key.split(".")[:-1]
    for parent in parents:
        place = _place_in(table, parent, key)
        if isinstance(table, dict):
            table.setdefault(place, {})
        elif isinstance(table[place], str) and "verifiers" in parents:
            table[place] = {"use": table[place]}  # The short form
        table = table[place]
        if not isinstance(table, dict | list):
            raise SetupError(f"--set {key}: {parent} is not a table")
    return table


def _place_in(table: Any, part: str, key: str) -> Any:
    if isinstance(table, list) and part not in map(str, range(len(table))):
        raise SetupError(f"--set {key}: an entry of that list goes by its number, from 0 and below {len(table)}")
    return int(part) if isinstance(table, list) else part


def _follow_stage(train: dict[str, Any]) -> None:
    """An earlier run as the model stands for its best. A student needs no warm-up."""
    run = RunFolder(train["model"])
    if run.metrics.is_file():
        if not run.model.is_dir():
            raise SetupError(f"train.model: the run in {run} has not finished. Run its command again.")
        train["model"] = str(run.best if run.best.is_dir() else run.model)
    if run.metrics.is_file() or (run.path / CARD).is_file():
        train.setdefault("sft_steps", 0)


def _check_together(settings: Settings, source: str) -> None:
    """What no one table can tell by itself."""
    if settings.train.reward_weights or any("reward_weights" in task.train for task in settings.tasks.values()):
        raise SetupError("train.reward_weights: weights go in the table [reward]")
    configs = [_task_config(name, task, settings.train, source) for name, task in settings.tasks.items()]
    check_objectives(configs or [settings.train])
    if settings.tasks and (settings.table or settings.exact or settings.free_text):
        raise SetupError(f"{source}: [table], [exact] and [free_text] are for a run with one task, and not for [tasks]")
    if settings.free_text and (settings.table or settings.generate):
        raise SetupError(f"{source}: --reference, --max-words and the rest of [free_text] are not for typed problems")
    if settings.table and settings.table.state and not settings.table.label and not settings.judge:
        raise SetupError("there is nothing to learn from. Give --label COLUMN, or --options NAME... and --judge SPEC.")
    for name, task in settings.all_tasks.items():
        if settings.objective_of(task) == "exact" and (task.reward.fields or settings.exact):
            raise SetupError(
                f"{source}: exact groups cannot list every reason or confidence{name and f', as in the task {name}'}. "
                'Set train.objective = "grpo", and for a first stage on exact groups, give the table [exact].'
            )
    if settings.exact:
        try:
            check_objectives([settings.exact_stage().train])
        except ValidationError as error:
            raise SetupError(_explain(error, f"{source}: exact").replace("'train.", "'exact.")) from error


def _task_config(name: str, task: TaskSettings, config: Config, where: str) -> Config:
    if not task.problems.train:
        raise SetupError(f"{where}: tasks.{name}.problems.train must be set")
    check_task(name, task.train)
    try:
        return dataclasses.replace(config, **task.train)
    except ValidationError as error:
        raise SetupError(_explain(error, f"{where}: tasks.{name}.train")) from error


def settings_from_flags(model: type[Model], flags: dict[str, Any], overrides: Overrides) -> Model:
    """For a command that has flags for the usual settings of one table, and --set for the others."""
    values = {name: value for name, value in flags.items() if value is not None}
    values |= {key.removeprefix("judge."): value for key, value in parsed(overrides).items()}
    try:
        return model.model_validate(values)
    except ValidationError as error:
        fault = first_fault(error)
        key = fault.place.partition(".")[0]
        if fault.kind == "unknown":
            raise SetupError(f"--set: there is no setting {key}.{suggestion(key, model.model_fields)}") from None
        flag = {"spec": "--judge", "url": "--url", "task": "--task"}.get(key, key)
        raise SetupError(f"{flag}: {fault.message}") from None


def _explain(error: ValidationError, source: str, overridden: Iterable[str] = ()) -> str:
    fault = first_fault(error)
    key = fault.place
    if any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in overridden):
        source = "--set"
    if fault.kind == "unknown":
        return f"{source}: there is no setting {key}.{_suggest(key)}"
    if fault.kind == "missing":
        return f"{source}: {key} must be set"
    return f"{source}: {fault}" + (
        "" if fault.kind in ("value_error", "too_long", "string_too_long") else f", not {fault.given!r}"
    )


def _suggest(key: str) -> str:
    known = [f"train.{field.name}" for field in dataclasses.fields(Config)]
    known += [f"{table}.{name}" for table, kind in TABLES.items() for name in getattr(kind, "model_fields", ())]
    if task := re.match(r"tasks\.[^.]+\.", key):
        known = [name for name in known if name.startswith(("problems.", "reward."))]
        return suggestion(key.removeprefix(task[0]), [*known, *TaskSettings.model_fields])
    last = key.split(".")[-1]
    if key.startswith("reward.checks."):
        return suggestion(last, Check.model_fields)
    misplaced = [name for name in known if name.split(".")[1] == {"lr": "learning_rate"}.get(last, last)]
    return f" Did you mean {misplaced[0]!r}?" if misplaced else suggestion(key, [*known, *TABLES])
