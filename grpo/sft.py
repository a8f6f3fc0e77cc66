"""The supervised warm-up: a few steps of imitation, so that GRPO starts from a model that sometimes earns a reward."""

from collections.abc import Sequence
from dataclasses import replace

from grpo.config import Config
from grpo.data import Prompts, Rows
from grpo.given import demonstrations
from grpo.group import Sample
from grpo.objectives import imitation
from grpo.policy import Policy
from grpo.processes import Processes
from grpo.tasks import ActiveTask, find_task
from grpo.text import Text
from grpo.update import Updater


def supervised_warm_up(
    policy: Policy, rows: Rows, tasks: Sequence[ActiveTask], config: Config, processes: Processes
) -> None:
    """A row's `completion` may be a list. All are taught equally, as one group that shares the prompt."""
    if len(rows) == 0 or not config.sft_steps:
        return
    config = replace(config, learning_rate=config.sft_learning_rate, lr_scheduler_type="constant", temperature=1.0)
    size = sum(task.config.prompts_per_step for task in tasks)
    prompts = Prompts(rows, replace(config, prompts_per_step=size), "sft_dataset")
    updater = Updater(policy, config, processes, config.sft_steps)
    for step in range(config.sft_steps):
        groups, _ = prompts.at(range(step * size, (step + 1) * size))
        for group in groups:
            group.samples += _samples(rows, group.index, tasks, policy.text)
        update = updater.update([imitation(groups, config, policy, None, processes)], step)
        processes.say(f"warm-up {step + 1}/{config.sft_steps}  loss {update.losses[0]:.3f}")
    policy.model.zero_grad()


def check_demonstrations(rows: Rows, tasks: Sequence[ActiveTask], text: Text) -> None:
    for number in range(len(rows)):
        _samples(rows, number, tasks, text)


def _samples(rows: Rows, number: int, tasks: Sequence[ActiveTask], text: Text) -> list[Sample]:
    row = rows[number]
    dialect = find_task(tasks, row.get("task")).dialect if any(task.dialect for task in tasks) else None
    return demonstrations(row, "completion", f"sft_dataset[{number}]", text, dialect)
