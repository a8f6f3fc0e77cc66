"""A run's parts, built and checked before any weights are read or anything is written."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from grpo.config import Config, check_objectives, check_task
from grpo.errors import SetupError
from grpo.interfaces import Objective
from grpo.model.load import check_model, check_weights
from grpo.model.optimizer import check_optimizer
from grpo.model.processes import Processes
from grpo.model.reward_model import as_functions
from grpo.model.sharded import check_sampling, check_sharding
from grpo.model.tokens import Tokenization
from grpo.objectives import objective_for, objectives_for
from grpo.objectives.custom import Hooks
from grpo.prompts import fingerprint
from grpo.records import Row, Rows
from grpo.run.code import captured_values, code_fingerprint
from grpo.run.evaluation import Evaluation
from grpo.run.folder import RunFolder
from grpo.run.warm_up import WarmUp
from grpo.sampling.decoder import SamplingOptions
from grpo.sampling.episodes import Factory, make_decoder, own_rewards, pools_of
from grpo.sampling.given import RolloutFunc, Rollouts
from grpo.tasks import ActiveTask, Task, find_task


class Plan:
    """`Trainer` makes one and opens it. A dry run makes one and calls `check`. The arguments are `Trainer`'s."""

    def __init__(
        self,
        config: Config,
        tasks: Sequence[Task],
        sft_dataset: Rows = (),
        metadata: Row | None = None,
        *,
        hooks: Hooks = Hooks(),  # noqa: B008
        model: Any = None,
        tokenizer: Any = None,
        environment_factory: Factory | Mapping[str, Factory] | None = None,
        rollout_func: RolloutFunc | None = None,
        trainer: Any = None,  # For `rollout_func`, which is given it
    ) -> None:
        _check_tasks(tasks)
        check_optimizer(config)
        if config.steps_ahead and (environment_factory or rollout_func):
            cause = "as a checkpoint could not hold what they keep until their episodes are scored"
            raise SetupError(f"steps_ahead cannot go with environments or a rollout_func, {cause}")
        self.config, self.folder = config, RunFolder(config.output_dir)
        self._hooks, self._rollout_func, self._trainer = hooks, rollout_func, trainer
        self.pools = pools_of(environment_factory) if environment_factory else None

        self._given, configs = list[Task](), list[Config]()
        for number, task in enumerate(tasks):
            # Tasks count their positions separately, so with one seed they would draw the same noise.
            settings = replace(config, seed=(config.seed + number) % 2**32, **task.settings)
            task, settings = self._with_all_rewards(task, settings)
            self._given.append(task)
            configs.append(settings)
        check_objectives(configs)
        objectives = objectives_for(configs, hooks)

        self.processes = Processes(config.ddp_timeout, config.report_to, config.output_dir)
        self.text = Tokenization(config.model, config.chat_template_kwargs, config.trust_remote_code, tokenizer, model)
        self.tasks = [self._activate(task, objective) for task, objective in zip(self._given, objectives, strict=True)]
        if not (config.use_vllm or rollout_func):
            check_sampling(config, [task.name for task in self.tasks if task.sampler.draws])
        self.warm_up = WarmUp(sft_dataset, self.tasks, config, self.processes) if len(sft_dataset) else None
        self.max_steps = max(task.max_steps for task in self.tasks)

        others = hooks._asdict() | {"rollout_func": rollout_func, "environment_factory": environment_factory}
        self._functions = {name: func for task in self.tasks for name, func in task.functions.items()} | others
        self._hashes_files = "code" in (metadata or {})
        self.record = self._record(sft_dataset, metadata or {})

    def check(self) -> None:
        """Raises what opening the run would raise about its folder and its model."""
        check_sharding(self.config, is_loaded=False)
        self.folder.check_writable()
        self.folder.check_same_run(self.config, self.record)
        check_model(self.config, self.text, self.processes)
        if latest := self.folder.latest_checkpoint:
            check_weights(latest)

    def captured(self) -> dict[str, dict[str, str]]:
        """The values that its functions can read now, unless the caller has hashed whole files, which may move."""
        return {} if self._hashes_files else captured_values(self._functions)

    def evaluation(self, rows: Any, task: str | None = None, generations: int | None = None) -> Evaluation:
        """On other rows, with that task's rewards and loss."""
        trained = find_task(self.tasks, task)
        given, config = self._given[self.tasks.index(trained)], replace(trained.config, updates_per_generation=1)

        def task_for(rows: Rows, where: str) -> ActiveTask:
            active = self._activate(replace(given, train_dataset=rows), objective_for(config, self._hooks), where)
            options = active.decoder.options  # Here a group of one will do, which a Config would refuse.
            active.decoder.options = replace(options, num_generations=generations or options.num_generations)
            return active

        return Evaluation(rows, task_for)

    def _with_all_rewards(self, task: Task, config: Config) -> tuple[Task, Config]:
        """Reward models become functions, and an environment's own reward joins them."""
        funcs = as_functions(task.reward_funcs, config.chat_template_kwargs, config.trust_remote_code)
        more = own_rewards(self.pools) if self.pools else []
        weights = config.reward_weights and (*config.reward_weights, *[1.0] * len(more))
        return replace(task, reward_funcs=funcs + more), replace(config, reward_weights=weights)

    def _activate(self, task: Task, objective: Objective, where: str = "") -> ActiveTask:
        decoder = make_decoder(self.text, SamplingOptions.of(objective.config), task.tools, self.pools)
        sampler = Rollouts(self._rollout_func, self._trainer, decoder) if self._rollout_func else decoder
        where = where or (f"tasks[{task.name!r}].train_dataset" if task.name else "train_dataset")
        return ActiveTask(task, objective, decoder, sampler, self.processes, where)

    def _record(self, sft_dataset: Rows, metadata: Row) -> dict[str, Any]:
        """What config.json holds besides the settings. Its identity, code and captured values must match to resume."""
        config, names = self.config, [task.name for task in self.tasks]
        resolved = {"max_steps": self.max_steps, "epsilon_high": config.clip_high}
        resolved["local_model"] = Path(config.model).exists()
        identity = {key: value for task in self.tasks for key, value in task.identity.items()}
        identity |= {"sft_dataset": fingerprint(sft_dataset, "sft_dataset"), "tasks": names}
        code = {name: code_fingerprint(func) for name, func in self._functions.items() if func}
        code |= {name: of_file + code.get(name, "") for name, of_file in metadata.get("code", {}).items()}
        record = {"resolved": resolved, **metadata, "identity": identity | metadata.get("identity", {})}
        record |= {"code": code, "captured": self.captured()}
        return dict(json.loads(json.dumps(record, default=str)))  # As it will read back


def _check_tasks(tasks: Sequence[Task]) -> None:
    names = [task.name for task in tasks]
    for task in tasks:
        if names.count(task.name) > 1 or not 0 < task.weight < math.inf:
            raise SetupError(f"the task {task.name} needs a name of its own and a weight above 0")
        if names != [""] or task.settings:  # A run's only task needs no name.
            check_task(task.name, task.settings)
