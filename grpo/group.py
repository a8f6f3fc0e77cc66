"""The unit of work: a prompt and its completions, which stay together from sampling to the backward pass."""

from dataclasses import dataclass, field
from typing import Any

Prompt = str | list[dict[str, Any]]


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
    reward: float | None = None  # Their weighted sum; None if no function could score it
    advantage: float = 0.0

    @property
    def length(self) -> int:
        """The tokens that the model wrote."""
        return len(self.ids) - self.inserted


@dataclass
class Group:
    index: int  # The prompt's row in the dataset
    prompt: Prompt
    samples: list[Sample]

    @property
    def flat(self) -> bool:
        """Whether no completion did better than another, so that the group has nothing to teach."""
        rewards = [sample.reward for sample in self.samples if sample.reward is not None]
        # Sums that are equal on paper, such as 0.1 + 0.2 and 0.3, differ in their last bits.
        return not rewards or max(rewards) - min(rewards) <= 1e-12 * max(map(abs, rewards))
