"""The unit of work: a prompt and its completions, which stay together from sampling to the backward pass."""

from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
Prompt = str | list[Message]

GATE_MARGIN = 1.0  # How far below its group's worst passing reply a violating one ranks


@dataclass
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
    reward: float | None = None  # The weighted sum; None if no function could score it, or a gate left it in doubt
    advantage: float = 0.0
    messages: list[Message] | None = None  # With tools, every turn; `text` is then the last thing it said
    tool_faults: list[str | None] = field(default_factory=list)  # For each call, what went wrong, if anything

    @property
    def passes(self) -> bool:
        return all(self.gates.values())

    @property
    def violates(self) -> bool:
        return False in self.gates.values()

    @property
    def length(self) -> int:
        """The tokens that the model wrote."""
        return len(self.ids) - self.inserted


@dataclass
class Group:
    index: int  # The prompt's row in the dataset
    prompt: Prompt
    samples: list[Sample]
    baseline: Sample | None = None  # For CGPO, a fixed reply that is scored beside the samples
    given: bool = False  # Whether its completions came with the data

    @property
    def passing(self) -> list[Sample]:
        """The scored samples that pass every gate."""
        return [sample for sample in self.samples if sample.passes and sample.reward is not None]

    @property
    def gated_rewards(self) -> list[float | None]:
        """The rewards, with every violating reply put below every passing one, whatever it earned."""
        floor = min((sample.reward or 0.0 for sample in self.passing), default=0.0) - GATE_MARGIN
        return [floor if sample.violates else sample.reward for sample in self.samples]

    @property
    def flat(self) -> bool:
        """Whether no completion did better than another, so that the group has nothing to teach."""
        rewards = [reward for reward in self.gated_rewards if reward is not None]
        # Sums that are equal on paper, such as 0.1 + 0.2 and 0.3, differ in their last bits.
        return not rewards or max(rewards) - min(rewards) <= 1e-12 * max(map(abs, rewards))
