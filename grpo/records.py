"""What passes through the loop. Its unit is the group: a prompt and its completions, from sampling to backward.

Samples, groups and batches never change. Each stage of a step returns new ones, with more of their fields filled in.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Reading a run's logs should not wait for torch.
    from torch import Tensor

Message = dict[str, Any]
Prompt = str | list[Message]
Row = Mapping[str, Any]
Rows = Sequence[Row]

GATE_MARGIN = 1.0  # How far below its group's worst passing reply a violating one ranks


@dataclass(frozen=True)
class Sample:
    """One completion. These ids are what is trained on; the text is only ever derived from them."""

    prompt_ids: list[int]
    ids: list[int]  # With the stop token, if it reached one
    mask: list[bool]  # Which of `ids` enter the loss
    text: str = ""
    truncated: bool = False
    inserted: int = 0  # How many of `ids` came from a tool or an environment, not from the model
    logprobs: list[float] | None = None  # The sampler's
    ref_logprobs: list[float] | None = None  # The reference model's, when there is a KL term
    columns: dict[str, Any] = field(default_factory=dict)  # From a rollout function or `log_extra`
    rewards: dict[str, float | None] = field(default_factory=dict)  # By reward function
    gates: dict[str, bool | None] = field(default_factory=dict)  # Whether it passed each; None if that is unknown
    shortfall: float = 0.0  # How badly it violates the gates that are graded
    reward: float | None = None  # The weighted sum; None if no function could score it, or a gate left it in doubt
    advantage: float = 0.0
    messages: list[Message] | None = None  # With tools, every turn; `text` is then the last thing it said
    tool_faults: list[str | None] = field(default_factory=list)  # For each call, what went wrong, if anything
    token_advantages: list[float] | None = None  # One for each of `ids`, in place of `advantage`, which is their mean
    prompt: Prompt | None = None  # Its own, if an environment has added to its group's
    lease: Any = field(default=None, repr=False)  # On the environment that it acted in, until it has been scored
    thought_length: int = 0  # How many characters of `text` come before its answer
    normalized_reward: float | None = None  # For GDPO, what it is ranked by in place of `reward`

    @property
    def answer(self) -> str:
        """The text after any thought. Empty if that never ends."""
        return self.text[self.thought_length :]

    @property
    def tool_results(self) -> list[tuple[Message, str | None]]:
        """Each with its fault."""
        results = [message for message in self.messages or () if message["role"] == "tool"]
        return list(zip(results, self.tool_faults, strict=False))

    @property
    def merit(self) -> float | None:
        """What it is compared with the rest of its group by."""
        return self.reward if self.normalized_reward is None else self.normalized_reward

    @property
    def passes(self) -> bool:
        return all(self.gates.values())

    @property
    def violates(self) -> bool:
        return False in self.gates.values()

    @property
    def has_score(self) -> bool:
        return self.reward is not None or self.violates

    @property
    def length(self) -> int:
        """The tokens that the model wrote."""
        return len(self.ids) - self.inserted

    @property
    def drift(self) -> float:
        """log p - log p_ref over the whole reply, or 0 if they were not measured."""
        tokens = zip(self.logprobs or (), self.ref_logprobs or (), self.mask, strict=False)
        return math.fsum(logprob - reference for logprob, reference, kept in tokens if kept)

    def completion(self, prompt: Prompt) -> Prompt:
        """As a reward function gets it: text after a text prompt, and messages after messages."""
        if isinstance(prompt, str):
            return self.text
        return deepcopy(self.messages) or [{"role": "assistant", "content": self.text}]

    def extended(self, ids: list[int], logprobs: list[float] | None) -> Sample:
        """With more tokens. If they have no `logprobs`, the model did not write them, and they stay out of the loss."""
        written = logprobs is not None
        return replace(
            self,
            ids=self.ids + ids,
            mask=self.mask + [written] * len(ids),
            inserted=self.inserted + (0 if written else len(ids)),
            logprobs=None if self.logprobs is None else self.logprobs + (logprobs or [0.0] * len(ids)),
        )


@dataclass(frozen=True)
class Group:
    index: int  # The prompt's row in the dataset
    prompt: Prompt
    samples: list[Sample]
    baseline: Sample | None = None  # For CGPO, a fixed reply that is scored beside the samples
    given: bool = False  # Whether its completions came with the data
    position: int = 0  # In the endless stream of prompts
    row: Row = field(default_factory=dict, repr=False)  # The dataset's, until the group has been scored

    @property
    def passing(self) -> list[Sample]:
        """The scored samples that pass every gate."""
        return [sample for sample in self.samples if sample.passes and sample.reward is not None]

    @property
    def gated_rewards(self) -> list[float]:
        """The rewards, with every violating reply put below every passing one. NaN where there is no score."""
        merits = [sample.merit or 0.0 for sample in self.passing]
        floor, any_violates = min(merits, default=0.0) - GATE_MARGIN, any(sample.violates for sample in self.samples)

        def gated(sample: Sample) -> float:
            if sample.violates:
                return floor - sample.shortfall
            if sample.merit is None:  # If it were left out, the mildest violation could be the best of the rest.
                return fmean(merits or [0.0]) if sample.passes and any_violates else math.nan
            return sample.merit

        return list(map(gated, self.samples))

    @property
    def flat(self) -> bool:
        """Whether no completion did better than another, so that the group has nothing to teach."""
        rewards = [reward for reward in self.gated_rewards if not math.isnan(reward)]
        # Sums that are equal on paper, such as 0.1 + 0.2 and 0.3, differ in their last bits.
        return not rewards or max(rewards) - min(rewards) <= 1e-12 * max(map(abs, rewards))

    def with_advantages(self, advantages: Sequence[float]) -> Group:
        # Equal rewards can still differ from their mean by a rounding error, which is no signal.
        if self.flat and max(map(abs, advantages)) < 1e-8:
            return self
        pairs = zip(self.samples, advantages, strict=True)
        return replace(self, samples=[replace(sample, advantage=float(advantage)) for sample, advantage in pairs])


@dataclass(frozen=True)
class Batch:
    """A micro-batch: as many completions as go through the model at once."""

    samples: list[Sample]
    mask: Tensor  # [B, T], true on tokens that enter the loss
    advantages: Tensor  # [B, 1], or [B, T] if each token has its own
    ref_logprobs: Tensor | None = None  # [B, T]
    sampler_logprobs: Tensor | None = None  # [B, T], which show how far the sampler's arithmetic is from the update's
    sizes: list[int] = field(default_factory=list)  # How many of the samples each group has, in order
    old_logprobs: Tensor | Any = None  # [B, T], under the weights that sampled. The loop adds this and `entropy`.
    entropy: Tensor | Any = None  # [B, T], of the distribution that each token came from, with its gradient
    teaches: bool = True  # False if its gradient is known to be zero
    denominator: float = 1.0  # What its summed loss is divided by
    tokens: float = 1.0  # How many enter the loss in its whole update
    part: int = 0  # Which update it serves, if a round of sampling is split among several


@dataclass
class State:
    """Where a run stands. Reward functions get it as `trainer_state`; the names are TRL's where TRL has one."""

    max_steps: int
    global_step: int = 0
    prompts_drawn: dict[str, int] = field(default_factory=dict)  # By task
    num_input_tokens_seen: int = 0
    epoch: float = 0.0
    warnings: dict[str, str] = field(default_factory=dict)
    log_history: list[dict[str, Any]] = field(default_factory=list)
    stop_reason: str | None = None
    signals: list[int] = field(default_factory=list)  # Those that this process has received, and put off
    seconds_waited: float = 0.0  # For rewards, since the last step

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around all that holds up the loop until a reward has answered."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds_waited += time.perf_counter() - start


def samples_of(groups: Sequence[Group]) -> list[Sample]:
    return [sample for group in groups for sample in group.samples]


def tokens_in_loss(groups: Sequence[Group]) -> int:
    """At least 1, as it is a divisor."""
    return max(1, sum(sum(sample.mask) for sample in samples_of(groups)))


def is_chat(turns: Any) -> bool:
    def is_message(turn: Any) -> bool:
        return isinstance(turn, dict) and "role" in turn and ("content" in turn or "tool_calls" in turn)

    return isinstance(turns, list) and bool(turns) and all(map(is_message, turns))


def plain(value: Any) -> Any:
    """Strict JSON from whatever a user's function logged."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else repr(value)
