"""`Trainer`: checks its arguments, builds the parts, and hands them to the loop in `trainer.py`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from grpo import trainer
from grpo.config import Config, check_objectives, check_task
from grpo.errors import SetupError
from grpo.model.load import check_model, check_weights, load_policy, load_text
from grpo.model.optimizer import make_optimizer
from grpo.model.processes import Processes
from grpo.model.tokens import Text
from grpo.objectives import OBJECTIVES
from grpo.objectives.custom import AdvantageFunc, with_advantage_func
from grpo.records import Prompt, Rows, Sample
from grpo.rewards import RewardFunc
from grpo.run.checkpoint import checkpoints
from grpo.run.folder import check_same_run, check_writable
from grpo.run.lifecycle import Lifecycle, run_record
from grpo.run.warm_up import WarmUp
from grpo.sampling.custom import RolloutFunc, Rollouts
from grpo.sampling.decoder import SamplingOptions
from grpo.sampling.episodes import make_decoder
from grpo.sampling.tools import ToolFunc
from grpo.tasks import ActiveTask, Task, find_task


class Trainer:
    """Trains `config.model` on the prompts of `train_dataset`, or resumes doing so. docs/python.md has the rest."""

    def __init__(
        self,
        config: Config,
        train_dataset: Rows = (),
        reward_funcs: RewardFunc | Sequence[RewardFunc] = (),
        *,
        gates: Sequence[RewardFunc] = (),
        tools: Sequence[ToolFunc] = (),
        tasks: Sequence[Task] = (),
        sft_dataset: Rows = (),
        rollout_func: RolloutFunc | None = None,
        advantage_func: AdvantageFunc | None = None,
        on_step: Callable[["Trainer", dict[str, Any]], str | None] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        # Whatever can be wrong with the input is found before the model loads.
        if not isinstance(config, Config):
            raise SetupError(f"the first argument must be a grpo.Config, not a {type(config).__name__}")
        if tasks and (len(train_dataset) or reward_funcs or gates or tools):
            raise SetupError("with tasks, each Task has its own train_dataset, reward_funcs, gates and tools")
        _check_tasks(tasks)
        tasks = tasks or [Task("", train_dataset, reward_funcs, gates, tools)]
        # Tasks count their positions separately, so with one seed they would draw the same noise.
        configs = [replace(config, seed=(config.seed + n) % 2**32, **task.settings) for n, task in enumerate(tasks)]
        check_objectives(configs)
        objectives = [OBJECTIVES[own.objective](own) for own in configs]
        if advantage_func:
            objectives = with_advantage_func(objectives, advantage_func)

        self.config, self._processes = config, Processes(config.ddp_timeout, config.report_to, config.output_dir)
        text, self._tasks = load_text(config), list[ActiveTask]()
        for task, objective in zip(tasks, objectives, strict=True):
            decoder = make_decoder(text, SamplingOptions.of(objective.config), task.tools)
            sampler = Rollouts(rollout_func, self, decoder) if rollout_func else decoder
            where = f"tasks[{task.name!r}].train_dataset" if task.name else "train_dataset"
            self._tasks.append(ActiveTask(task, objective, decoder, sampler, self._processes, where))
        self._warm_up = WarmUp(sft_dataset, self._tasks, config, self._processes) if len(sft_dataset) else None
        hooks = {"advantage_func": advantage_func, "rollout_func": rollout_func}
        self._on_step = partial(on_step, self) if on_step else None
        self._open(text, run_record(self._tasks, sft_dataset, hooks, metadata or {}))

    def _open(self, text: Text, record: Mapping[str, Any]) -> None:
        """All that writes to the folder or reads weights."""
        self._run = Lifecycle(self.config, self._processes, self._tasks, record)
        if self._run.weights:
            self._warm_up = None
        self.policy = load_policy(self.config, text, self._processes, self._run.weights)
        self._optimizer = make_optimizer(self.policy, self.config)
        # What TRL's reward and rollout functions expect to find.
        self.state, self.accelerator = self._run.state, self._processes.accelerator
        self.model, self.processing_class = self.policy.model, text.tokenizer

    def train(self) -> None:
        if self._run.is_closed:
            return self._run.close()
        self.warm_up()
        if not self.policy.reference and any(task.objective.needs_reference for task in self._tasks):
            self.policy.reference = self.policy.frozen_copy()
        # `recording` restores the last checkpoint, keeps the logs, and saves when the loop ends or is interrupted.
        with self._run.recording(self.policy, self._optimizer, self._on_step) as run:
            trainer.train(self._tasks, self.policy, self._optimizer, run, self.config)

    def warm_up(self) -> None:
        """Imitate `sft_dataset` for a few steps, once. GRPO can only reinforce what the model sometimes does."""
        if self._warm_up:
            self._warm_up.teach(self.policy)
            self._warm_up = None

    def save_model(self, folder: str | Path | None = None) -> None:
        """The policy as it is now. `train` does this by itself at the end, into the run's `model`."""
        if self._processes.is_main:  # Nothing waits for it, as a script may make this call on that process alone.
            self.policy.save(self._run.model_folder(folder))

    def generate(self, prompts: Sequence[Prompt], task: str | None = None) -> list[Sample]:
        """The policy's greedy reply to each prompt, for evaluation. Every process must make the same call."""
        if isinstance(prompts, str):
            raise SetupError("generate takes a list of prompts")
        return self._processes.map(partial(find_task(self._tasks, task).decoder.greedy, self.policy), prompts)


class Rehearsal(Trainer):
    """Makes the constructor's checks, and neither writes anything nor reads weights. It cannot train."""

    def _open(self, text: Text, record: Mapping[str, Any]) -> None:
        check_writable(Path(self.config.output_dir))
        check_same_run(self.config, record)
        check_model(self.config, text, self._processes)
        for latest in checkpoints(Path(self.config.output_dir))[-1:]:
            check_weights(latest)


def _check_tasks(tasks: Sequence[Task]) -> None:
    names = [task.name for task in tasks]
    for task in tasks:
        if names.count(task.name) > 1 or not 0 < task.weight < math.inf:
            raise SetupError(f"the task {task.name} needs a name of its own and a weight above 0")
        check_task(task.name, task.settings)
