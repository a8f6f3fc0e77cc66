"""A run's settings: a TOML file or a bundled recipe, with overrides from the command line."""

import dataclasses
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, model_validator

from grpo.config import Config, check_objectives, check_task
from grpo.errors import SetupError
from judge.settings import JudgeSettings, Positive, ServiceSettings
from launch.cli import GENERATOR, KINDS
from launch.tables import parse_value, place_files, set_value, table_at
from launch.trained import CARD
from problems.record import suggestion
from problems.text import read_text
from problems.weights import Check, RewardSettings

RECIPES = Path(__file__).parent / "recipes"
Model = TypeVar("Model", bound=BaseModel)


class ProblemSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    train: Path | None = None  # Needed unless there is a table [generate]
    eval: Path | None = None  # By default a fifth of `train` is held out
    answers: Path | None = None  # For the warm-up, which otherwise teaches only a typed reply's format
    pairs: Path | None = None  # For DPO to train on, in place of `train`
    prompt: str | None = None  # A template that makes a plain row's prompt from its columns
    system: str | None = None
    tools: tuple[str, ...] = ()


class TaskSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    problems: ProblemSettings
    reward: RewardSettings = RewardSettings()
    train: dict[str, Any] = {}  # Where it departs from [train]
    weight: Positive = 1.0


class GenerateSettings(ServiceSettings):
    task: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
    count: Annotated[int, Field(ge=1)] = 300
    kinds: Annotated[tuple[Literal["choice", "decision", "score"], ...], Field(min_length=1)] = KINDS
    model: str = GENERATOR
    seed: int = 0
    timeout: Positive = 300.0  # A batch of problems takes far longer to write than one answer does.


class TrainingJudge(JudgeSettings):
    certificate: Path | None = None
    require_certificate: bool = False
    override_certificate: bool = False


class AnchorSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    problems: Path  # The development set
    every: Annotated[int, Field(ge=1)] = 10  # Steps
    patience: Annotated[int, Field(ge=0)] = 5  # Looks with no new best; 0 is off
    judge: str | None = None  # The instrument, in place of labels
    url: str | None = None
    certificate: Path | None = None

    @model_validator(mode="after")
    def _check_judge(self) -> "AnchorSettings":
        if bool(self.judge) != bool(self.certificate) or (self.url and not self.judge):
            raise ValueError("a judge as the anchor needs both anchor.judge and anchor.certificate")
        try:
            JudgeSettings(spec=self.judge or "mock", url=self.url)
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
        return self


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    train: Config
    problems: ProblemSettings
    judge: TrainingJudge | None = None
    reward: RewardSettings = RewardSettings()
    generate: GenerateSettings | None = None
    anchor: AnchorSettings | None = None
    tasks: dict[str, TaskSettings] = {}

    def task(self, name: str) -> TaskSettings:
        if name not in self.all_tasks:
            raise SetupError(f"--task must be one of {', '.join(self.tasks)}" if self.tasks else "there are no [tasks]")
        return self.all_tasks[name]

    @property
    def all_tasks(self) -> dict[str, TaskSettings]:
        """A run that lists no tasks has one, with no name."""
        return self.tasks or {"": TaskSettings(problems=self.problems, reward=self.reward)}


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.toml"))


def settings_file(source: str) -> Path:
    path = Path(source) if Path(source).is_file() or source not in recipe_names() else RECIPES / f"{source}.toml"
    if not path.is_file():
        hint = suggestion(source, recipe_names()) or f" The recipes: {', '.join(recipe_names())}."
        raise SetupError(f"{source!r} is neither a recipe nor a file.{hint}")
    return path


