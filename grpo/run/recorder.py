"""What happens between steps: logging, warning, calling `on_step`, and deciding to save or stop."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from grpo.config import Config
from grpo.errors import TrainingError
from grpo.interfaces import Figures
from grpo.model.optimizer import learning_rate
from grpo.model.processes import Processes
from grpo.model.trust_region import TrustRegion
from grpo.records import Batch, Group, State, samples_of
from grpo.run import logs
from grpo.run.folder import RunFolder
from grpo.run.metrics import (
    Metrics,
    completion_figures,
    finite,
    listed_metrics,
    logged_metrics,
    sampling_metrics,
    task_metrics,
    update_metrics,
)
from grpo.run.symptoms import collapse, symptoms
from grpo.tasks import ActiveTask

StepHook = Callable[[dict[str, Any]], str | None]


class Watcher:
    """Follows a run more closely than `on_step` does."""

    wants_checkpoint = False

    def step_begins(self) -> None: ...

    def step_ended(self, metrics: dict[str, Any]) -> str | None:
        """It may add to the metrics, and return a reason to stop."""

    def saved(self, checkpoint: Path) -> None: ...


@dataclass
class Recorder:
    config: Config
    tasks: Sequence[ActiveTask]
    state: State
    processes: Processes
    save: Callable[[], None]
    on_step: StepHook | None
    watcher: Watcher
    region: TrustRegion
    bar: tqdm
    signal: int | None = None  # One that any process has received
    failure: Exception | None = None  # Of `on_step`. It is raised once the run is saved.

    def __post_init__(self) -> None:
        self._step_at_last_round, self._warnings_told = self.state.global_step, len(self.state.warnings)
        self._groups: dict[str, list[Group]] = {}  # By task, those of the latest round of sampling
        self._start_step()

    def continues(self) -> bool:
        state, every = self.state, self.config.save_steps
        failed = self.failure and repr(self.failure)
        is_due = state.global_step // every > self._step_at_last_round // every or self.watcher.wants_checkpoint
        reports = self.processes.gather((state.signals[:1], state.stop_reason, failed, is_due))
        for signals, reason, failure, _ in reports:
            if failure and not self.failure:
                self.failure = TrainingError(f"on another process, on_step raised {failure}")
            self.signal = self.signal or next(iter(signals), None)
            state.stop_reason = state.stop_reason or reason
        state.stop_reason = state.stop_reason or self._collapsed()
        if state.stop_reason:
            self.processes.say(f"Stopping at step {state.global_step}: {state.stop_reason}")
        if any(is_due for *_, is_due in reports):
            self.save()
        self._step_at_last_round, self.drawn_before_round = state.global_step, dict(state.prompts_drawn)
        # Saving is no part of a step. But the scores that a checkpoint waited for are those of the coming steps.
        self._clock = time.perf_counter() - state.seconds_waited
        goes_on = state.global_step < state.max_steps and not (self.signal or state.stop_reason or self.failure)
        if goes_on:
            self._call(self.watcher.step_begins)
        return goes_on

    def learning_rate(self) -> float:
        return learning_rate(self.config, self.state.global_step, self.state.max_steps)

    def groups_done(self, task: str, groups: list[Group]) -> None:
        self._groups[task] = sorted(groups, key=lambda group: group.position)

    def batch_done(self, task: str, batch: Batch, logprobs: Tensor, loss: float, figures: Figures) -> None:
        self._batches.append((task, loss, completion_figures(batch, figures)))
        self.region.watch(task, batch, logprobs)

    def step_done(self, gradient_norm: float) -> None:
        state, folder, rate = self.state, RunFolder(self.config.output_dir), self.learning_rate()
        first_of_round = state.global_step == self._step_at_last_round
        state.global_step += 1
        state.epoch = min(state.prompts_drawn[task.name] / task.prompts.epoch_size for task in self.tasks)
        sampled = [task for task in self.tasks if not task.offline]
        if first_of_round:
            self._sampling = self._sampling_metrics(sampled)
            for sample in chain.from_iterable(map(samples_of, self._groups.values())):
                state.num_input_tokens_seen += len(sample.prompt_ids) + sample.length
        metrics: dict[str, Any] = {"step": None, **self._sampling, **self._update_metrics(), **self.region.end_update()}
        metrics |= {"step": state.global_step, "grad_norm": finite(gradient_norm), "learning_rate": rate}
        metrics |= {"epoch": state.epoch, "num_tokens": state.num_input_tokens_seen}
        metrics["step_time"] = time.perf_counter() - self._clock
        metrics["reward_wait"] = state.seconds_waited / metrics["step_time"]
        state.log_history.append(metrics)
        for hook in filter(None, (self.on_step, self.watcher.step_ended)):
            state.stop_reason = self._call(hook, metrics) or state.stop_reason
            metrics |= {name: value.item() for name, value in metrics.items() if _is_boxed_number(value)}

        def write() -> None:
            if first_of_round and self.config.log_completions:
                for task in sampled:
                    records = logs.completion_records(state.global_step, task.name, self._groups[task.name])
                    logs.append(folder.completions, records)
            logs.append(folder.metrics, [metrics])
            numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
            self.processes.accelerator.log(numbers, step=state.global_step)

        self.processes.on_main(write)
        self.bar.update()
        self.processes.say(_progress_line(state))
        for key, message in symptoms(state.log_history, self.tasks, self._groups, state.max_steps):
            state.warnings.setdefault(key, f"at step {state.global_step}, {message}")
        for warning in list(state.warnings.values())[self._warnings_told :]:  # The hook may have added its own.
            self.processes.say(f"Warning: {warning}")
        self._warnings_told = len(state.warnings)
        self._start_step()
        if state.global_step < min(state.max_steps, self._step_at_last_round + self.config.updates_per_round):
            self._call(self.watcher.step_begins)

    def _collapsed(self) -> str | None:
        """It goes by the log, so a run that is started again stops at the same step."""
        state = self.state
        # Prompts that come in order may have got harder, which would look the same.
        lost = (task.prompts.is_shuffled and collapse(state.log_history, task, state.max_steps) for task in self.tasks)
        if self.config.stop_on_collapse and state.global_step < state.max_steps and all(lost):
            return "the model has collapsed. To go on all the same, set stop_on_collapse to false."
        return None

    def _call(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return None if self.failure else hook(*arguments)
        except Exception as error:
            self.failure = error

    def _start_step(self) -> None:
        self._clock, self.state.seconds_waited = time.perf_counter(), 0.0
        self._batches: list[tuple[str, float, list[dict[str, float]]]] = []  # Task, loss, and `completion_figures`

    def _sampling_metrics(self, tasks: Sequence[ActiveTask]) -> Metrics:
        drawn = [group for task in tasks if task.sampler.draws for group in self._groups[task.name]]
        metrics = sampling_metrics(drawn) if drawn else {}
        for task in tasks:
            logged = chain.from_iterable(self.processes.gather(task.rewards.take_metrics()))
            summarise = task_metrics if task.sampler.draws else listed_metrics
            metrics |= _named(logged_metrics(logged) | summarise(self._groups[task.name]), task)
        return metrics

    def _update_metrics(self) -> Metrics:
        batches = list(chain.from_iterable(self.processes.gather(self._batches)))
        metrics = {"loss": finite(sum(loss for _, loss, _ in batches))}
        for task in self.tasks:
            loss = sum(loss for name, loss, _ in batches if name == task.name)
            rows = [row for name, _, rows in batches if name == task.name for row in rows]
            metrics |= _named(update_metrics(loss, rows, task.config.importance_sampling_level == "sequence"), task)
        return metrics


def _is_boxed_number(value: Any) -> bool:
    """One of torch's or NumPy's, which trackers would pass over."""
    return hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1


def _named(metrics: Metrics, task: ActiveTask) -> Metrics:
    return {f"tasks/{task.name}/{key}": value for key, value in metrics.items()} if task.name else metrics


def _progress_line(state: State) -> str:
    metrics, recent = state.log_history[-1], state.log_history[-10:]
    shown = {"reward": "reward", "flat groups": "frac_reward_zero_std", "violations": "violated"}
    shown |= {"entropy": "entropy", "kl": "kl"} if "reward" in metrics else {"loss": "loss"}
    figures = "  ".join(f"{label} {metrics[key]:.3f}" for label, key in shown.items() if metrics.get(key) is not None)
    left = (state.max_steps - state.global_step) * sum(step["step_time"] for step in recent) / len(recent)
    timing = f"{metrics['step_time']:.1f} s, {tqdm.format_interval(left)} left"
    return f"step {state.global_step}/{state.max_steps}  {figures}  {timing}"
