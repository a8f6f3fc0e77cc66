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
from transformers.trainer_callback import CallbackHandler, ExportableState

from grpo.config import Config
from grpo.errors import SetupError
from grpo.model.policy import Policy
from grpo.records import State
from grpo.run.recorder import Watcher

STATE_FILE = "trainer_state.json"
BEST = ("best_metric", "best_global_step", "best_model_checkpoint")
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
        self._schedule = SimpleNamespace(get_last_lr=lambda: [group["lr"] for group in optimizer.param_groups])
        parts = policy.model, policy.text.tokenizer, optimizer, self._schedule
        self.handler = CallbackHandler([DefaultFlowCallback, *callbacks], *parts)
        is_first_here = policy.processes.accelerator.is_local_main_process
        self.state = TrainerState(is_world_process_zero=policy.processes.is_main, is_local_process_zero=is_first_here)
        self.control, self._unlogged = TrainerControl(), list[dict[str, Any]]()
        self.log: Callable[[dict[str, Any]], None] = self.record
        self._rates = self._schedule.get_last_lr()  # As we last left them
        self.send("on_init_end")

    def forget(self) -> None:
        """Nothing of one run may count in the next."""
        for name in (*BEST, "epoch"):
            setattr(self.state, name, None)
        self.state.log_history, self.state.global_step, self._unlogged = [], 0, []

    @contextmanager
    def training(self, run: State, checkpoint: Path | None, steps_per_epoch: int) -> Iterator[None]:
        state, self._steps_per_epoch, self._in_epoch = self.state, steps_per_epoch, False
        self._check_rates("the script")
        self._evaluates_first = self._args.eval_on_start
        if checkpoint and (checkpoint / STATE_FILE).is_file():
            self._restore(TrainerState.load_from_json(str(checkpoint / STATE_FILE)))
        self._max_steps = run.max_steps  # A callback may lower the state's, in order to stop.
        state.global_step, state.max_steps = run.global_step, run.max_steps
        state.epoch = run.global_step / steps_per_epoch
        state.num_train_epochs = math.ceil(run.max_steps / steps_per_epoch)
        state.compute_steps(self._args, run.max_steps)
        self.send("on_train_begin")
        with self._optimizer.register_step_pre_hook(lambda *_: self.send("on_pre_optimizer_step")):
            yield

    def step_begins(self) -> None:
        if self._evaluates_first:  # Only now has a resumed run been restored whole.
            self._evaluates_first = False
            self._evaluate()
        if not self._in_epoch:
            self._in_epoch = True
            self.send("on_epoch_begin")
        self.send("on_step_begin")

    def step_ended(self, metrics: dict[str, Any]) -> str | None:
        state = self.state
        self.send("on_optimizer_step")  # Only now has the trust region had its say.
        state.global_step, state.epoch = metrics["step"], metrics["step"] / self._steps_per_epoch
        state.num_input_tokens_seen = metrics["num_tokens"]
        self._unlogged.append(dict(metrics))
        self.send("on_step_end")
        metrics |= self._obey()
        if state.global_step % self._steps_per_epoch == 0 or self.control.should_training_stop:
            self._in_epoch = False
            self.send("on_epoch_end")
            metrics |= self._obey()
        if self.control.should_epoch_stop and not self.control.should_training_stop:
            raise SetupError("a callback set should_epoch_stop, but an epoch cannot be cut short here")
        is_early = self.control.should_training_stop and state.global_step < self._max_steps
        return "a callback asked for it" if is_early else None

    def saved(self, checkpoint: Path) -> None:
        self.wants_checkpoint = False
        if self.state.is_world_process_zero:
            self.state.stateful_callbacks = TrainerState(stateful_callbacks=self._stateful()).stateful_callbacks
            self.state.save_to_json(str(checkpoint / STATE_FILE))
        self.send("on_save")

    def record(self, logs: dict[str, Any]) -> None:
        logs = logs | ({} if self.state.epoch is None else {"epoch": self.state.epoch})
        self.state.log_history.append(logs | {"step": self.state.global_step})
        self.send("on_log", logs=logs)

    def evaluated(self, metrics: dict[str, Any]) -> None:
        self.log(metrics)
        self.send("on_evaluate", metrics=metrics)

    def send(self, event: str, **more: Any) -> None:
        self.control = getattr(self.handler, event)(self._args, self.state, self.control, **more)
        if event == "on_pre_optimizer_step":  # The loop has just set them, and a callback may have changed them.
            self._rates = self._schedule.get_last_lr()
        self._check_rates(f"a callback's {event}")

    def _check_rates(self, who: str) -> None:
        if self._schedule.get_last_lr() != self._rates:
            advice = "Set learning_rate, or change it in a callback's on_pre_optimizer_step."
            raise SetupError(f"{who} set the optimizer's learning rate (lr), which the schedule would undo. {advice}")

    def _stateful(self) -> list[Any]:
        return [callback for callback in self.handler.callbacks if isinstance(callback, ExportableState)]

    def _restore(self, saved: TrainerState) -> None:
        for name in ("log_history", *BEST):
            setattr(self.state, name, getattr(saved, name))
        for callback in self._stateful() if self._args.restore_callback_states_from_checkpoint else ():
            stored = saved.stateful_callbacks.get(type(callback).__name__)  # A list, if several are of one class
            if stored:
                vars(callback).update(vars(callback.from_state(stored.pop(0) if isinstance(stored, list) else stored)))

    def _obey(self) -> dict[str, Any]:
        """Returns the results of an evaluation, if one was asked for."""
        self.wants_checkpoint |= self.control.should_save
        if self.control.should_log and self._unlogged:
            self.log(_averaged(self._unlogged))
            self._unlogged = []
        if not self.control.should_evaluate:
            return {}
        metrics = dict(self._evaluate())
        if self._args.metric_for_best_model:
            self._compare_with_best(metrics)
        return metrics

    def _compare_with_best(self, metrics: dict[str, Any]) -> None:
        args, state = self._args, self.state
        name = f"eval_{args.metric_for_best_model.removeprefix('eval_')}"
        if name not in metrics:
            raise SetupError(f"metric_for_best_model is {name}, and must be one of {', '.join(metrics)}")
        sign = 1 if args.greater_is_better else -1
        to_beat = -math.inf if state.best_metric is None else sign * state.best_metric
        if metrics[name] is not None and sign * metrics[name] > to_beat:
            state.best_metric = metrics[name]
            state.best_global_step = None if args.save_strategy == "no" else state.global_step


def _averaged(steps: list[dict[str, Any]]) -> dict[str, Any]:
    names = dict.fromkeys(name for step in steps for name in step if name != "step")
    series = {name: [value for step in steps if isinstance(value := step.get(name), int | float)] for name in names}
    return {name: values[-1] if name in LATEST else fmean(values) for name, values in series.items() if values}
