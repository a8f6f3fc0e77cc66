"""Packing whole groups into micro-batches that fit a token budget."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpo.group import Group, Sample
from grpo.policy import Policy

Item = TypeVar("Item")


@dataclass
class Batch:
    samples: list[Sample]
    mask: Tensor  # [B, T], true on tokens that enter the loss
    advantages: Tensor  # [B, 1]
    teaches: bool = True  # False if its gradient is known to be zero, so that the backward pass can be skipped
    ref_logprobs: Tensor | None = None  # [B, T]
    sampler_logprobs: Tensor | None = None  # [B, T], only to log how far the sampler's arithmetic is from the update's
    # [B, T], the sampling policy's. The weights do not change between sampling and the first update, which fills it in.
    old_logprobs: Tensor = field(init=False)

    @classmethod
    def of(cls, groups: Sequence[Group], device: torch.device, teaches: bool = True) -> "Batch":
        samples = [sample for group in groups for sample in group.samples]
        mask = pad_sequence([torch.tensor(sample.mask) for sample in samples], batch_first=True)
        advantages = torch.tensor([[sample.advantage] for sample in samples], device=device)

        def table(rows: list[Any]) -> Tensor | None:
            whole = all(row and len(row) == len(sample.ids) for row, sample in zip(rows, samples, strict=True))
            tensors = [torch.tensor([value or 0.0 for value in row]) for row in rows] if whole else None
            return pad_sequence(tensors, batch_first=True).to(device) if tensors else None

        logprobs = table([sample.ref_logprobs for sample in samples]), table([sample.logprobs for sample in samples])
        return cls(samples, mask.to(device), advantages, teaches, *logprobs)


def micro_batches(groups: Sequence[Group], beta: float, policy: Policy) -> list[Batch]:
    def teaches(group: Group) -> bool:
        return beta > 0 or any(sample.advantage for sample in group.samples)

    return [
        Batch.of(packed, policy.device, kind)
        for kind in (True, False)
        for packed in pack_groups(
            [part for group in groups if teaches(group) == kind for part in parts(group, policy.token_budget)],
            policy.token_budget,
        )
    ]


def parts(group: Group, budget: int) -> list[Group]:
    """A group over the budget, cut evenly. Each part reads the prompt again, so none gets less room than that takes."""
    prompt, rows, length = _shape(group)
    count = math.ceil(rows / max(1, max(budget - prompt, prompt) // length))
    if count == 1:
        return [group]
    ranked = sorted({tuple(sample.ids) for sample in group.samples}, key=lambda ids: (len(ids), ids))
    part_of = {ids: rank * count // rows for rank, ids in enumerate(ranked)}
    return [replace(group, samples=[s for s in group.samples if part_of[tuple(s.ids)] == n]) for n in range(count)]


def pack_groups(groups: Sequence[Group], budget: int) -> list[list[Group]]:
    return pack(groups, _shape, budget)


def _shape(group: Group) -> tuple[int, int, int]:
    distinct = {tuple(sample.ids) for sample in group.samples}
    return max(len(sample.prompt_ids) for sample in group.samples), len(distinct), max(map(len, distinct))


def pack(items: Sequence[Item], shape: Callable[[Item], tuple[int, int, int]], budget: int) -> list[list[Item]]:
    """Runs of items of similar length, each within `budget` tokens once padded; an item over it runs alone.

    `shape` gives an item's prompt length, number of completions and completion length.
    """
    runs: list[list[Item]] = []
    prompt = rows = length = 0
    for own, item in sorted(((shape(item), item) for item in items), key=lambda pair: pair[0]):
        prompt, rows, length = max(prompt, own[0]), rows + own[1], max(length, own[2])
        if not runs or (len(runs[-1]) + 1) * prompt + rows * length > budget:
            runs.append([])
            prompt, rows, length = own
        runs[-1].append(item)
    return runs
