"""What a run's settings open: its processes, its judge and its tasks, once each."""

import math
import sys
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import transformers

from grpo import background
from grpo.api import Trainer
from grpo.errors import Impatient, SetupError
from grpo.model.load import load_policy, load_text
from grpo.model.policy import Policy
from grpo.model.processes import Processes
from grpo.run.folder import RunFolder
from judge.cache import CachedJudge
from judge.meter import Meter
from judge.settings import JudgeSettings, Table
from judge.types import Judge, JudgeUnusable, Probabilities, Value
from launch.pipeline.tasks import RunTask
from launch.prepare.data import Data
from launch.prepare.judges import check_certificate
from launch.settings.schema import Settings
from launch.student import open_judge
from launch.student.card import MARKING, Writing, prompt_format_of, read_card, spec_for, spec_of, write_card
from launch.student.lineage import Lineage, read_lineage, write_lineage
from problems.label import Teacher, likeliest_answer, probabilities_of_all
from problems.plain import typed
from problems.prompt import PromptFormat, long_fixed_questions
from problems.record import Problem

Result = TypeVar("Result")
CLOSING_PATIENCE = 10.0  # Seconds for which requests in flight may still reach the cache
BIAS_RULE = 2  # Version 1 guessed a judge's bias by default, and corrected it by labels on any evidence.


class Resources:
    def __init__(self, settings: Settings, data: Data, accounts: RunFolder | None, closing: ExitStack) -> None:
        """The judge's answers and the spending are kept in the folder `accounts`, if there is one."""
        self.settings, self.data, self.config = settings, data, (config := settings.train)
        self.folder, self.meter = RunFolder(config.output_dir), Meter(accounts.spending if accounts else None)
        self.processes = Processes(config.ddp_timeout, config.report_to, config.output_dir)
        self.text = load_text(config)
        self._closing = closing
        if judge := self._open(settings.training_judge(accounts)):
            judge.tells_outages = True
        self.judge = judge

        wording = _wording(settings, data)
        ready = [name for name, task in data.tasks.items() if task.train]  # Others' problems are still to be generated.
        self.tasks = [RunTask(name, settings, data.tasks[name], self.text, judge, wording) for name in ready]
        for warning in filter(None, [task.check_lengths(data.place) for task in self.tasks]):
            self.processes.say(warning)
        self.typed_tasks = [task for task in self.tasks if task.data.typed]
        self.prompt_version = wording.version if self.typed_tasks else 1
        # Hashes of the files of the user's tools and verifiers, by name
        self.code = {name: fingerprint for task in self.tasks for name, fingerprint in task.code.items()}
        # The version of the rule by which a judge is corrected. A run keeps the teacher that it began with.
        self.bias_rule: int = self.folder.begun_with.get("bias_rule", BIAS_RULE)
        columns, parent = settings.table.state if settings.table else (), spec_of(read_card(config.model))
        self._student = spec_for(typed(data.pooled("train")), columns, parent)

    def open_second_judge(self) -> CachedJudge | None:
        """The anchor's, or that of free text."""
        judge = self._open(self.settings.second_judge(self.folder))
        if judge and self.judge and judge.name.removesuffix(" bf16") == self.judge.name.removesuffix(" bf16"):
            which = "the second judge" if self.settings.free_text else "anchor.judge"
            raise SetupError(f"{which} is the judge that trains, so its opinion would not be independent")
        return judge

    def _open(self, settings: JudgeSettings | None) -> CachedJudge | None:
        if judge := open_judge(settings, self.meter) if settings else None:
            self._closing.callback(close, judge)
        return judge

    def check_certificate(self) -> dict[str, Any] | None:
        if self.settings.free_text and self.settings.judge and not self.settings.judge.require_certificate:
            return None  # A certificate is about typed answers. This judge has its trial.
        taught = [problem for task in self.tasks if task.judged for problem in typed(task.data.train)]
        return check_certificate(self.settings.judge, self.judge, taught)

    def load_policy(self, model: Path | None = None) -> Policy:
        config = replace(self.config, model=str(model or self.config.model))
        return load_policy(config, load_text(config) if model else self.text, self.processes)

    def lineage_at(self, trainer: Trainer, step: int) -> Lineage:
        """That of the model of this step, which may never have drawn a rare question."""
        drawn, state = self.data.pooled("answers"), trainer.state
        for task, active in zip(self.tasks, trainer.active_tasks, strict=True):
            config, rows = active.config, task.data.crossed or task.data.train
            # As if every redraw had been made, since a question that may have been drawn must not pass for a new one.
            a_round = config.prompts_per_step * (1 + config.max_redraws)
            by_then, by_now = (a_round * math.ceil(at / config.updates_per_round) for at in (step, state.global_step))
            count = by_then + max(0, state.prompts_drawn[active.name] - by_now)  # Some took the place of unscored ones.
            drawn += rows if task.data.pairs else [rows[active.prompts.at(at).index] for at in range(count)]
        return self.data.lineage.asking_only(typed(drawn), read_lineage(self.config.model))

    def describe(self, model: Path, lineage: Lineage, temperature: float = 1.0) -> None:
        """Writes what travels with the run's weights."""
        prompt_format = next((task.prompt_format for task in self.typed_tasks), None)
        spec = replace(self._student, temperature=temperature)
        write_card(model, self.config, prompt_format, spec, None if prompt_format else self._writing())
        write_lineage(model, lineage)

    def _writing(self) -> Writing:
        """Tasks may each have their own template, and then the model has none."""
        (task, *others), free_text = self.tasks, self.settings.free_text
        prompt = (None, None) if others else (task.settings.problems.prompt, task.settings.problems.system)
        tables: dict[str, Table] = {"reward": task.reward, "free_text": free_text} if free_text else {}
        marking = {name: table.model_dump(mode="json", include=MARKING[name]) for name, table in tables.items()}
        longest = max(task.config.max_completion_length for task in self.tasks)
        return Writing(*prompt, longest, any(task.data.tools for task in self.tasks), marking)


