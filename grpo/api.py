"""`Trainer`: makes a plan of its arguments, loads the model, and hands both to the loop in `trainer.py`."""

import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import set_seed

from grpo import trainer
from grpo.config import Config
from grpo.errors import SetupError
from grpo.model import in_place
from grpo.model.load import load_policy, policy_of
from grpo.model.optimizer import make_optimizer
from grpo.model.sharded import check_sharding, splits_model
from grpo.objectives.custom import AdvantageFunc, Hooks, LossFunc
from grpo.prompts import is_stream
from grpo.records import Prompt, Rows, Sample
from grpo.rewards import RewardFunc
from grpo.run.callbacks import Callbacks, arguments_of
from grpo.run.evaluation import Evaluation
from grpo.run.lifecycle import Lifecycle
from grpo.run.plan import Plan
from grpo.run.recorder import Watcher
from grpo.sampling.episodes import Factory
from grpo.sampling.given import RolloutFunc
from grpo.sampling.tools import ToolFunc
from grpo.tasks import Task, find_task


class Trainer:
    """Trains `config.model` on the prompts of `train_dataset`, or resumes doing so. docs/python.md has the rest."""

    _first_step = 0  # From which `train_loss` is the mean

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
        if not isinstance(config, Config):
            raise SetupError(f"the first argument must be a grpo.Config, not a {type(config).__name__}")
        has_rows, trains_in_place = is_stream(train_dataset) or len(train_dataset), model is not None or peft_config
        if tasks and (has_rows or reward_funcs or gates or tools or environment_factory):
            raise SetupError("with tasks, each Task has its own rows, rewards, gates and tools, and no environment")
        if len(tasks) > 1 and eval_dataset is not None:
            raise SetupError("with several tasks, call evaluate(rows, task=...) from on_step, in place of eval_dataset")
        check_sharding(config, is_loaded=bool(trains_in_place))
        if environment_factory and not has_rows and config.max_steps > 0:
            train_dataset = [{}] * config.prompts_per_step  # `reset` gives each prompt.

        # Whatever else can be wrong with the input is found here, before the model loads.
        self._plan = plan = Plan(
            config,
            tasks or [Task("", train_dataset, reward_funcs, gates, tools)],  # type: ignore[arg-type]
            sft_dataset,
            metadata,
            hooks=Hooks(advantage_func, loss_func),
            model=model,
            tokenizer=processing_class,
            environment_factory=environment_factory,
            rollout_func=rollout_func,
            trainer=self,
        )
        self.active_tasks, self._processes, self._warm_up = plan.tasks, plan.processes, plan.warm_up
        self._evaluation = None if eval_dataset is None else self._evaluation_on(eval_dataset)
        self._on_step, self._listeners = partial(on_step, self) if on_step else None, list(callbacks)
        # What TRL's reward and rollout functions expect to find
        self.accelerator, self.processing_class = plan.processes.accelerator, plan.text.tokenizer

        self._in_place = None
        if trains_in_place:
            if model is None:
                model = in_place.load(config.model, config, peft_config, trust_remote_code=config.trust_remote_code)
            self._in_place = in_place.adopt(model, config, peft_config, self.accelerator.device)
            plan.record["identity"]["the loaded model"] = in_place.fingerprint(self._in_place)
        self._open()

    @property
    def config(self) -> Config:
        """Like `model`, it cannot be replaced, as the trainer's parts have been built from it."""
        return self._plan.config

    @property
    def model(self) -> Any:
        return self.policy.model

    @property
    def environments(self) -> list[Any] | None:
        """All that `environment_factory` has made on this process, so that a script can close them."""
        pools = self._plan.pools
        return [environment for pool in pools.values() for environment in pool.made] if pools else None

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
        if not self.policy.frozen and any(task.objective.needs_reference for task in self.active_tasks):
            self.policy.frozen = self.policy.frozen_copy()
        callbacks, steps_per_epoch = self._callbacks, max(task.steps_per_epoch for task in self.active_tasks)
        with (
            callbacks.training(self._run.state, self._run.checkpoint, steps_per_epoch) if callbacks else nullcontext(),
            self._run.recording(self.policy, self._optimizer, self._on_step, callbacks or Watcher()) as run,
        ):
            trainer.train(self.active_tasks, self.policy, self._optimizer, run, self.config)
        summary = self._summary(time.perf_counter() - start)
        if callbacks:
            callbacks.log({name: summary[name] for name in ("train_runtime", "train_loss")})
            callbacks.send("on_train_end")
        return summary

    def warm_up(self) -> None:
        """Imitate `sft_dataset` for a few steps, once. GRPO can only reinforce what the model sometimes does."""
        if self._warm_up:
            # No checkpoint would keep the warm-up, were the server to fail at the first step.
            for task in self.active_tasks:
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
        run = self._plan.folder
        # TRL's scripts save into the run's own folder, where the model's config.json would replace the run's.
        target = Path(folder) if folder and Path(folder).resolve() != run.path.resolve() else run.model
        # Nothing waits for the main process, as a script may make this call there alone. Shards must come from all.
        if self._processes.is_main or splits_model(self.config):
            self.policy.save(target)

    def generate(self, prompts: Sequence[Prompt], task: str | None = None) -> list[Sample]:
        """The policy's greedy reply to each prompt. Unless the model is sharded, it needs no other process."""
        if isinstance(prompts, str):
            raise SetupError("generate takes a list of prompts")
        decoder = find_task(self.active_tasks, task).decoder
        if splits_model(self.config):
            decoder.backend.sync(self.policy)
        return decoder.greedy(self.policy, prompts)

    # `GRPOTrainer` has its own form of each of the next two.

    def _evaluation_on(self, rows: Any, task: str | None = None) -> Evaluation:
        return self._plan.evaluation(rows, task)

    def _open(self) -> None:
        """All that writes to the folder or reads weights."""
        self._claim()
        self.state: Any = self._run.state
        wanted = self._listeners or self._evaluation
        self._load(self._run.weights, arguments_of(self.config, bool(self._evaluation)) if wanted else None)

    def _claim(self, resumes_anything: bool = False) -> None:
        """Takes the folder, and goes on from any weights that it has."""
        self._run = Lifecycle(self._plan, resumes_anything)
        if self._run.weights:
            self._warm_up = None
            if self._in_place:
                in_place.restore(self._in_place, self._run.weights)

    def _summary(self, seconds: float) -> dict[str, Any]:
        """The last step's metrics, with the mean loss."""
        history = self._run.state.log_history[self._first_step :]
        losses = [step["loss"] for step in history if step["loss"] is not None]
        return (history[-1] if history else {}) | {"train_loss": fmean(losses or [0]), "train_runtime": seconds}

    def _load(self, weights: Path | None, callback_arguments: Any) -> None:
        parts = self.config, self._plan.text, self._processes
        self.policy = policy = policy_of(self._in_place, *parts) if self._in_place else load_policy(*parts, weights)
        policy.own_base = uuid.uuid4().hex if self._in_place else ""
        set_seed((self.config.seed + self._processes.rank) % 2**32)  # As in TRL, for a function that draws at random.
        self._optimizer, self._optimized = make_optimizer(policy, self.config), policy.weights().values()
        self._callbacks: Callbacks | None = None
        if callback_arguments:
            self._callbacks = Callbacks(self._listeners, callback_arguments, policy, self._optimizer, self.evaluate)
