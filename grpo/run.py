"""All that surrounds the loop: opening or resuming a run, then logging, saving and stopping it."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import BaseFileLock
from tqdm import tqdm

from grpo import checkpoint, logs
from grpo.config import Config
from grpo.data import Rows
from grpo.errors import HookError, SetupError
from grpo.files import replacing, write_json
from grpo.folder import claim
from grpo.group import Group
from grpo.health import symptoms
from grpo.metrics import Metrics, finite, sampling_metrics, task_metrics, update_metrics
from grpo.policy import Policy
from grpo.processes import Processes
from grpo.signals import deferred_signals, obey
from grpo.tasks import ActiveTask, identity
from grpo.update import Update, Updater

StepHook = Callable[[dict[str, Any]], str | None]


class Run:
    def __init__(
        self,
        config: Config,
        processes: Processes,
        tasks: Sequence[ActiveTask],
        sft_dataset: Rows,
        metadata: Mapping[str, Any] | None,
    ) -> None:
        self.config, self.processes, self.folder = config, processes, Path(config.output_dir)
        self.tasks, self._max_steps = tasks, max(task.prompts.max_steps for task in tasks)
        given = dict(metadata or {})
        given["identity"] = identity(tasks, sft_dataset) | given.get("identity", {})
        self._metadata = json.loads(json.dumps(given, default=str))  # As it will read back
        self._lock: BaseFileLock | None = None
        processes.on_main(self._claim)
        self.checkpoint = self._latest()
        if len(set(processes.gather(self.checkpoint and self.checkpoint.name))) > 1:
            raise SetupError(f"to resume, every machine must see {self.folder}: put it on shared storage")
        self.state = checkpoint.State(self._max_steps, prompts_drawn={task.name: 0 for task in tasks})
        if self.checkpoint:
            self.state = checkpoint.read_state(self.checkpoint, self._max_steps)
            history = logs.read_until(self.folder / "metrics.jsonl", self.state.global_step)
            self.state.log_history = [record for record, _ in history]
        self._restored = False

    def model_folder(self, given: str | Path | None) -> Path:
        """TRL's scripts save into the run's own folder, where the model's config.json would replace the run's."""
        return Path(given) if given and Path(given).resolve() != self.folder.resolve() else self.folder / "model"

    def _claim(self) -> None:
        self._lock = claim(self.config, self._max_steps, self._metadata)

    def _latest(self) -> Path | None:
        return next(reversed(checkpoint.checkpoints(self.folder)), None)

    def _reclaim(self, policy: Policy) -> None:
        """Another Trainer in this process may have used the folder since this one was made."""
        if self._latest() != self.checkpoint:
            raise SetupError(f"another run has written to {self.folder} meanwhile. Choose another output folder.")
        self._claim()
        write_json(self.folder / "paths.json", {"version": 1, **policy.describe()})

    @contextmanager
    def recording(
        self, policy: Policy, reference: Policy | None, updater: Updater, on_step: StepHook | None
    ) -> Iterator["Recorder"]:
        state, processes, accelerator = self.state, self.processes, self.processes.accelerator
        processes.on_main(lambda: self._reclaim(policy))
        if self.checkpoint and not self._restored:
            checkpoint.restore(self.checkpoint, reference, updater.optimizer, processes.rank)
            processes.say(f"Resuming from {self.checkpoint}, at step {state.global_step} of {state.max_steps}.")
            if state.global_step == state.max_steps:
                processes.say("That run has finished, so nothing is trained. To train afresh, choose another folder.")
        self._restored, state.stop_reason = True, None
        if processes.is_main:
            for name in ("metrics.jsonl", "completions.jsonl"):
                logs.rewind(self.folder / name, state.global_step)
        if self.config.report_to:
            accelerator.init_trackers("typed-grpo", {key: str(value) for key, value in asdict(self.config).items()})

        def save() -> None:
            if self.checkpoint is None or self.checkpoint.name != f"step-{state.global_step:06d}":
                parts = policy, reference, updater.optimizer, processes.gather(checkpoint.random_state())
                processes.on_main(lambda: checkpoint.save(self.folder, state, *parts, self.config.save_total_limit))
                self.checkpoint = self.folder / "checkpoints" / f"step-{state.global_step:06d}"

        def publish() -> None:
            with replacing(self.folder / "model") as partial:
                policy.save(partial)

        hidden = None if processes.is_main else True  # None shows the bar only on a terminal.
        bar = tqdm(total=state.max_steps, initial=state.global_step, unit="step", disable=hidden, leave=False)
        try:
            with bar, deferred_signals() as signals:
                recorder = Recorder(self, save, on_step, signals, bar)
                try:
                    yield recorder
                except HookError:
                    state.prompts_drawn = recorder.drawn_before_round
                    if state.global_step:
                        save()
                    raise
                save()
                if not recorder.signal or state.global_step == state.max_steps:
                    processes.on_main(publish)
                if recorder.signal:
                    processes.say(f"Saved at step {state.global_step}. Run the same command again to resume.")
                    obey(recorder.signal)
        finally:
            for tracker in accelerator.trackers:
                tracker.finish()
            policy.model.zero_grad()
            if self._lock:
                self._lock.release(force=True)


class Recorder:
    def __init__(
        self, run: Run, save: Callable[[], None], on_step: StepHook | None, signals: list[int], bar: tqdm
    ) -> None:
        self._run, self._save, self._on_step, self._signals, self._bar = run, save, on_step, signals, bar
        self._step_at_last_round = run.state.global_step
        self._sampling: Metrics | None = None
        self._clock = time.perf_counter()
        self.signal: int | None = None
        self.drawn_before_round = dict(run.state.prompts_drawn)

    def next_round(self) -> bool:
        """Whether to sample again. Only here is nothing half done, so only here does a run save or stop."""
        state, every = self._run.state, self._run.config.save_steps
        signals, reasons = zip(*self._run.processes.gather((self._signals[:1], state.stop_reason)), strict=True)
        self.signal = next((received[0] for received in signals if received), None)
        state.stop_reason = next(filter(None, reasons), None)
        if state.stop_reason:
            self._run.processes.say(f"Stopping at step {state.global_step}: {state.stop_reason}")
        if state.global_step // every > self._step_at_last_round // every:
            self._save()
        self._step_at_last_round, self._sampling, self._clock = state.global_step, None, time.perf_counter()
        self.drawn_before_round = dict(state.prompts_drawn)
        return state.global_step < state.max_steps and not self.signal and not state.stop_reason

    def step(self, drawn: Sequence[list[Group]], update: Update) -> None:
        """`drawn` has each task's groups."""
        run, state, processes = self._run, self._run.state, self._run.processes
        state.global_step += 1
        state.epoch = min(state.prompts_drawn[task.name] / task.prompts.epoch_size for task in run.tasks)
        sampled = [(task, groups) for task, groups in zip(run.tasks, drawn, strict=True) if not task.offline]
        fresh = self._sampling is None
        if self._sampling is None:
            self._sampling = sampling_metrics([group for _, own in sampled for group in own]) if sampled else {}
            for task, groups in sampled:
                logged = (pair for pairs in processes.gather(task.rewards.take_metrics()) for pair in pairs)
                self._sampling |= _named(task_metrics(groups, logged), task)
            samples = (sample for groups in drawn for group in groups for sample in group.samples)
            state.num_input_tokens_seen += sum(len(sample.prompt_ids) + sample.length for sample in samples)
        metrics: dict[str, Any] = self._sampling | {"loss": finite(sum(update.losses))}
        for task, loss, rows in zip(run.tasks, update.losses, update.rows, strict=True):
            metrics |= _named(update_metrics(loss, rows, task.config), task)
        metrics |= {"grad_norm": finite(update.grad_norm), "learning_rate": update.learning_rate}
        metrics = {"step": None, **metrics, "epoch": state.epoch} | {"step": state.global_step}  # First, and ours
        metrics |= {"num_tokens": state.num_input_tokens_seen, "step_time": time.perf_counter() - self._clock}
        state.log_history.append(metrics)
        known_warnings = len(state.warnings)
        if self._on_step:
            state.stop_reason = self._on_step(metrics) or state.stop_reason

        def write() -> None:
            for task, groups in sampled if fresh and run.config.log_completions else ():
                records = logs.completion_records(state.global_step, task.name, groups)
                logs.append(run.folder / "completions.jsonl", records)
            logs.append(run.folder / "metrics.jsonl", [metrics])
            numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
            processes.accelerator.log(numbers, step=state.global_step)

        processes.on_main(write)
        self._bar.update()
        processes.say(_progress_line(state))
        for key, message in symptoms(state.log_history, run.tasks):
            state.warnings.setdefault(key, f"at step {state.global_step}, {message}")
        for warning in list(state.warnings.values())[known_warnings:]:  # The hook may have added its own.
            processes.say(f"Warning: {warning}")
        self._clock = time.perf_counter()


def _named(metrics: Metrics, task: ActiveTask) -> Metrics:
    return {f"tasks/{task.name}/{key}": value for key, value in metrics.items()} if task.name else metrics


def _progress_line(state: checkpoint.State) -> str:
    metrics, recent = state.log_history[-1], state.log_history[-10:]
    shown = {"reward": "reward", "flat groups": "frac_reward_zero_std", "violations": "violated"}
    shown |= {"entropy": "entropy", "kl": "kl"} if "reward" in metrics else {"loss": "loss"}
    figures = "  ".join(f"{label} {metrics[key]:.3f}" for label, key in shown.items() if metrics.get(key) is not None)
    left = (state.max_steps - state.global_step) * sum(step["step_time"] for step in recent) / len(recent)
    timing = f"{metrics['step_time']:.1f} s, {tqdm.format_interval(left)} left"
    return f"step {state.global_step}/{state.max_steps}  {figures}  {timing}"
