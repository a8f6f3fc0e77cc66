"""The probability of each of K replies, when a model may write nothing else.

The replies form a tree that forks where their tokens differ. At a fork, the model's probabilities are shared among the
tokens on offer, and between forks nothing is left to choose. So a reply is read only as far as its last fork.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from grpo_kernels.gpu import to_device
from grpo_kernels.head import Head
from grpo_kernels.packed import BLOCK, Tree
from grpo_kernels.prefix import Ids, common_length, pad, prefill

NEGLIGIBLE = 0.01  # A part of the tree with less probability than this is not read. Its replies share that evenly.
FORK_BLOCK = 16  # Nodes. Those past the prompts come from many rows, so a larger block would gather many more keys.


@dataclass(frozen=True)
class Fork:
    replies: list[int]  # By number, all that pass through here
    opening: tuple[int, ...]  # The tokens that they have in common
    ways: dict[int, "Fork"]  # By the next token. Empty at a reply's end.


def tree_of(replies: Sequence[Ids], numbers: Sequence[int] | None = None) -> Fork:
    numbers = list(range(len(replies)) if numbers is None else numbers)
    depth, by_token = common_length([replies[number] for number in numbers]), dict[int, list[int]]()
    if all(len(replies[number]) > depth for number in numbers):
        for number in numbers:
            by_token.setdefault(replies[number][depth], []).append(number)
    ways = {token: tree_of(replies, passing) for token, passing in by_token.items()}
    return Fork(numbers, tuple(replies[numbers[0]][:depth]), ways)


@torch.no_grad()
def plain_choose(model: Any, prompts: Sequence[Ids], roots: Sequence[Fork]) -> list[list[float]]:
    """For each of P prompts and the root of its replies, their K probabilities, from a whole pass for every fork."""

    def walk(prompt: Ids, fork: Fork, mass: float) -> dict[int, float]:
        if not fork.ways:
            return dict.fromkeys(fork.replies, mass / len(fork.replies))
        ids = torch.tensor([[*prompt, *fork.opening]], device=model.device)
        shares = model(input_ids=ids, use_cache=False).logits[0, -1, list(fork.ways)].double().softmax(0).tolist()
        found = (walk(prompt, way, mass * share) for way, share in zip(fork.ways.values(), shares, strict=True))
        return {number: probability for below in found for number, probability in below.items()}

    walks = (walk(prompt, root, 1.0) for prompt, root in zip(prompts, roots, strict=True))
    return [[probability for _, probability in sorted(found.items())] for found in walks]


@torch.no_grad()
def choose(model: Any, prompts: Sequence[Ids], roots: Sequence[Fork], packed: bool = False) -> list[list[float]]:
    """`plain_choose`, with each prompt read once, and then a pass for each level of the tree."""
    found = [[1 / len(root.replies)] * len(root.replies) for root in roots]
    distinct = {id(root): root for root in roots}.values()
    tokens, head = sorted(set().union(*map(_tokens_at_forks, distinct))), Head.of(model)
    if not tokens:
        return found
    offered = to_device(tokens, model.device)
    head = replace(head, weight=head.weight[offered], bias=None if head.bias is None else head.bias[offered])
    column = {token: number for number, token in enumerate(tokens)}

    trunks = [[*prompt, *root.opening] for prompt, root in zip(prompts, roots, strict=True)]
    states, read_on = _read_packed(model, trunks) if packed else _read_padded(model, trunks)
    level = [(row, root, 1.0) for row, root in enumerate(roots)]  # For each of `states` [B, D]: row, fork and its mass
    while True:
        deeper = []
        for (row, fork, mass), logits in zip(level, head.logits(states).tolist(), strict=True):
            on_offer = torch.tensor([logits[column[token]] for token in fork.ways], dtype=torch.float64)  # [ways]
            for way, share in zip(fork.ways.values(), on_offer.softmax(0).tolist(), strict=True):
                for number in way.replies:
                    found[row][number] = mass * share / len(way.replies)
                if way.ways and mass * share >= NEGLIGIBLE:
                    deeper.append((row, way, mass * share))
        if not (level := deeper):
            return found
        rests: list[Ids] = [fork.opening[len(roots[row].opening) :] for row, fork, _ in level]
        states = read_on([row for row, _, _ in level], rests)


# Each returns the last hidden state of every trunk [P, D], and a function from rows and what follows them to theirs.
ReadOn = Callable[[list[int], list[Ids]], Tensor]


def _read_padded(model: Any, trunks: list[list[int]]) -> tuple[Tensor, ReadOn]:
    hidden, prefix = prefill(model, trunks)

    def read_on(rows: list[int], rests: list[Ids]) -> Tensor:
        hidden = prefix.branch(model, rows, *pad(rests, model.device))  # [B, T, D]
        return hidden[tuple(to_device([(row, len(rest) - 1) for row, rest in enumerate(rests)], model.device).T)]

    return hidden[:, -1], read_on


def _read_packed(model: Any, trunks: list[list[int]]) -> tuple[Tensor, ReadOn]:
    tree = Tree(model, keep=True)
    paths = list(map(tree.add, trunks))
    passes = [tree.read(BLOCK)]

    def read_on(rows: list[int], rests: list[Ids]) -> Tensor:
        ends = [tree.add(rest, paths[row])[-1] for row, rest in zip(rows, rests, strict=True)]
        if max(ends) >= sum(map(len, passes)):
            passes.append(tree.read(FORK_BLOCK))
        return torch.cat(passes)[ends]

    return passes[0][[path[-1] for path in paths]], read_on


def _tokens_at_forks(fork: Fork) -> set[int]:
    return set(fork.ways).union(*map(_tokens_at_forks, fork.ways.values()))
