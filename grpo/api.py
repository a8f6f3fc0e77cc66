"""`Trainer`: checks its arguments, builds the parts, and hands them to the loop in `trainer.py`."""

import math
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import set_seed

from grpo import trainer
from grpo.config import Config, check_objectives, check_task
from grpo.errors import SetupError
from grpo.interfaces import Objective
from grpo.model import in_place
from grpo.model.load import check_model, check_weights, load_policy, policy_of
from grpo.model.optimizer import check_optimizer, make_optimizer
from grpo.model.processes import Processes
from grpo.model.reward_model import as_functions
from grpo.model.sharded import check_sampling, check_sharding, splits_model
from grpo.model.tokens import Tokenization
from grpo.objectives import objective_for, objectives_for
from grpo.objectives.custom import AdvantageFunc, Hooks, LossFunc
from grpo.prompts import is_stream
from grpo.records import Prompt, Rows, Sample
from grpo.rewards import RewardFunc
from grpo.run.callbacks import Callbacks, arguments_of
from grpo.run.checkpoint import checkpoints
from grpo.run.evaluation import Evaluation
from grpo.run.folder import check_same_run, check_writable
from grpo.run.lifecycle import Lifecycle, run_record
from grpo.run.recorder import Watcher
from grpo.run.warm_up import WarmUp
from grpo.sampling.custom import RolloutFunc, Rollouts
from grpo.sampling.decoder import Decoder, SamplingOptions
from grpo.sampling.environments import Environments, Factory, own_rewards, pools_of
from grpo.sampling.episodes import make_decoder
from grpo.sampling.tools import ToolFunc
from grpo.tasks import ActiveTask, Task, find_task


