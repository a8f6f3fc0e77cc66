"""transformers' `TrainerCallback`s, and the evaluations, logs and checkpoints that they ask for."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from torch.optim import Optimizer
from transformers import DefaultFlowCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler

from grpo.config import Config
from grpo.model.policy import Policy
from grpo.records import State
from grpo.run.recorder import Watcher

STATE_FILE = "trainer_state.json"
LATEST = ("epoch", "grad_norm", "learning_rate", "num_tokens")  # The others are averaged since the last log.


def arguments_of(config: Config, evaluates: bool) -> Any:
    """What a callback finds as `args` where there is no `TrainingArguments`."""
    defaults = {field.name: field.default for field in fields(TrainingArguments)}
    flow = {"logging_steps": 1, "save_strategy": "no", "eval_strategy": "steps" if evaluates else "no"}
    return SimpleNamespace(**defaults | asdict(config) | flow | {"eval_steps": config.eval_steps or 2**62})


class Callbacks(Watcher):
    def __init__(
        self, callbacks: Sequence[Any], args: Any, policy: Policy, optimizer: Optimizer, evaluate: Callable[[], Any]
    ) -> None:
        self._args, self._evaluate, self._optimizer = args, evaluate, optimizer
        schedule = SimpleNamespace(get_last_lr=lambda: [group["lr"] for group in optimizer.param_groups])
        parts = policy.model, policy.text.tokenizer, optimizer, schedule
        self.handler = CallbackHandler([DefaultFlowCallback, *callbacks], *parts)
        is_first_here = policy.processes.accelerator.is_local_main_process
        self.state = TrainerState(is_world_process_zero=policy.processes.is_main, is_local_process_zero=is_first_here)
        self._control, self._unlogged = TrainerControl(), list[dict[str, Any]]()
        self.log: Callable[[dict[str, Any]], None] = self.record
        self.send("on_init_end")

    @contextmanager
    def training(self, run: State, checkpoint: Path | None, steps_per_epoch: int) -> Iterator[None]:
        state, self._steps_per_epoch, self._in_epoch = self.state, steps_per_epoch, False
        if checkpoint and (checkpoint / STATE_FILE).is_file():
            saved = TrainerState.load_from_json(str(checkpoint / STATE_FILE))
            state.log_history, state.best_metric = saved.log_history, saved.best_metric
        state.global_step, state.max_steps = run.global_step, run.max_steps
        state.epoch, state.num_train_epochs = (
            run.global_step / steps_per_epoch,
            math.ceil(run.max_steps / steps_per_epoch),
        )
        state.compute_steps(self._args, run.max_steps)
        self.send("on_train_begin")
        before = self._optimizer.register_step_pre_hook(lambda *_: self.send("on_pre_optimizer_step"))
        after = self._optimizer.register_step_post_hook(lambda *_: self.send("on_optimizer_step"))
        with before, after:
            yield

    def step_begins(self) -> None:
        if not self._in_epoch:
            self._in_epoch = True
            self.send("on_epoch_begin")
        self.send("on_step_begin")

    def step_ended(self, metrics: dict[str, Any]) -> str | None:
        state = self.state
        state.global_step, state.epoch = metrics["step"], metrics["step"] / self._steps_per_epoch
        state.num_input_tokens_seen = metrics["num_tokens"]
        self._unlogged.append(dict(metrics))
        self.send("on_step_end")
        metrics |= self._obey()
        if state.global_step % self._steps_per_epoch == 0 or self._control.should_training_stop:
            self._in_epoch = False
            self.send("on_epoch_end")
            metrics |= self._obey()
        is_early = self._control.should_training_stop and state.global_step < state.max_steps
        return "a callback asked for it" if is_early else None

    def saved(self, checkpoint: Path) -> None:
        self.wants_checkpoint = False
        if self.state.is_world_process_zero:
            self.state.save_to_json(str(checkpoint / STATE_FILE))
        self.send("on_save")

    def record(self, logs: dict[str, Any]) -> None:
        logs = logs | ({} if self.state.epoch is None else {"epoch": self.state.epoch})
        self.state.log_history.append(logs | {"step": self.state.global_step})
        self.send("on_log", logs=logs)

    def evaluated(self, metrics: dict[str, Any]) -> None:
        self.log(metrics)
        self.send("on_evaluate", metrics=metrics)
        name, best = self._args.metric_for_best_model, self.state.best_metric
        if name and (score := metrics.get(name, metrics.get(f"eval_{name}"))) is not None:
            self.state.best_metric = (
                score if best is None else (max if self._args.greater_is_better else min)(best, score)
            )

    def send(self, event: str, **more: Any) -> None:
        self._control = getattr(self.handler, event)(self._args, self.state, self._control, **more)

    def _obey(self) -> dict[str, Any]:
        """Returns the results of an evaluation, if one was asked for."""
        self.wants_checkpoint |= self._control.should_save
        if self._control.should_log and self._unlogged:
            self.log(_averaged(self._unlogged))
            self._unlogged = []
        return dict(self._evaluate()) if self._control.should_evaluate else {}


def _averaged(steps: list[dict[str, Any]]) -> dict[str, Any]:
    names = dict.fromkeys(name for step in steps for name in step if name != "step")
    series = {name: [own for step in steps if isinstance(own := step.get(name), int | float)] for name in names}
    return {name: own[-1] if name in LATEST else fmean(own) for name, own in series.items() if own}
