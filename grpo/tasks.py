"""Tasks: prompts with their own rewards, gates, tools and objective. Most runs have one."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from grpo.config import CALIBRATED, Config, check_objectives, check_task
from grpo.data import Prompts, Row, Rows, fingerprint
from grpo.episodes import Episodes
from grpo.errors import SetupError
from grpo.given import demonstrations, pair, with_prompt
from grpo.group import Group, Sample
from grpo.policy import Policy
from grpo.rewards import RewardFunc, Rewards
from grpo.rollout import Fill, add_logprobs, fill_replies, greedy_replies
from grpo.text import Text
from grpo.tools import ToolFunc


@dataclass(frozen=True)
class Task:
    """One of several in a run. The update follows the sum of their gradients, each times its `weight`."""

    name: str
    train_dataset: Rows
    reward_funcs: RewardFunc | Sequence[RewardFunc] = ()
    gates: Sequence[RewardFunc] = ()
    tools: Sequence[ToolFunc] = ()
    weight: float = 1.0
    settings: Mapping[str, Any] = field(default_factory=dict)  # Where it departs from the run's Config


class ActiveTask:
    """A Task that has been checked, with its stream of prompts."""

    def __init__(self, task: Task, config: Config, number: int) -> None:
        self.name, self.weight, self._tools = task.name, task.weight, task.tools
        self._where = f"tasks[{task.name!r}].train_dataset" if task.name else "train_dataset"
        # Tasks count their positions separately, so with one seed they would draw the same noise.
        config = replace(config, seed=(config.seed + number) % 2**32, **task.settings)
        rows = task.train_dataset
        # Offline, the completions come with the data, and nothing is sampled or scored.
        self.offline = config.objective == "sft" or (config.objective == "dpo" and not task.reward_funcs)
        if self.offline:
            if task.reward_funcs or task.gates:
                raise SetupError(f"{config.objective} on given completions has no use for reward_funcs or gates")
            config = replace(config, temperature=1.0, max_redraws=0)
            rows = list(map(with_prompt, rows)) if config.objective == "dpo" else rows
        self.config, self.prompts = config, Prompts(rows, config, self._where)
        self.rewards = Rewards(task.reward_funcs, config, task.gates, needed=not self.offline)
        self.identity: dict[str, Any] = {"train_dataset": self.prompts.fingerprint, "reward_funcs": self.rewards.names}
        self.identity |= {"gates": self.rewards.gates, "tools": [getattr(f, "__name__", "") for f in task.tools]}
        if task.name:
            own = {"weight": task.weight, "settings": dict(task.settings)}
            self.identity = {f"{task.name}: {key}": value for key, value in (self.identity | own).items()}
        self._baselines: dict[int, Sample] = {}

    def open(self, text: Text, own_rollout: bool) -> None:
        """Check every row against the tokenizer."""
        if own_rollout and self._tools:
            raise SetupError("rollout_func replaces sampling, so it must run the tools itself")
        episodes = Episodes(self._tools, text) if self._tools else None
        self._text, self.dialect = text, episodes.dialect if episodes else None
        self.fill: Fill = episodes.fill if episodes else fill_replies
        for number, row in enumerate(self.prompts.rows):
            where = f"{self._where}[{number}]"
            if self.offline:
                self._given(row, where)
            elif not own_rollout:
                length = len((self.dialect or text).encode(row["prompt"]))
                text.check_fits(length, self.config.max_completion_length, where)
            if self.config.objective in CALIBRATED and (own_rollout or row.get("baseline") is not None):
                demonstrations(row, "baseline", where, text, self.dialect)

    @property
    def needs_reference(self) -> bool:
        return self.config.beta > 0 if self.config.objective == "grpo" else self.config.objective != "sft"

    def given(self, positions: Sequence[int]) -> list[Group]:
        groups, rows = self.prompts.at(positions)
        return [
            replace(group, samples=self._given(row, self._where), given=True)
            for group, row in zip(groups, rows, strict=True)
        ]

    def add_baselines(self, reference: Policy | None, groups: Sequence[Group], rows: Rows) -> None:
        """The reply that CGPO measures the others against: the row's own, or else the reference's likeliest."""
        if self.config.objective not in CALIBRATED or not reference:
            return
        for group, row in zip(groups, rows, strict=True):
            if row.get("baseline") is not None:
                self._baselines[group.index] = demonstrations(row, "baseline", "", self._text, self.dialect)[0]
        new = {group.index: group.prompt for group in groups if group.index not in self._baselines}
        self._baselines |= zip(new, greedy_replies(reference, [*new.values()], self.config, self.fill), strict=True)
        for group in groups:
            group.baseline = deepcopy(self._baselines[group.index])

    def add_reference_logprobs(self, reference: Policy | None, policy: Policy, groups: Sequence[Group]) -> None:
        config = self.config
        limited = config.objective in CALIBRATED and config.kl_max
        if reference and (limited or (config.objective == "grpo" and config.beta)):
            add_logprobs(reference, groups, config, "ref_logprobs")
        if limited and any(sample.logprobs is None for group in groups for sample in group.samples):
            add_logprobs(policy, groups, config, "logprobs")

    def _given(self, row: Row, where: str) -> list[Sample]:
        if self.config.objective == "dpo":
            return pair(row, where, self._text)
        return demonstrations(row, "completion", where, self._text, self.dialect)


def active_tasks(config: Config, only: Task, tasks: Sequence[Task]) -> list[ActiveTask]:
    """`only` holds the Trainer's own arguments, which make the one task of a run that lists none."""
    if tasks and (len(only.train_dataset) or only.reward_funcs or only.gates or only.tools):
        raise SetupError("with tasks, each Task has its own train_dataset, reward_funcs, gates and tools")
    for task in tasks:
        if [own.name for own in tasks].count(task.name) > 1 or not 0 < task.weight < math.inf:
            raise SetupError(f"the task {task.name} needs a name of its own and a weight above 0")
        check_task(task.name, task.settings)
    active = [ActiveTask(task, config, number) for number, task in enumerate(tasks or [only])]
    check_objectives([task.config for task in active])
    return active


def find_task(tasks: Sequence[ActiveTask], name: str | None) -> ActiveTask:
    found = next((task for task in tasks if task.name == name or len(tasks) == 1), None)
    if not found:
        raise SetupError(f"the task must be named, as one of {', '.join(task.name for task in tasks)}; not {name!r}")
    return found


def identity(tasks: Sequence[ActiveTask], sft_dataset: Rows) -> dict[str, Any]:
    """What, besides its Config, makes a run the run it is."""
    own = {key: value for task in tasks for key, value in task.identity.items()}
    return own | {"sft_dataset": fingerprint(sft_dataset, "sft_dataset"), "tasks": [task.name for task in tasks]}
