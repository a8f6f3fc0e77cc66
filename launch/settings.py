"""A run's settings: a TOML file or a bundled recipe, with overrides from the command line."""

import dataclasses
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, model_validator

from grpo.config import Config
from grpo.errors import SetupError
from judge.settings import JudgeSettings, Positive, ServiceSettings
from launch.cli import GENERATOR, KINDS
from problems.record import suggestion
from problems.text import read_text
from problems.weights import RewardSettings

RECIPES = Path(__file__).parent / "recipes"
Model = TypeVar("Model", bound=BaseModel)
PATHS = (
    ("problems", "train"),
    ("problems", "eval"),
    ("problems", "answers"),
    ("judge", "cache"),
    ("judge", "certificate"),
    ("anchor", "problems"),
    ("anchor", "certificate"),
)


class ProblemSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    train: Path | None = None  # Needed unless there is a table [generate]
    eval: Path | None = None  # By default a fifth of `train` is held out
    answers: Path | None = None  # Labelled problems for the warm-up, which otherwise teaches only the format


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
    judge: TrainingJudge
    reward: RewardSettings = RewardSettings()
    generate: GenerateSettings | None = None
    anchor: AnchorSettings | None = None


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
    for table, key in PATHS:
        if isinstance(tables[table].get(key), str):
            tables[table][key] = path.parent / Path(tables[table][key]).expanduser()

    keys = [_override(tables, override) for override in overrides]
    if "problems.train" in keys and "problems.eval" not in keys:
        tables["problems"].pop("eval", None)  # The file's held-out set belongs to the file's task.
    if not tables["anchor"] or ("problems.train" in keys and not any(key.startswith("anchor.") for key in keys)):
        del tables["anchor"]
    if "problems.train" in keys or not tables["generate"]:
        del tables["generate"]
    if ("generate" in tables) == ("train" in tables["problems"]):
        raise SetupError(f"{source}: give either problems.train or a table [generate]")
    tables["train"]["output_dir"] = out or tables["train"].get("output_dir", f"runs/{path.stem}")
    if "reward_weights" in tables["train"]:
        raise SetupError("train.reward_weights: weights for typed problems go in the table [reward]")
    try:
        return Settings.model_validate(tables)
    except ValidationError as error:
        raise SetupError(explain_settings(error, str(path) if path.parent != RECIPES else source, keys)) from error


def settings_from_flags(model: type[Model], flags: dict[str, Any], overrides: Sequence[str]) -> Model:
    """For a command that has flags for the usual settings of one table, and --set for the others."""
    values = {name: value for name, value in flags.items() if value is not None}
    for override in overrides:
        key, _, text = override.partition("=")
        values[key.strip().removeprefix("judge.")] = _value(text.strip())
    try:
        return model.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        key = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            raise SetupError(f"--set: there is no setting {key}.{suggestion(key, model.model_fields)}") from None
        flag = {"spec": "--judge", "url": "--url", "task": "--task"}.get(key, key)
        raise SetupError(f"{flag}: {fault['msg'].removeprefix('Value error, ')}") from None


def _value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return {"True": True, "False": False}.get(text, text)  # Text needs no quotes.


def _override(tables: dict[str, Any], override: str) -> str:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals or "." not in key:
        raise SetupError(f"--set {override}: write TABLE.KEY=VALUE, as in train.max_steps=5.{_suggest(key)}")
    *parents, last = key.split(".")
    table, value = tables, _value(text)
    for parent in parents:
        table = table.setdefault(parent, {})
        if not isinstance(table, dict):
            raise SetupError(f"--set {override}: {parent} is not a table")
    table[last] = Path(str(value)).expanduser() if (*parents, last) in PATHS else value
    return key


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
    last = key.split(".")[-1]
    misplaced = [name for name in known if name.split(".")[1] == {"lr": "learning_rate"}.get(last, last)]
    return f" Did you mean {misplaced[0]!r}?" if misplaced else suggestion(key, [*known, *Settings.model_fields])
