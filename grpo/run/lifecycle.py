"""A run from start to end: opening or resuming it, then saving and publishing its model."""

import os
import signal
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from torch.optim import Optimizer

from grpo.errors import HookError, Impatient, SetupError, TrainingError
from grpo.model.policy import Policy
from grpo.model.sharded import splits_optimizer
from grpo.model.trust_region import TrustRegion
from grpo.records import State
from grpo.run import checkpoint, logs
from grpo.run.files import replacing, same_weights
from grpo.run.plan import Plan
from grpo.run.recorder import Recorder, StepHook, Watcher


class Lifecycle:
    """Making one claims the plan's folder, and finds where its run stands."""

    def __init__(self, plan: Plan, resumes_anything: bool = False) -> None:
        self._plan, self._claim = plan, partial(plan.folder.claim, plan.config, plan.record, resumes_anything)
        self.folder, self._processes = folder, processes = plan.folder, plan.processes
        processes.on_main(self._claim)
        if splits_optimizer(plan.config) and not all(processes.gather(folder.has("config"))):
            raise SetupError(f"with sharding, every machine writes to {folder}: put it on shared storage")
        self.checkpoint, self._is_restored = folder.latest_checkpoint, False
        if len(set(processes.gather(self.checkpoint and self.checkpoint.name))) > 1:
            raise SetupError(f"to resume, every machine must see {folder}: put it on shared storage")

        self.state = State(plan.max_steps, prompts_drawn={task.name: 0 for task in plan.tasks})
        # With its checkpoints gone, a run that has ended can still be scored, but must not be trained over.
        self.is_closed = not self.checkpoint and folder.has_ended(plan.max_steps)
        if self.checkpoint:
            self.state = checkpoint.read_state(self.checkpoint, plan.max_steps)
            self.state.log_history = list(logs.read(folder.metrics, self.state.global_step))
        elif self.is_closed:
            self.state.log_history = list(logs.read(folder.metrics))
            self.state.global_step = len(self.state.log_history)
        self.weights = folder.model if self.is_closed else self.checkpoint

    def close(self) -> None:
        self._processes.say(f"The run in {self.folder} has ended, and has no checkpoints. Nothing is trained.")
        self.folder.release()

    @contextmanager
    def recording(
        self, policy: Policy, optimizer: Optimizer, on_step: StepHook | None, watcher: Watcher
    ) -> Iterator[Recorder]:
        """Restores the last checkpoint, keeps the logs, and saves when the loop ends, fails or is interrupted."""
        plan, state, processes = self._plan, self.state, self._processes
        self._begin(policy, optimizer)
        published_step = state.global_step if processes.on_main(self._is_published) else None
        save = partial(self._save, policy, optimizer, watcher)
        sampled = {task.name: task.config.temperature for task in plan.tasks if task.sampler.draws}
        region = TrustRegion(policy, plan.config.trust_region, sampled)
        try:
            bar = processes.progress(state.max_steps, "step", state.global_step, in_logs=False)  # Each has its line.
            with bar, region.around_steps_of(optimizer), _deferred_signals() as state.signals:
                recorder = Recorder(plan.config, plan.tasks, state, processes, save, on_step, watcher, region, bar)
                try:
                    yield recorder
                except HookError:  # The weights are still those of the last whole step.
                    state.prompts_drawn = recorder.drawn_before_round
                    if state.global_step:
                        save()
                    if state.signals:  # It cut short the wait for a reward.
                        raise _as_exit(state.signals[0]) from None
                    raise
                save()
                if recorder.failure:
                    raise recorder.failure
                has_ended = not recorder.signal or state.global_step == state.max_steps
                if has_ended and state.global_step != published_step:
                    processes.on_main(lambda: self._publish(policy))
                if recorder.signal:
                    processes.say(f"Saved at step {state.global_step}. Run the same command again to resume.")
                    raise _as_exit(recorder.signal)
        finally:
            for tracker in processes.accelerator.trackers:
                tracker.finish()
            policy.stop_training()
            if processes.is_main:
                with suppress(SetupError, TrainingError):  # That would hide what ended the run.
                    self.folder.forget_state(plan.captured())
            self.folder.release()

    def _begin(self, policy: Policy, optimizer: Optimizer) -> None:
        config, state, processes = self._plan.config, self.state, self._processes
        processes.on_main(lambda: self._reclaim(policy))
        if self.checkpoint and not self._is_restored:
            # Each process reads other files, so only one may find damage.
            processes.together(partial(checkpoint.restore, self.checkpoint, policy, optimizer, self._plan.tasks))
            processes.say(f"Resuming from {self.checkpoint}, at step {state.global_step} of {state.max_steps}.")
            if state.global_step == state.max_steps:
                processes.say("That run has finished, so nothing is trained. To train afresh, choose another folder.")
        self._is_restored, state.stop_reason = True, None
        if config.report_to:
            settings = {key: str(value) for key, value in asdict(config).items()}
            processes.accelerator.init_trackers("typed-grpo", settings, processes.on_main(self._tracker_options))

    def _reclaim(self, policy: Policy) -> None:
        """Another Trainer in this process may have used the folder since this one was made."""
        if self.folder.latest_checkpoint != self.checkpoint:
            raise SetupError(f"another run has written to {self.folder} meanwhile. Choose another output folder.")
        self._claim()
        for log in (self.folder.metrics, self.folder.completions):
            logs.rewind(log, self.state.global_step)
        if self.state.global_step < self.state.max_steps:  # A finished run keeps the record of what trained it.
            self.folder.write("paths", policy.describe())

    def _tracker_options(self) -> dict[str, Any]:
        """W&B starts a new run each time, unless it is given the same id."""
        if "wandb" not in self._plan.config.report_to or "WANDB_RUN_ID" in os.environ:
            return {}
        if not (self.checkpoint and self.folder.has("wandb")):
            self.folder.write("wandb", {"id": uuid.uuid4().hex[:12]})
        return {"wandb": {"id": self.folder.read("wandb")["id"], "resume": "allow"}}

    def _save(self, policy: Policy, optimizer: Optimizer, watcher: Watcher) -> None:
        folder, plan = self.folder, self._plan
        if self.checkpoint != (target := folder.checkpoint(self.state.global_step)):
            self._processes.on_main(lambda: folder.forget_state(plan.captured()))
            self._processes.on_main(folder.reopen)
            checkpoint.save(target, self.state, policy, optimizer, plan.tasks, plan.config.save_total_limit)
            self.checkpoint = target
            self._processes.on_main(lambda: folder.write("paths", policy.describe()))
            watcher.saved(target)

    def _is_published(self) -> bool:
        """The model of a run that has been examined may be that of an earlier step."""
        return self.folder.is_examined or bool(self.checkpoint and same_weights(self.checkpoint, self.folder.model))

    def _publish(self, policy: Policy) -> None:
        with replacing(self.folder.model) as unfinished:
            policy.save(unfinished)
        if self.state.global_step < self.state.max_steps:
            self.folder.write("stopped", {"step": self.state.global_step})


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Puts off SIGTERM and Ctrl-C until the run can save, and yields those received. A second Ctrl-C acts at once."""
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


def _as_exit(number: int) -> BaseException:
    """What that signal would have raised, had it not been put off."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
