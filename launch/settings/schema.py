"""The tables of a settings file. `[train]` is `grpo.Config`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from grpo.config import USED_BY, Config
from grpo.errors import SetupError
from grpo.run.folder import RunFolder
from judge.settings import JudgeSettings, Positive, Table
from problems.io.importer import Import
from problems.io.questions import imports
from problems.prepare.generate import GenerateSettings
from problems.record import first_fault
from problems.rewards.settings import RewardSettings

ONE_OR_MORE = BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given])
Several = Annotated[tuple[str, ...], ONE_OR_MORE]
Price = Annotated[float, Field(ge=0)]
FOR_SAMPLING = ("num_iterations", "mask_truncated_completions", "trust_region", "stop_on_collapse")


class ProblemSettings(Table):
    train: Path | None = None  # Needed unless there is a table [generate]
    eval: Path | None = None  # By default a fifth of `train` is held out
    answers: Path | None = None  # For the warm-up, which otherwise teaches only a typed reply's format
    pairs: Path | None = None  # For DPO to train on, in place of `train`
    prompt: str | None = None  # A template that makes a plain row's prompt from its columns
    system: str | None = None
    tools: tuple[str, ...] = ()
    # These two are for typed problems that ask many questions.
    unseen: Annotated[float, Field(ge=0, le=0.4)] = 0.15  # The share of those that are held out whole
    cross: bool = True  # Whether a run from a file also asks each text other questions, whose labels follow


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
    input_price: Price | None = None  # That judge's, for a service that reports no cost
    output_price: Price | None = None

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


class FreeTextSettings(Table):
    """A run on a table of prompts, which a judge pays. What it leaves out of [train] is chosen to suit the table."""

    reference: str | None = None  # The column with a good reply, which the judge sees and the warm-up imitates
    label: str | None = None  # The column with the truth, which only evaluation sees
    max_words: Annotated[int, Field(ge=1)] | None = None
    warm_up: bool = True
    trial: bool = True  # Whether the judge is tried before training
    second_judge: JudgeSettings | None = None  # For an independent opinion of the held-out replies
    family: str | None = None
    encoding: str | None = None
    skip_bad: bool = False


class Settings(Table):
    train: Config
    problems: ProblemSettings
    judge: TrainingJudge | None = None
    reward: RewardSettings = RewardSettings()
    generate: GenerateSettings | None = None
    anchor: AnchorSettings | None = None
    tasks: dict[str, TaskSettings] = {}
    table: TableSettings | None = None
    free_text: FreeTextSettings | None = None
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

    def objective_of(self, task: TaskSettings) -> str:
        return str(task.train.get("objective", self.train.objective))

    def training_judge(self, folder: RunFolder | None) -> TrainingJudge | None:
        """With its cache in the run's `folder`, unless it names one."""
        if not (self.judge and folder):
            return self.judge
        return self.judge.model_copy(update={"cache": self.judge.cache or folder.judge_cache})

    def second_judge(self, folder: RunFolder | None) -> JudgeSettings | None:
        """The anchor's, or that of free text. It has prices of its own, and shares the cap of the judge that trains."""
        cap, cache = self.judge.max_cost if self.judge else None, folder.anchor_cache if folder else None
        if self.free_text and (judge := self.free_text.second_judge):
            return judge.model_copy(update={"max_cost": judge.max_cost or cap, "cache": judge.cache or cache})
        if not (self.anchor and self.anchor.judge):
            return None
        service = self.anchor.model_dump(include={"url", "input_price", "output_price"})
        return JudgeSettings(spec=self.anchor.judge, max_cost=cap, cache=cache, **service)

    def with_train(self, **changes: Any) -> "Settings":
        return self.model_copy(update={"train": replace(self.train, **changes)})

    def unless_given(self, **train: Any) -> "Settings":
        """With these values in [train], wherever the user has set none."""
        return self.with_train(**{key: value for key, value in train.items() if key not in self.given})

    def exact_stage(self) -> "Settings":
        """The first of two stages."""
        changes = {"max_steps": -1} if "num_train_epochs" in self.exact else {}
        folder = RunFolder(self.train.output_dir).exact_stage
        return self._first_stage(folder, changes | self.exact | {"objective": "exact"}, exact={})

    def warm_up_stage(self) -> "Settings":
        """For free text. As a run of its own, it has a schedule, checkpoints, a verdict and a model."""
        steps, folder = self.train.sft_steps, RunFolder(self.train.output_dir).warm_up_stage
        changes = {"objective": "sft", "max_steps": steps, "learning_rate": self.train.sft_learning_rate}
        changes |= {"warmup_steps": min(steps // 12, 30), "updates_per_generation": 1, "max_redraws": 0}
        free_text = self.free_text and self.free_text.model_copy(update={"second_judge": None})
        return self._first_stage(folder, changes, free_text=free_text)

    def _first_stage(self, folder: RunFolder, changes: dict[str, Any], **tables: Any) -> "Settings":
        """It drops the settings of [train] that only a sampled objective reads."""
        defaults = {key: getattr(Config(model=""), key) for key in (*USED_BY, *FOR_SAMPLING)}
        stage = self.with_train(**defaults | changes | {"output_dir": str(folder)})
        return stage.model_copy(update={"anchor": None, **tables})

    def after_warm_up(self) -> "Settings":
        return self.with_train(model=str(RunFolder(self.train.output_dir).warm_up_stage.model.resolve()))

    def sampled_stage(self) -> "Settings":
        """The one after exact groups, which starts from their model and so needs no warm-up."""
        model = RunFolder(self.train.output_dir).exact_stage.model.resolve()
        reward = self.reward.model_copy(update={"correct_bias": self.reward.correct_bias is not False})
        return self.with_train(model=str(model)).unless_given(sft_steps=0).model_copy(update={"reward": reward})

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


# The class of each table. One that may be left out is annotated `Class | None`.
TABLES = {name: (*get_args(field.annotation), field.annotation)[0] for name, field in Settings.model_fields.items()}
