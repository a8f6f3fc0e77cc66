"""The supervised warm-up: the same loop with imitation as its objective, and no records but a line for each step."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from grpo import trainer
from grpo.config import Config
from grpo.interfaces import Figures
from grpo.model.optimizer import make_optimizer
from grpo.model.policy import Policy
from grpo.model.processes import Processes
from grpo.objectives.imitation import Imitation
from grpo.records import Batch, Group, Row, Rows, State
from grpo.sampling.decoder import Decoder
from grpo.sampling.given import Demonstrations
from grpo.tasks import ActiveTask, Task, find_task


class WarmUp:
    """A row's `completion` may be a list. All are taught equally, as one group that shares the prompt."""

    def __init__(self, rows: Rows, tasks: Sequence[ActiveTask], config: Config, processes: Processes) -> None:
        def decoder_for(row: Row) -> Decoder:
            has_tools = any(task.decoder.dialect for task in tasks)
            return (find_task(tasks, row.get("task")) if has_tools else tasks[0]).decoder

        size = sum(task.config.prompts_per_step for task in tasks)
        once: dict[str, Any] = {"num_iterations": 1, "updates_per_generation": 1, "steps_ahead": 0}
        objective = Imitation(replace(config, prompts_per_step=size, reward_weights=None, **once))
        sampler = Demonstrations(decoder_for)
        self._task = ActiveTask(Task("", rows), objective, tasks[0].decoder, sampler, processes, "sft_dataset")
        self.state, self._processes, self._loss = State(config.sft_steps), processes, 0.0

    def teach(self, policy: Policy) -> None:
        config = self._task.config
        trainer.train([self._task], policy, make_optimizer(policy, config), self, config)
        policy.stop_training()

    def continues(self) -> bool:
        self._loss = 0.0
        return self.state.global_step < self.state.max_steps

    def learning_rate(self) -> float:
        return self._task.config.sft_learning_rate

    def groups_done(self, task: str, groups: list[Group]) -> None: ...

    def batch_done(self, task: str, batch: Batch, logprobs: Tensor, loss: float, figures: Figures) -> None:
        self._loss += loss

    def step_done(self, gradient_norm: float) -> None:
        self.state.global_step += 1
        loss = sum(self._processes.gather(self._loss))
        self._processes.say(f"warm-up {self.state.global_step}/{self.state.max_steps}  loss {loss:.3f}")
