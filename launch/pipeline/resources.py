"""What a run's settings open: its processes, its judge and its tasks, once each."""

import sys
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import transformers

from grpo import background
from grpo.config import Config
from grpo.errors import Impatient, SetupError
from grpo.model.load import load_policy, load_text
from grpo.model.policy import Policy
from grpo.model.processes import Processes
from grpo.model.tokens import Tokenization
from judge.cache import CachedJudge
from judge.meter import Meter
from judge.types import Judge, JudgeUnusable, Probabilities, Value
from launch.pipeline.tasks import ExactTask, PlainTask, RunTask, TypedTask
from launch.prepare.data import Data
from launch.settings.schema import Settings
from launch.student import open_judge
from launch.student.card import StudentSpec, duty_for, duty_of, read_card, wording_of, write_card
from launch.student.lineage import Lineage, write_lineage
from problems.label import likeliest_answer, probabilities_of_all
from problems.plain import typed
from problems.prompt import PromptFormat, long_fixed_questions
from problems.record import Problem

Result = TypeVar("Result")
CLOSING_PATIENCE = 10.0  # Seconds for which requests in flight may still reach the cache


@dataclass(frozen=True)
class Resources:
    config: Config
    text: Tokenization
    processes: Processes
    judge: CachedJudge | None
    meter: Meter
    tasks: list[RunTask]
    duty: StudentSpec
    lineage: Lineage

    def describe(self, model: Path, temperature: float = 1.0) -> None:
        """Writes what travels with the run's weights."""
        write_card(model, self.config, self.wording, replace(self.duty, temperature=temperature))
        write_lineage(model, self.lineage)

    def load_policy(self, model: Path | None = None) -> Policy:
        config = replace(self.config, model=str(model or self.config.model))
        return load_policy(config, load_text(config) if model else self.text, self.processes)

    @property
    def typed_tasks(self) -> list[TypedTask]:
        return [task for task in self.tasks if isinstance(task, TypedTask)]

    @property
    def wording(self) -> PromptFormat | None:
        return next((task.wording for task in self.typed_tasks), None)


@contextmanager
def opened(settings: Settings, data: Data, folder: Path | None = None) -> Iterator[Resources]:
    """With a run's `folder`, the judge's answers and the spending are kept there."""
    transformers.logging.disable_progress_bar()
    config, meter, judge = settings.train, Meter(folder and folder / "spend.jsonl"), None
    processes, text = Processes(config.ddp_timeout, config.report_to, config.output_dir), load_text(config)
    if settings.judge:
        cache = settings.judge.cache or (folder and folder / "judge.jsonl")
        judge = open_judge(settings.judge.model_copy(update={"cache": cache}), meter)
        judge.tells_outages = True
    try:
        tasks, wording = list[RunTask](), _wording(settings, data)
        for name, own in settings.all_tasks.items():
            kind = ExactTask if own.train.get("objective", config.objective) == "exact" else TypedTask
            task = (kind if data.tasks[name].typed else PlainTask)(name, own, data.tasks[name], config, text, judge)
            if isinstance(task, TypedTask):
                task.wording = replace(wording, fields=own.reward.fields)
            tasks.append(task)
        for warning in (warning for task in tasks for warning in task.check_lengths(data.place)):
            processes.say(warning)
        columns, parent = settings.table.state if settings.table else (), duty_of(read_card(config.model))
        duty = duty_for(typed(data.pooled("train")), columns, parent)
        yield Resources(config, text, processes, judge, meter, tasks, duty, data.lineage)
    finally:
        if judge:
            close(judge)


def close(judge: CachedJudge) -> None:
    hurried = isinstance(sys.exception(), Impatient) or not judge.remote
    wait(judge.close(0 if hurried else CLOSING_PATIENCE))


def _wording(settings: Settings, data: Data) -> PromptFormat:
    """A student keeps the prompt that it was trained on. A new one gets version 2 if it learns from exact groups."""
    card = read_card(settings.train.model)
    if card and card.get("typed", True):
        return wording_of(card)
    if any(own.train.get("objective", settings.train.objective) == "exact" for own in settings.all_tasks.values()):
        return PromptFormat(2, unlisted=long_fixed_questions(typed(data.pooled("train"))))
    return PromptFormat(1)


def judged_probabilities(
    judge: Judge, problems: Sequence[Problem], processes: Processes, what: str
) -> list[Probabilities | None]:
    def ask(share: Sequence[Problem]) -> list[Probabilities | None]:
        return wait(probabilities_of_all(judge, share, hidden=not processes.is_main))

    processes.say(f"Asking the judge about {len(problems)} {what} problems.")
    answers = processes.map(ask, problems)
    if all(answer is None for answer in answers):
        raise JudgeUnusable(f"the judge answered none of the {what} problems")
    return answers


def judged_answers(judge: Judge, problems: Sequence[Problem], processes: Processes, what: str) -> list[Value | None]:
    return list(map(likeliest_answer, problems, judged_probabilities(judge, problems, processes, what)))


def wait(work: Coroutine[Any, Any, Result]) -> Result:
    """Run on the rewards' event loop, which is the one that the judge lives on."""
    future = background.submit(work)
    try:
        return future.result()
    except JudgeUnusable as error:
        raise SetupError(str(error)) from error  # Of a kind that stops every process.
    finally:
        future.cancel()
