"""The tables of a settings file. `[train]` is `grpo.Config`."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError, model_validator

from grpo.config import Config
from grpo.errors import SetupError
from judge.settings import JudgeSettings, Positive, Table
from problems.prepare.generate import GenerateSettings
from problems.record import first_fault
from problems.rewards.settings import RewardSettings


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


class Settings(Table):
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
