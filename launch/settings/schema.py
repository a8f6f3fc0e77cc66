"""The tables of a settings file. `[train]` is `grpo.Config`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from grpo.config import USED_BY, Config
from grpo.errors import SetupError
from judge.settings import JudgeSettings, Positive, Table
from problems.io.importer import Import
from problems.io.questions import imports
from problems.prepare.generate import GenerateSettings
from problems.record import first_fault
from problems.rewards.settings import RewardSettings

ONE_OR_MORE = BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given])
Several = Annotated[tuple[str, ...], ONE_OR_MORE]
FOR_SAMPLING = ("num_iterations", "mask_truncated_completions")


class ProblemSettings(Table):
    train: Path | None = None  # Needed unless there is a table [generate]
    eval: Path | None = None  # By default a fifth of `train` is held out
    answers: Path | None = None  # For the warm-up, which otherwise teaches only a typed reply's format
    pairs: Path | None = None  # For DPO to train on, in place of `train`
    prompt: str | None = None  # A template that makes a plain row's prompt from its columns
    system: str | None = None
    tools: tuple[str, ...] = ()


class TaskSettings(Table):
    problems: ProblemSettings
    reward: RewardSettings = RewardSettings()
    train: dict[str, Any] = {}  # Where it departs from [train]
    weight: Positive = 1.0


class TrainingJudge(JudgeSettings):
    certificate: Path | None = None
    require_certificate: bool = False
    override_certificate: bool = False


class AnchorSettings(Table):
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
            raise ValueError(first_fault(error).message) from None
        return self


class TableSettings(Table):
    """How to read `problems.train` and `problems.eval` as tables. These are the flags of `grpo problems import`."""

    state: Several = ()  # With none, the files hold problems already
    question: Several = ()
    label: Several = ()
    type: Annotated[tuple[Literal["choice", "decision", "score", "tags"], ...], ONE_OR_MORE] = ()
    options_file: Annotated[tuple[Path, ...], ONE_OR_MORE] = ()
    options: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    rename: dict[str, str] = {}
    family: str | None = None
    encoding: str | None = None
    skip_bad: bool = False

    @model_validator(mode="after")
    def _check_asked(self) -> "TableSettings":
        if bool(self.state) != bool(self.question) or (not self.state and self.model_fields_set - {"state"}):
            raise ValueError("a table needs both state and question")
        return self

    def imports(self) -> list[Import]:
        flags = self.model_dump(exclude={"question", "label", "options_file", "type", "skip_bad"})
        return imports(self.question, self.label, self.type, self.options_file, **flags)


class Settings(Table):
    train: Config
    problems: ProblemSettings
    judge: TrainingJudge | None = None
    reward: RewardSettings = RewardSettings()
    generate: GenerateSettings | None = None
    anchor: AnchorSettings | None = None
    tasks: dict[str, TaskSettings] = {}
    table: TableSettings | None = None
    exact: dict[str, Any] = {}  # For a first stage on exact groups, where it departs from [train]

    _recipe: str | None = None
    _given: frozenset[str] = frozenset()

    @property
    def recipe(self) -> str | None:
        """The bundled one that these came from."""
        return self._recipe

    @property
    def given(self) -> frozenset[str]:
        """The keys of [train] that were set, and not left to their defaults."""
        return self._given

    def exact_stage(self) -> "Settings":
        """It trains in a folder inside the run's."""
        defaults = Config(model="")
        own: dict[str, Any] = {key: getattr(defaults, key) for key in (*USED_BY, *FOR_SAMPLING)} | self.exact
        if "num_train_epochs" in own:
            own.setdefault("max_steps", -1)
        own |= {"objective": "exact", "output_dir": str(Path(self.train.output_dir, "exact"))}
        config = replace(self.train, **own)
        return self.model_copy(update={"train": config, "exact": {}, "anchor": None})

    def sampled_stage(self) -> "Settings":
        """The one after `exact_stage`, which starts from its model."""
        model = Path(self.train.output_dir, "exact", "model").resolve()
        config = replace(
            self.train, model=str(model), sft_steps=self.train.sft_steps if "sft_steps" in self.given else 0
        )
        reward = self.reward.model_copy(update={"correct_bias": self.reward.correct_bias is not False})
        return self.model_copy(update={"train": config, "reward": reward})

    def with_problems(self, train: Path) -> "Settings":
        return self.model_copy(update={"problems": self.problems.model_copy(update={"train": train})})

    def task(self, name: str) -> TaskSettings:
        if name not in self.all_tasks:
            raise SetupError(f"--task must be one of {', '.join(self.tasks)}" if self.tasks else "there are no [tasks]")
        return self.all_tasks[name]

    @property
    def all_tasks(self) -> dict[str, TaskSettings]:
        """A run that lists no tasks has one, with no name."""
        return self.tasks or {"": TaskSettings(problems=self.problems, reward=self.reward)}
