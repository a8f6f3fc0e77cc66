"""A run from start to end: opening or resuming it, then saving and publishing its model."""

import json
import os
import signal
import sys
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from filelock import BaseFileLock
from torch.optim import Optimizer

from grpo.config import Config
from grpo.errors import HookError, Impatient, SetupError, TrainingError
from grpo.model.policy import Policy
from grpo.model.processes import Processes
from grpo.model.sharded import splits_optimizer
from grpo.prompts import fingerprint
from grpo.records import Row, Rows, State
from grpo.run import checkpoint, logs
from grpo.run.code import captured_values, code_fingerprint
from grpo.run.files import read_json, replacing, same_weights, write_json
from grpo.run.folder import claim, forget_state
from grpo.run.recorder import Recorder, StepHook, Watcher
from grpo.tasks import ActiveTask

# Putting off SIGTERM and Ctrl-C until the run can save.


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields the list of signals received so far. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def handle(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise Impatient
        received.append(number)
        if number == signal.SIGINT:
            print("\nFinishing this step, then saving. Press Ctrl-C again to quit without saving.", file=sys.stderr)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def obey(number: int) -> None:
    """Leave as that signal would have."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def run_record(tasks: Sequence[ActiveTask], sft_dataset: Rows, hooks: Row, metadata: Row) -> dict[str, Any]:
    """What config.json holds besides the settings, as it will read back, and the functions that it speaks of."""
    identity = {key: value for task in tasks for key, value in task.identity.items()}
    identity |= {"sft_dataset": fingerprint(sft_dataset, "sft_dataset"), "tasks": [task.name for task in tasks]}
    functions = {name: func for task in tasks for name, func in task.functions.items()} | dict(hooks)
    code = {name: code_fingerprint(func) for name, func in functions.items() if func}
    record = {**metadata, "identity": identity | metadata.get("identity", {})}
    record["code"] = code | {name: own + code.get(name, "") for name, own in metadata.get("code", {}).items()}
    if "code" in metadata:  # The caller has fingerprinted whole files, which may move.
        functions = {}
    record["captured"] = captured_values(functions)
    return dict(json.loads(json.dumps(record, default=str)), functions=functions)


class Lifecycle:
    def __init__(
        self,
        config: Config,
        processes: Processes,
        tasks: Sequence[ActiveTask],
        record: Row,
        resumes_anything: bool = False,
    ) -> None:
        self._resumes_anything = resumes_anything
        self.config, self.processes, self.folder = config, processes, Path(config.output_dir)
        self.tasks, self._max_steps, self._metadata = tasks, max(task.max_steps for task in tasks), record
        self._lock: BaseFileLock | None = None
        processes.on_main(self._claim)
        if splits_optimizer(config) and not all(processes.gather((self.folder / "config.json").is_file())):
            raise SetupError(f"with sharding, every machine writes to {self.folder}: put it on shared storage")
        self.checkpoint = self._latest()
        if len(set(processes.gather(self.checkpoint and self.checkpoint.name))) > 1:
            raise SetupError(f"to resume, every machine must see {self.folder}: put it on shared storage")
        self.state = State(self._max_steps, prompts_drawn={task.name: 0 for task in tasks})
        if self.checkpoint:
            self.state = checkpoint.read_state(self.checkpoint, self._max_steps)
            self.state.log_history = list(logs.read(self.folder / "metrics.jsonl", self.state.global_step))
        # With its checkpoints gone, a run that has ended can still be scored, but must not be trained over.
        self.is_closed = not self.checkpoint and self._has_ended()
        if self.is_closed:
            self.state.log_history = list(logs.read(self.folder / "metrics.jsonl"))
            self.state.global_step = len(self.state.log_history)
        self.weights = self.folder / "model" if self.is_closed else self.checkpoint
        self._restored = False

    def _has_ended(self) -> bool:
        """A model alone may be from `save_model`, in a run that was then killed."""
        if not (self.folder / "model").is_dir() or not (
            steps := sum(1 for _ in logs.read(self.folder / "metrics.jsonl"))
        ):
            return False
        return steps == self._max_steps or any((self.folder / name).is_file() for name in ("stopped.json", "eval.json"))

    def close(self) -> None:
        self.processes.say(f"The run in {self.folder} has ended, and has no checkpoints. Nothing is trained.")
        if self._lock:
            self._lock.release(force=True)

    def model_folder(self, given: str | Path | None) -> Path:
        """TRL's scripts save into the run's own folder, where the model's config.json would replace the run's."""
        return Path(given) if given and Path(given).resolve() != self.folder.resolve() else self.folder / "model"

    def _claim(self) -> None:
        self._lock = claim(self.config, self._max_steps, self._metadata, self._resumes_anything)

    def _latest(self) -> Path | None:
        return next(reversed(checkpoint.checkpoints(self.folder)), None)

    def _reclaim(self, policy: Policy) -> None:
        """Another Trainer in this process may have used the folder since this one was made."""
        if self._latest() != self.checkpoint:
            raise SetupError(f"another run has written to {self.folder} meanwhile. Choose another output folder.")
        self._claim()
        if self.state.global_step < self._max_steps:  # A finished run keeps the record of what trained it.
            self._write_paths(policy)

    def _forget_state(self) -> None:
        if self.processes.is_main:
            forget_state(self.folder, captured_values(self._metadata["functions"]))

    def _is_published(self) -> bool:
        """The model of a run that has been examined may be that of an earlier step."""
        model = self.folder / "model"
        is_examined = model.is_dir() and (self.folder / "eval.json").is_file()
        return is_examined or bool(self.checkpoint and same_weights(self.checkpoint, model))

    def _write_paths(self, policy: Policy) -> None:
        write_json(self.folder / "paths.json", {"version": 1, **policy.describe()})

    def _tracker_options(self) -> dict[str, Any]:
        """W&B starts a new run each time, unless it is given the same id."""
        path = self.folder / "wandb.json"
        if "wandb" not in self.config.report_to or "WANDB_RUN_ID" in os.environ:
            return {}
        if not (self.checkpoint and path.is_file()):
            write_json(path, {"version": 1, "id": uuid.uuid4().hex[:12]})
        return {"wandb": {"id": read_json(path, 1)["id"], "resume": "allow"}}

    @contextmanager
    def recording(
        self, policy: Policy, optimizer: Optimizer, on_step: StepHook | None, watcher: Watcher
    ) -> Iterator[Recorder]:
        state, processes, accelerator = self.state, self.processes, self.processes.accelerator
        processes.on_main(lambda: self._reclaim(policy))
        if self.checkpoint and not self._restored:
            # Each process reads other files, so only one may find damage.
            processes.together(partial(checkpoint.restore, self.checkpoint, policy.frozen, optimizer, processes.rank))
            processes.say(f"Resuming from {self.checkpoint}, at step {state.global_step} of {state.max_steps}.")
            if state.global_step == state.max_steps:
                processes.say("That run has finished, so nothing is trained. To train afresh, choose another folder.")
        self._restored, state.stop_reason = True, None
        is_published = state.global_step == state.max_steps and processes.on_main(self._is_published)
        if processes.is_main:
            for name in ("metrics.jsonl", "completions.jsonl"):
                logs.rewind(self.folder / name, state.global_step)
        if self.config.report_to:
            settings = {key: str(value) for key, value in asdict(self.config).items()}
            accelerator.init_trackers("typed-grpo", settings, processes.on_main(self._tracker_options))

        def save() -> None:
            if self.checkpoint is None or self.checkpoint.name != f"step-{state.global_step:06d}":
                processes.on_main(self._forget_state)
                checkpoint.save(self.folder, state, policy, optimizer, self.config.save_total_limit)
                self.checkpoint = self.folder / "checkpoints" / f"step-{state.global_step:06d}"
                processes.on_main(lambda: self._write_paths(policy))
                watcher.saved(self.checkpoint)

        def publish() -> None:
            with replacing(self.folder / "model") as unfinished:
                policy.save(unfinished)
            if state.global_step < state.max_steps:
                write_json(self.folder / "stopped.json", {"version": 1, "step": state.global_step})

        try:
            bar = processes.progress(state.max_steps, "step", state.global_step, in_logs=False)  # Each has its line.
            with bar, deferred_signals() as state.signals:
                recorder = Recorder(self.config, self.tasks, state, processes, save, on_step, watcher, bar)
                try:
                    yield recorder
                except HookError:
                    state.prompts_drawn = recorder.drawn_before_round
                    if state.global_step:
                        save()
                    if state.signals:  # It cut short the wait for a reward.
                        obey(state.signals[0])
                    raise
                save()
                if recorder.failure:
                    raise recorder.failure
                if not is_published and (not recorder.signal or state.global_step == state.max_steps):
                    processes.on_main(publish)
                if recorder.signal:
                    processes.say(f"Saved at step {state.global_step}. Run the same command again to resume.")
                    obey(recorder.signal)
        finally:
            for tracker in accelerator.trackers:
                tracker.finish()
            policy.stop_training()
            with suppress(SetupError, TrainingError):  # That would hide what ended the run.
                self._forget_state()
            if self._lock:
                self._lock.release(force=True)
