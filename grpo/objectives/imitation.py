"""Supervised learning: the mean of -log p over the demonstrated tokens."""

from torch import Tensor

from grpo.interfaces import Figures, Objective, Sampler
from grpo.records import Batch, Group, tokens_in_loss
from grpo.sampling.decoder import Decoder
from grpo.sampling.given import Demonstrations


class WeightedLikelihood(Objective):
    """loss = -weight * log p(reply), with each reply's weight held as its advantage."""

    def loss(self, logprobs: Tensor, batch: Batch) -> tuple[Tensor, Figures]:
        return -(batch.advantages * logprobs.where(batch.mask, 0)).sum(), {}


class Imitation(WeightedLikelihood):
    def sampler(self, usual: Sampler, decoder: Decoder, rewarded: bool) -> Sampler:
        return usual if usual.offline else Demonstrations(lambda _: decoder)

    def advantages(self, groups: list[Group]) -> list[Group]:
        return [group.with_advantages([1.0] * len(group.samples)) for group in groups]

    def denominator(self, groups: list[Group]) -> float:
        return tokens_in_loss(groups)