@contextmanager
def opened(settings: Settings, data: Data, accounts: RunFolder | None = None) -> Iterator[Resources]:
    transformers.logging.disable_progress_bar()
    with ExitStack() as closing:
        yield Resources(settings, data, accounts, closing)


def close(judge: CachedJudge) -> None:
    hurried = isinstance(sys.exception(), Impatient) or not judge.remote
    wait(judge.close(0 if hurried else CLOSING_PATIENCE))


def _wording(settings: Settings, data: Data) -> PromptFormat:
    """A student keeps the prompt that it was trained on. A new one gets version 2 or 3 on exact groups."""
    card = read_card(settings.train.model)
    if card and card.get("typed", True):
        return prompt_format_of(card)
    if any(settings.objective_of(task) == "exact" for task in settings.all_tasks.values()):
        crosses = any(task.crosses for task in data.tasks.values())  # Options come and go, so they are always listed.
        return PromptFormat(3) if crosses else PromptFormat(2, (), long_fixed_questions(typed(data.pooled("train"))))
    return PromptFormat(1)


def judged_probabilities(
    judge: Judge, problems: Sequence[Problem], processes: Processes, what: str
) -> list[Probabilities | None]:
    def ask(share: Sequence[Problem]) -> list[Probabilities | None]:
        return wait(probabilities_of_all(judge, share, hidden=not processes.is_main))

    processes.say(f"Asking the judge about {len(problems)} {what} problems.")
    return processes.map(ask, problems)


def taught_answers(
    teacher: Teacher, problems: Sequence[Problem], processes: Processes, what: str
) -> list[Value | None]:
    """Each one's label if the teacher goes by that, and else its judge's answer, as corrected."""
    answers = {problem.id: problem.label for problem in problems if teacher.knows(problem)}
    if teacher.judge and (unknown := [problem for problem in problems if problem.id not in answers]):
        for problem, found in zip(unknown, judged_probabilities(teacher.judge, unknown, processes, what), strict=True):
            answers[problem.id] = likeliest_answer(problem, found and teacher.corrected(problem, found))
        if all(answer is None for answer in answers.values()):
            raise JudgeUnusable(f"the judge answered none of the {what} problems")
    return [answers.get(problem.id) for problem in problems]


def wait(work: Coroutine[Any, Any, Result]) -> Result:
    """Run on the rewards' event loop, which is the one that the judge lives on."""
    future = background.submit(work)
    try:
        return future.result()
    except JudgeUnusable as error:
        raise SetupError(str(error)) from error  # Of a kind that stops every process.
    finally:
        future.cancel()
