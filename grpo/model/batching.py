"""Packing groups into micro-batches that fit a token budget."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpo.records import Batch, Group, samples_of
from grpo_kernels.gpu import to_device

Item = TypeVar("Item")
# Sampling keeps a cache but no activations, so the same memory holds this many times the update's tokens.
SAMPLING_HEADROOM = 16


def batch_of(groups: Sequence[Group], device: torch.device) -> Batch:
    samples = samples_of(groups)
    mask = pad_sequence([torch.tensor(sample.mask) for sample in samples], batch_first=True)
    advantages = to_device([[sample.advantage] for sample in samples], device)

    def table(rows: list[Any]) -> Tensor | None:
        if any(not row or len(row) != len(sample.ids) for row, sample in zip(rows, samples, strict=True)):
            return None
        tensors = [torch.tensor([value or 0.0 for value in row]) for row in rows]
        return to_device(pad_sequence(tensors, batch_first=True), device)

    if (by_token := table([sample.token_advantages for sample in samples])) is not None:
        advantages = by_token
    ref_logprobs = table([sample.ref_logprobs for sample in samples])
    sampler_logprobs = table([sample.logprobs for sample in samples])
    sizes = [len(group.samples) for group in groups]
    return Batch(samples, to_device(mask, device), advantages, ref_logprobs, sampler_logprobs, sizes)


def pack_groups(groups: Sequence[Group], budget: int, whole: bool = False) -> list[list[Group]]:
    """Unless the groups must stay `whole`, one that is over the budget is cut."""
    return pack(groups if whole else [part for group in groups for part in _parts(group, budget)], _shape, budget)


def _parts(group: Group, budget: int) -> list[Group]:
    """Even parts. Each reads the prompt again, so none gets less room than that takes."""
    prompt, rows, length = _shape(group)
    room = max(budget - prompt, prompt)
    count = math.ceil(rows / max(1, room // length))
    if count == 1:
        return [group]
    ranked = sorted({tuple(sample.ids) for sample in group.samples}, key=lambda ids: (len(ids), ids))
    part_of = {ids: rank * count // rows for rank, ids in enumerate(ranked)}
    parts = [[sample for sample in group.samples if part_of[tuple(sample.ids)] == part] for part in range(count)]
    return [replace(group, samples=samples) for samples in parts]


def _shape(group: Group) -> tuple[int, int, int]:
    distinct = {tuple(sample.ids) for sample in group.samples}
    return max(len(sample.prompt_ids) for sample in group.samples), len(distinct), max(map(len, distinct))


def pack(items: Sequence[Item], shape: Callable[[Item], tuple[int, int, int]], budget: int) -> list[list[Item]]:
    """Runs of items of similar length, each within `budget` tokens once padded; an item over it runs alone.

    `shape` gives an item's prompt length, number of completions and completion length.
    """
    runs: list[list[Item]] = []
    prompt = rows = length = 0
    for item in sorted(items, key=shape):
        its_prompt, its_rows, its_length = shape(item)
        prompt, rows, length = max(prompt, its_prompt), rows + its_rows, max(length, its_length)
        if not runs or (len(runs[-1]) + 1) * prompt + rows * length > budget:
            runs.append([])
            prompt, rows, length = its_prompt, its_rows, its_length
        runs[-1].append(item)
    return runs
