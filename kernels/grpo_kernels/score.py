"""The log-probabilities of completions, with each prompt computed once in both directions.

Rows with the same prompt form a tree. Its trunk is the prompt and whatever opening all their completions have, and
its branches are the distinct remainders. Trunks are read first, then branches from the trunks' forked cache.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpo_kernels.gpu import to_device
from grpo_kernels.head import Head, plain_token_logprobs, token_logprobs
from grpo_kernels.prefix import Ids, common_length, pad, prefill


def plain_score(
    model: Any, prompts: Sequence[Ids], completions: Sequence[Ids], temperature: float
) -> tuple[Tensor, Tensor]:
    """Each completion token's log-probability and entropy, both [B, T] and 0 on padding, one whole row at a time."""
    logprobs, entropies = [], []
    for prompt, completion in zip(prompts, completions, strict=True):
        ids = torch.tensor([*prompt, *completion], device=model.device)
        logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0, len(prompt) - 1 :]  # [T, V]
        logprob, entropy = plain_token_logprobs(logits, ids[len(prompt) :], temperature)
        logprobs.append(logprob)
        entropies.append(entropy)
    return pad_sequence(logprobs, batch_first=True), pad_sequence(entropies, batch_first=True)


class Trees(NamedTuple):
    trunks: Sequence[Ids]
    keep: int  # How many of each trunk's last states are wanted
    parents: list[int]  # Each branch's trunk
    rests: Sequence[Ids]  # And its tokens


ReadTrees = Callable[[Any, Trees], tuple[Tensor, Tensor]]


def read_trees(model: Any, trees: Trees) -> tuple[Tensor, Tensor]:
    """The hidden states of the trunks [P, keep, D] and of the branches [B, T, D]."""
    hidden, prefix = prefill(model, trees.trunks, trees.keep)
    return hidden, prefix.branch(model, trees.parents, *pad(trees.rests, model.device)) if trees.rests else hidden[:0]


def score(
    model: Any,
    prompts: Sequence[Ids],
    completions: Sequence[Ids],
    temperature: float,
    triton: bool = False,
    read: ReadTrees = read_trees,
) -> tuple[Tensor, Tensor]:
    """`plain_score`, with nothing that rows have in common computed twice."""
    hidden, places = _tree_hidden_states(model, prompts, completions, read)  # [N, D]
    return read_off(model, hidden, places, completions, temperature, triton)


def padded_score(
    model: Any, prompts: Sequence[Ids], completions: Sequence[Ids], temperature: float, usual_head: bool
) -> tuple[Tensor, Tensor]:
    """`plain_score` in one call of any model, as sharding needs. With `usual_head`, `Head.of` gives its logits."""
    rows = [[*prompt, *completion[:-1]] for prompt, completion in zip(prompts, completions, strict=True)]
    ids, _ = pad(rows, model.device)  # [B, S]. No token sees what follows it, so padding needs no mask.
    starts = [row * ids.shape[1] + len(prompt) - 1 for row, prompt in enumerate(prompts)]
    lengths = [len(completion) for completion in completions]
    places = [list(range(start, start + length)) for start, length in zip(starts, lengths, strict=True)]
    if usual_head:
        hidden = model.base_model(input_ids=ids, use_cache=False).last_hidden_state  # [B, S, D]
        return read_off(model, hidden.flatten(0, 1), places, completions, temperature)
    logits = model(input_ids=ids, use_cache=False).logits.flatten(0, 1)[list(chain(*places))]  # [N, V]
    by_token = plain_token_logprobs(logits, to_device(list(chain(*completions)), model.device), temperature)
    logprobs, entropy = (pad_sequence(list(part.split(lengths)), batch_first=True) for part in by_token)
    return logprobs, entropy


def read_off(
    model: Any,
    hidden: Tensor,
    places: list[list[int]],
    completions: Sequence[Ids],
    temperature: float,
    triton: bool = False,
) -> tuple[Tensor, Tensor]:
    """From `hidden` [N, D], and each row's `places` among those of the states that predict its tokens."""
    distinct: dict[tuple[int, int], int] = {}  # (place of a hidden state, the token that it predicts) -> its number
    numbers = []
    for row_places, completion in zip(places, completions, strict=True):
        numbers.append([distinct.setdefault(pair, len(distinct)) for pair in zip(row_places, completion, strict=True)])
    sources, targets = to_device(list(distinct), model.device).T  # [N]
    logprobs, entropy = token_logprobs(hidden.index_select(0, sources), Head.of(model), targets, temperature, triton)
    index, real = (padded[:, : max(map(len, completions))] for padded in pad(numbers, model.device))  # [B, T]
    # index_select, unlike indexing, adds up a repeated entry's gradients in a fixed order on a CPU.
    logprobs, entropy = (part.index_select(0, index.flatten()).view_as(index) for part in (logprobs, entropy))
    return logprobs.where(real, 0), entropy.where(real, 0)


def _tree_hidden_states(
    model: Any, prompts: Sequence[Ids], completions: Sequence[Ids], read: ReadTrees
) -> tuple[Tensor, list[list[int]]]:
    """Hidden states [N, D], and for each row the places among them of the states that predict its tokens."""
    inputs = [tuple(completion[:-1]) for completion in completions]  # The last token predicts nothing.
    trees: dict[tuple[int, ...], list[int]] = {}
    for row, prompt in enumerate(prompts):
        trees.setdefault(tuple(prompt), []).append(row)
    openings = [common_length([inputs[row] for row in rows]) for rows in trees.values()]
    trunks = [prompt + inputs[rows[0]][: openings[tree]] for tree, (prompt, rows) in enumerate(trees.items())]
    keep = max(openings) + 1  # The prompt's last state predicts the first token.
    forks = {row: (tree, inputs[row][openings[tree] :]) for tree, rows in enumerate(trees.values()) for row in rows}
    branches: dict[tuple[int, tuple[int, ...]], int] = {}  # (tree, remainder) -> its number
    for tree, rest in forks.values():
        if rest:
            branches.setdefault((tree, rest), len(branches))

    parents, rests = [tree for tree, _ in branches], [rest for _, rest in branches]
    trunk_hidden, branch_hidden = read(model, Trees(trunks, keep, parents, rests))
    places: list[list[int]] = [[] for _ in prompts]
    for row, (tree, rest) in forks.items():
        places[row] += range((tree + 1) * keep - openings[tree] - 1, (tree + 1) * keep)
        if rest:
            start = len(trunks) * keep + branches[tree, rest] * branch_hidden.shape[1]
            places[row] += range(start, start + len(rest))
    return torch.cat([trunk_hidden.flatten(0, 1), branch_hidden.flatten(0, 1)]), places
