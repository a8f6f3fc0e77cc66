"""What the loop in `trainer.py` leaves open: where completions come from, what is learnt, and who keeps the records."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from torch import Tensor

from grpo.config import Config
from grpo.model.policy import Policy
from grpo.records import Batch, Group, Row, Rows, State, tokens_in_loss

Figures = dict[str, Tensor]  # For the log: by name, a value for each token [B, T] or for each completion [B, 1]
OnSampled = Callable[[Group], None]


class Sampler(Protocol):
    offline: bool = False  # Whether its completions come with the data, so that nothing is sampled or scored
    draws: bool = True  # Whether the policy writes them, so that their rewards say how well it does

    def prepare(self, rows: Rows) -> Rows:
        """The dataset in the form that this sampler reads."""
        return rows

    def check(self, row: Row, where: str) -> None:
        """Raise SetupError, before any weights load, for a row that cannot be used."""
        return  # An empty body would make this abstract.

    def fill(self, policy: Policy, groups: Sequence[Group], on_sampled: OnSampled) -> list[Group]:
        """The groups with their samples. Calling `on_sampled` as each is done lets a slow reward start early."""


class Objective:
    """What is learnt from scored groups. A subclass writes `advantages`, `denominator` and `loss`."""

    needs_reference = False  # Whether it uses `policy.reference`
    compares_within_groups = True  # Whether a flat group therefore teaches nothing
    needs_whole_groups = False  # Whether its loss must see all of a group's samples in one micro-batch

    def __init__(self, config: Config) -> None:
        self.config = config

    def sampler(self, usual: Sampler, decoder: Any, rewarded: bool) -> Sampler:
        """The task's `usual` sampler, or one of its own, which may build on the task's `sampling.decoder.Decoder`."""
        return usual

    def measure(self, groups: list[Group], policy: Policy) -> list[Group]:
        """Fresh groups, with whatever else it needs to know of them. This runs while a remote judge is thinking."""
        return groups

    def advantages(self, groups: list[Group]) -> list[Group]:
        """The groups, with an advantage on each sample."""
        raise NotImplementedError

    def select(self, groups: list[Group]) -> list[Group]:
        """The groups and samples that enter the loss."""
        return groups

    def teaches(self, group: Group) -> bool:
        """False only if the group's gradient is zero."""
        return any(sample.advantage for sample in group.samples)

    def micro_batches(self, groups: list[Group], policy: Policy) -> list[Batch]:
        """This process's share of the groups, in parts that fit in memory.

        A group that teaches nothing still counts in the denominator and the logs. It is set apart from the others, so
        that it can skip the backward pass.
        """
        groups = self.select(groups)
        denominator, tokens, batches = self.denominator(groups), tokens_in_loss(groups), []
        for teaches in (True, False):
            chosen = [group for group in groups if self.teaches(group) == teaches]
            for batch in policy.micro_batches(chosen, self.needs_whole_groups):
                # If it was sampled ahead, the weights that did so are gone, and only the sampler knows what they said.
                old = batch.sampler_logprobs if self.config.rounds_ahead else None
                batches.append(
                    replace(batch, old_logprobs=old, teaches=teaches, denominator=denominator, tokens=tokens)
                )
        return batches

    def denominator(self, groups: list[Group]) -> float:
        """What the step's summed loss is divided by."""
        raise NotImplementedError

    def loss(self, logprobs: Tensor, batch: Batch) -> tuple[Tensor, Figures]:
        """One micro-batch's summed loss. `logprobs` [B, T] carries the gradient."""
        raise NotImplementedError


class Run(Protocol):
    state: State

    def continues(self) -> bool:
        """Whether to draw again. Only here is nothing half done, so only here does a run save or stop."""

    def learning_rate(self) -> float: ...

    def groups_done(self, task: str, groups: list[Group]) -> None:
        """All that a task has drawn for this step, with their rewards and advantages."""

    def batch_done(self, task: str, batch: Batch, logprobs: Tensor, loss: float, figures: Figures) -> None: ...

    def step_done(self, gradient_norm: float) -> None:
        """Count the step in `state`, and log it."""