def load_settings(source: str, overrides: Sequence[str] = (), out: str | None = None) -> Settings:
    path = settings_file(source)
    try:
        tables = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SetupError(f"{path} is not valid TOML: {error}") from error
    for name in Settings.model_fields:
        if not isinstance(tables.setdefault(name, {}), dict):
            raise SetupError(f"{path}: {name} must be a table, written [{name}]")
    place_files(tables, path.parent)

    for override in overrides:
        if "=" not in override or "." not in override.partition("=")[0]:
            hint = _suggest(override.partition("=")[0].strip())
            raise SetupError(f"--set {override}: write TABLE.KEY=VALUE, as in train.max_steps=5.{hint}")
    keys = [set_value(tables, override) for override in overrides]
    for key in keys:
        table = table_at(tables, key.split(".")[:-1], key)
        if key.endswith("problems.train") and f"{key.removesuffix('train')}eval" not in keys:
            table.pop("eval", None)  # The file's held-out set belongs to the file's task.
    if "problems.train" in keys and not any(key.startswith("anchor.") for key in keys):
        tables["anchor"] = {}
    if "problems.train" in keys:
        tables["generate"] = {}
    if tables["tasks"] and (extra := [name for name in ("problems", "reward", "generate") if tables[name]]):
        raise SetupError(f"{source}: with [tasks] there is no [{extra[0]}]. Each task has its own problems and reward.")
    if not tables["tasks"] and bool(tables["generate"]) == ("train" in tables["problems"]):
        raise SetupError(f"{source}: give either problems.train or a table [generate]")
    train = tables["train"]
    train["output_dir"] = out or train.get("output_dir", f"runs/{path.stem}")
    if isinstance(train.get("model"), str):
        _follow_stage(train)
    tables = {name: table for name, table in tables.items() if table or name in ("train", "problems")}
    where = str(path) if path.parent != RECIPES else source
    try:
        settings = Settings.model_validate(tables)
    except ValidationError as error:
        raise SetupError(explain_settings(error, where, keys)) from error
    if any("reward_weights" in own for own in (train, *(task.train for task in settings.tasks.values()))):
        raise SetupError("train.reward_weights: weights go in the table [reward]")
    configs = [_task_config(name, task, settings.train, where) for name, task in settings.tasks.items()]
    check_objectives(configs or [settings.train])
    judged = any(own.reward.teacher == "judge" or own.reward.reviews for own in settings.all_tasks.values())
    # An anchor's judge shares the cap of this one.
    return (
        settings
        if judged or (settings.anchor and settings.anchor.judge)
        else settings.model_copy(update={"judge": None})
    )


def _follow_stage(train: dict[str, Any]) -> None:
    """An earlier run as the model stands for its best, which needs no warm-up."""
    run = Path(train["model"])
    if (run / "metrics.jsonl").is_file():
        if not (run / "model").is_dir():
            raise SetupError(f"train.model: the run in {run} has not finished. Run its command again.")
        train["model"] = str(run / ("best" if (run / "best").is_dir() else "model"))
    if (run / "metrics.jsonl").is_file() or (run / CARD).is_file():
        train.setdefault("sft_steps", 0)


def _task_config(name: str, task: TaskSettings, config: Config, where: str) -> Config:
    if not task.problems.train:
        raise SetupError(f"{where}: tasks.{name}.problems.train must be set")
    check_task(name, task.train)
    try:
        return dataclasses.replace(config, **task.train)
    except ValidationError as error:
        raise SetupError(explain_settings(error, f"{where}: tasks.{name}.train")) from error


def settings_from_flags(model: type[Model], flags: dict[str, Any], overrides: Sequence[str]) -> Model:
    """For a command that has flags for the usual settings of one table, and --set for the others."""
    values = {name: value for name, value in flags.items() if value is not None}
    for override in overrides:
        key, _, text = override.partition("=")
        values[key.strip().removeprefix("judge.")] = parse_value(text.strip())
    try:
        return model.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        key = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            raise SetupError(f"--set: there is no setting {key}.{suggestion(key, model.model_fields)}") from None
        flag = {"spec": "--judge", "url": "--url", "task": "--task"}.get(key, key)
        raise SetupError(f"{flag}: {fault['msg'].removeprefix('Value error, ')}") from None


def explain_settings(error: ValidationError, source: str, overridden: Sequence[str] = ()) -> str:
    unknown = ("extra_forbidden", "unexpected_keyword_argument")
    first = min(error.errors(), key=lambda fault: fault["type"] not in unknown)
    key = ".".join(map(str, first["loc"]))
    where = (
        "--set"
        if any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in overridden)
        else source
    )
    if first["type"] in unknown:
        return f"{where}: there is no setting {key}.{_suggest(key)}"
    if first["type"] == "missing":
        return f"{where}: {key} must be set"
    given = "" if first["type"] == "value_error" else f", not {first['input']!r}"
    return f"{where}: {key}: {first['msg'].removeprefix('Value error, ')}{given}"


def _suggest(key: str) -> str:
    known = [f"train.{field.name}" for field in dataclasses.fields(Config)]
    tables: dict[str, type[BaseModel]] = {
        "problems": ProblemSettings,
        "judge": TrainingJudge,
        "reward": RewardSettings,
        "generate": GenerateSettings,
        "anchor": AnchorSettings,
    }
    for table, model in tables.items():
        known += [f"{table}.{name}" for name in model.model_fields]
    if task := re.match(r"tasks\.[^.]+\.", key):
        known = [name for name in known if name.startswith(("problems.", "reward."))]
        return suggestion(key.removeprefix(task[0]), [*known, *TaskSettings.model_fields])
    last = key.split(".")[-1]
    if key.startswith("reward.checks."):
        return suggestion(last, Check.model_fields)
    misplaced = [name for name in known if name.split(".")[1] == {"lr": "learning_rate"}.get(last, last)]
    return f" Did you mean {misplaced[0]!r}?" if misplaced else suggestion(key, [*known, *Settings.model_fields])