class Trainer:
    """Trains `config.model` on the prompts of `train_dataset`, or resumes doing so. docs/python.md has the rest."""

    def __init__(
        self,
        config: Config,
        train_dataset: Rows = (),
        reward_funcs: RewardFunc | str | Sequence[RewardFunc | str] = (),
        *,
        gates: Sequence[RewardFunc] = (),
        tools: Sequence[ToolFunc] = (),
        tasks: Sequence[Task] = (),
        sft_dataset: Rows = (),
        eval_dataset: Rows | Mapping[str, Rows] | None = None,
        model: Any = None,
        processing_class: Any = None,
        peft_config: Any = None,
        environment_factory: Factory | Mapping[str, Factory] | None = None,
        rollout_func: RolloutFunc | None = None,
        advantage_func: AdvantageFunc | None = None,
        loss_func: LossFunc | None = None,
        on_step: Callable[["Trainer", dict[str, Any]], str | None] | None = None,
        callbacks: Sequence[Any] = (),
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        # Whatever can be wrong with the input is found before the model loads.
        if not isinstance(config, Config):
            raise SetupError(f"the first argument must be a grpo.Config, not a {type(config).__name__}")
        has_rows = is_stream(train_dataset) or len(train_dataset)
        if tasks and (has_rows or reward_funcs or gates or tools or environment_factory):
            raise SetupError("with tasks, each Task has its own rows, rewards, gates and tools, and no environment")
        if len(tasks) > 1 and eval_dataset is not None:
            raise SetupError("with several tasks, call evaluate(rows, task=...) from on_step, in place of eval_dataset")
        _check_tasks(tasks)
        check_sharding(config, is_loaded=model is not None or bool(peft_config))
        check_optimizer(config)
        self._pools = pools_of(environment_factory) if environment_factory else None
        if self._pools and not has_rows and config.max_steps > 0:
            train_dataset = [{}] * config.prompts_per_step  # `reset` gives each prompt.
        tasks = tasks or [Task("", train_dataset, reward_funcs, gates, tools)]  # type: ignore[arg-type]
        # Tasks count their positions separately, so with one seed they would draw the same noise.
        configs = [replace(config, seed=(config.seed + n) % 2**32, **task.settings) for n, task in enumerate(tasks)]
        self._given, configs = map(list, zip(*map(self._with_all_rewards, tasks, configs), strict=True))
        check_objectives(configs)
        self._hooks, self._rollout_func = Hooks(advantage_func, loss_func), rollout_func
        objectives = objectives_for(configs, self._hooks)

        self._config, self._processes = config, Processes(config.ddp_timeout, config.report_to, config.output_dir)
        self._text = Tokenization(
            config.model, config.chat_template_kwargs, config.trust_remote_code, processing_class, model
        )
        self._tasks = [self._activate(*pair) for pair in zip(self._given, objectives, strict=True)]
        if not (config.use_vllm or rollout_func):
            check_sampling(config, [task.name for task in self._tasks if task.sampler.draws])
        self._evaluation = None if eval_dataset is None else self._evaluation_on(eval_dataset)
        self._warm_up = WarmUp(sft_dataset, self._tasks, config, self._processes) if len(sft_dataset) else None
        self._on_step, self._listeners = partial(on_step, self) if on_step else None, list(callbacks)

        hooks = self._hooks._asdict() | {"rollout_func": rollout_func, "environment_factory": environment_factory}
        record = run_record(self._tasks, sft_dataset, hooks, metadata or {})
        self._in_place = None
        if model is not None or peft_config:
            if model is None:
                model = in_place.load(config.model, config, peft_config, trust_remote_code=config.trust_remote_code)
            self._in_place = in_place.adopt(model, config, peft_config, self._processes.accelerator.device)
            record["identity"]["the loaded model"] = in_place.fingerprint(self._in_place)
        self._open(record)

    @property
    def config(self) -> Config:
        """Like `model`, it cannot be replaced, as the trainer's parts have been built from it."""
        return self._config

    @property
    def model(self) -> Any:
        return self.policy.model

    @property
    def environments(self) -> list[Any] | None:
        """All that `environment_factory` has made on this process, so that a script can close them."""
        return [environment for pool in self._pools.values() for environment in pool.made] if self._pools else None

    def train(self) -> dict[str, Any]:
        if self._run.is_closed:
            self._run.close()
            return self._summary(0.0)
        # A sharded optimiser holds only parts of the weights that it was made for.
        known = [*self._optimized, *(weight for group in self._optimizer.param_groups for weight in group["params"])]
        if not set(map(id, known)) >= set(map(id, self.policy.weights().values())):
            raise SetupError("some weights have been unfrozen since the trainer was made. Make another trainer.")
        start = time.perf_counter()
        self.warm_up()
        if not self.policy.frozen and any(task.objective.needs_reference for task in self._tasks):
            self.policy.frozen = self.policy.frozen_copy()
        callbacks, steps_per_epoch = self._callbacks, max(task.steps_per_epoch for task in self._tasks)
        # `recording` restores the last checkpoint, keeps the logs, and saves when the loop ends or is interrupted.
        with (
            callbacks.training(self._run.state, self._run.checkpoint, steps_per_epoch) if callbacks else nullcontext(),
            self._run.recording(self.policy, self._optimizer, self._on_step, callbacks or Watcher()) as run,
        ):
            trainer.train(self._tasks, self.policy, self._optimizer, run, self.config)
        summary = self._summary(time.perf_counter() - start)
        if callbacks:
            callbacks.log({name: summary[name] for name in ("train_runtime", "train_loss")})
            callbacks.send("on_train_end")
        return summary

    def warm_up(self) -> None:
        """Imitate `sft_dataset` for a few steps, once. GRPO can only reinforce what the model sometimes does."""
        if self._warm_up:
            for task in self._tasks:  # No checkpoint would keep the warm-up, were the server to fail at the first step.
                if task.sampler.draws:
                    task.decoder.backend.check_server(self.policy)
            self._warm_up.teach(self.policy)
            self._warm_up = None

    def evaluate(self, eval_dataset: Any = None, task: str | None = None, prefix: str = "eval") -> dict[str, Any]:
        """The run's rewards and loss on other rows, sampled and greedy. Every process must make the same call."""
        evaluation = self._evaluation if eval_dataset is None else self._evaluation_on(eval_dataset, task)
        if not evaluation:
            raise SetupError("there is nothing to evaluate on: give an eval_dataset")
        metrics = evaluation.run(self.policy, self.state, prefix)
        if self._callbacks:
            self._callbacks.evaluated(metrics)
        return metrics

    def save_model(self, folder: str | Path | None = None) -> None:
        """The policy as it is now. `train` does this by itself at the end, into the run's `model`."""
        # Nothing waits for the main process, as a script may make this call there alone. Shards must come from all.
        if self._processes.is_main or splits_model(self.config):
            self.policy.save(self._run.model_folder(folder))

    def generate(self, prompts: Sequence[Prompt], task: str | None = None) -> list[Sample]:
        """The policy's greedy reply to each prompt. Unless the model is sharded, it needs no other process."""
        if isinstance(prompts, str):
            raise SetupError("generate takes a list of prompts")
        decoder = find_task(self._tasks, task).decoder
        if splits_model(self.config):
            decoder.backend.sync(self.policy)
        return decoder.greedy(self.policy, prompts)

    def _with_all_rewards(self, task: Task, config: Config) -> tuple[Task, Config]:
        """Reward models become functions, and an environment's own reward joins them."""
        funcs = as_functions(task.reward_funcs, config.chat_template_kwargs, config.trust_remote_code)
        more = own_rewards(self._pools) if self._pools else []
        weights = config.reward_weights and (*config.reward_weights, *[1.0] * len(more))
        return replace(task, reward_funcs=funcs + more), replace(config, reward_weights=weights)

    def _activate(self, task: Task, objective: Objective, where: str = "") -> ActiveTask:
        text, options = self._text, SamplingOptions.of(objective.config)
        if self._pools:
            decoder: Decoder = Environments(text, options, task.tools, self._pools)
        else:
            decoder = make_decoder(text, options, task.tools)
        sampler = Rollouts(self._rollout_func, self, decoder) if self._rollout_func else decoder
        where = where or (f"tasks[{task.name!r}].train_dataset" if task.name else "train_dataset")
        return ActiveTask(task, objective, decoder, sampler, self._processes, where)

    def _evaluation_on(self, rows: Any, task: str | None = None, generations: int | None = None) -> Evaluation:
        trained = find_task(self._tasks, task)
        given, config = self._given[self._tasks.index(trained)], replace(trained.config, updates_per_generation=1)

        def task_for(own: Rows, where: str) -> ActiveTask:
            active = self._activate(replace(given, train_dataset=own), objective_for(config, self._hooks), where)
            options = active.decoder.options  # Here one will do, which a Config would refuse.
            active.decoder.options = replace(options, num_generations=generations or options.num_generations)
            return active

        return Evaluation(rows, task_for)

    def _open(self, record: Mapping[str, Any]) -> None:
        """All that writes to the folder or reads weights."""
        self._run = Lifecycle(self.config, self._processes, self._tasks, record)
        self.state: Any = self._run.state
        if self._run.weights:
            self._warm_up = None
        if self._run.weights and self._in_place:
            in_place.restore(self._in_place, self._run.weights)
        wanted = self._listeners or self._evaluation
        self._load(self._run.weights, arguments_of(self.config, bool(self._evaluation)) if wanted else None)

    def _load(self, weights: Path | None, callback_arguments: Any) -> None:
        parts = self.config, self._text, self._processes
        self.policy = policy_of(self._in_place, *parts) if self._in_place else load_policy(*parts, weights)
        self.policy.own_base = uuid.uuid4().hex if self._in_place else ""
        set_seed((self.config.seed + self._processes.rank) % 2**32)  # As in TRL, for a function that draws at random.
        self._optimizer, self._optimized = make_optimizer(self.policy, self.config), self.policy.weights().values()
        # What TRL's reward and rollout functions expect to find.
        self.accelerator, self.processing_class = self._processes.accelerator, self._text.tokenizer
        self._callbacks: Callbacks | None = None
        if callback_arguments:
            self._callbacks = Callbacks(
                self._listeners, callback_arguments, self.policy, self._optimizer, self.evaluate
            )

    def _summary(self, seconds: float, first_step: int = 0) -> dict[str, Any]:
        """The last step's metrics, with the mean loss of all from `first_step` on."""
        history = self._run.state.log_history[first_step:]
        losses = [step["loss"] for step in history if step["loss"] is not None]
        return (history[-1] if history else {}) | {"train_loss": fmean(losses or [0]), "train_runtime": seconds}


class Rehearsal(Trainer):
    """Makes the constructor's checks, and neither writes anything nor reads weights. It cannot train."""

    def _open(self, record: Mapping[str, Any]) -> None:
        check_writable(Path(self.config.output_dir))
        check_same_run(self.config, record)
        check_model(self.config, self._text, self._processes)
        for latest in checkpoints(Path(self.config.output_dir))[-1:]:
            check_weights(latest)


def _check_tasks(tasks: Sequence[Task]) -> None:
    names = [task.name for task in tasks]
    for task in tasks:
        if names.count(task.name) > 1 or not 0 < task.weight < math.inf:
            raise SetupError(f"the task {task.name} needs a name of its own and a weight above 0")
        check_task(task.name, task.settings)
