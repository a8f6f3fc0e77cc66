"""Rows that are scored in one pass, with no padding. The plain twin is `score.plain_score`.

The rows form a tree of tokens, in which an opening that several have is one path. The tree's nodes go through the model
as one sequence, and each attends only to its ancestors. On a CPU, short rows do so in blocks, so that the cost of
attention grows with the number of nodes and not with its square.

A sharded model is scored in this way whatever its rows. `score` would call it two or three times, with gradients that
flow between the calls through a cache, unseen by FSDP.

More shapes:  M  blocks     Q  nodes in a block     H  query heads     K  key heads     E  a head's size
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface

from grpo_kernels.attention import can_share_keys, implementation
from grpo_kernels.gpu import flash, to_device
from grpo_kernels.prefix import Ids, common_length, new_cache
from grpo_kernels.score import read_off

NAME = "grpo_packed"
BLOCK = 64  # Nodes
# Every block gathers its own copy of its ancestors' keys. For a short row that costs less than padding does. For a
# longer one it is repaid only if packing saves enough tokens, as when replies differ in length or have turns in common.
SHORT_ROW, MAX_ROW, MIN_SAVING = 192, 512, 0.2


class Blocks(NamedTuple):
    keys: Tensor  # [M, S], the nodes that any of a block's own attend to
    visible: Tensor  # [M, 1, Q, S]


def can_pack(config: Any) -> bool:
    """A recurrent layer reads its tokens in order, and cannot be told to skip some."""
    return can_share_keys(config) and "linear_attention" not in (getattr(config, "layer_types", None) or ())


def longest_row(prompts: Sequence[Ids], completions: Sequence[Ids]) -> int:
    return max(map(len, prompts)) + max(map(len, completions))


def repays_packing(prompts: Sequence[Ids], completions: Sequence[Ids]) -> bool:
    if not SHORT_ROW < (longest := longest_row(prompts, completions)) <= MAX_ROW:
        return longest <= SHORT_ROW
    rows = sorted({(tuple(prompt), tuple(completion)) for prompt, completion in zip(prompts, completions, strict=True)})
    opening, count = common_length(prompts), len({prompt for prompt, _ in rows})  # Even so, that is read once.
    padded = opening + count * (max(map(len, prompts)) - opening) + len(rows) * max(map(len, completions))
    # Sorted, a row has the most in common with the one before it.
    texts = [prompt + completion for prompt, completion in rows]
    packed = sum(map(len, texts)) - sum(map(common_length, pairwise(texts)))
    return packed <= (1 - MIN_SAVING) * padded


class Tree:
    """Rows of tokens, with each opening that several have as one path. With `keep`, it is read in several passes."""

    def __init__(self, model: Any, keep: bool = False) -> None:
        self._model, self._cache = model, new_cache(model.config) if keep else None
        self._nodes: dict[tuple[int, int], int] = {}  # (parent, token) -> its number
        self._unread: list[tuple[int, int]] = []  # The token and position of each node that no pass has read
        self._pieces: list[flash.Piece] = []  # The paths that end in those nodes

    def add(self, tokens: Ids, after: Sequence[int] = ()) -> list[int]:
        """The path of nodes that goes on from the path `after` by these tokens."""
        path, known = list(after), len(self._nodes)
        for token in tokens:
            path.append(self._nodes.setdefault((path[-1] if path else -1, token), len(self._nodes)))
        if new := len(self._nodes) - known:
            self._unread += zip(tokens[-new:], range(len(path) - new, len(path)), strict=True)
            self._pieces.append((path, new))
        return path

    def read(self, block: int | None) -> Tensor:
        """The hidden states [N, D] of the nodes that have been added since the last pass."""
        model, pieces = self._model, self._pieces
        ids, positions = to_device(self._unread, model.device).T[:, None]  # [1, N]
        caching = {"cache": self._cache, "use_cache": self._cache is not None}
        inputs = {"input_ids": ids, "position_ids": positions, **caching}
        self._unread, self._pieces = [], []
        if block:
            with implementation(model.config, NAME):
                return model.base_model(**inputs, blocks=_blocks(pieces, block)).last_hidden_state[0]
        if flash.is_on(model.config):
            return flash.read(model, flash.Spans.of_pieces(pieces, model.device), **inputs)[0]
        with implementation(model.config, "sdpa"):
            return model.base_model(**inputs, attention_mask=_mask(pieces, model.device)).last_hidden_state[0]


def packed_score(
    model: Any, prompts: Sequence[Ids], completions: Sequence[Ids], temperature: float
) -> tuple[Tensor, Tensor]:
    tree, places = Tree(model), []  # For each row, the nodes that predict its completion's tokens
    for prompt, completion in zip(prompts, completions, strict=True):
        places.append(tree.add([*prompt, *completion[:-1]])[len(prompt) - 1 :])  # The last token predicts nothing.
    in_blocks = model.device.type == "cpu" and longest_row(prompts, completions) <= MAX_ROW
    return read_off(model, tree.read(BLOCK if in_blocks else None), places, completions, temperature)


def _mask(pieces: list[flash.Piece], device: torch.device) -> Tensor:
    """[1, 1, N, N], for a tree that is read whole. A node sees its piece's path, as far as itself."""
    piece_of = [number for number, (_, new) in enumerate(pieces) for _ in range(new)]
    on_path = torch.zeros(len(pieces), len(piece_of), dtype=torch.bool)
    for number, (path, _) in enumerate(pieces):
        on_path[number, path] = True
    return to_device(on_path, device)[to_device(piece_of, device)].tril()[None, None]


def _blocks(pieces: list[flash.Piece], size: int) -> Blocks:
    lineages = [path[: end + 1] for path, new in pieces for end in range(len(path) - new, len(path))]  # One a node
    keys, visible = [], []
    for start in range(0, len(lineages), size):
        block = lineages[start : start + size]
        block += [block[-1]] * (size - len(block))  # A spare place must attend to something, or its softmax is NaN.
        seen, columns = np.unique(np.concatenate(block), return_inverse=True)
        table = np.zeros((len(seen), size), dtype=bool)  # [S, Q]
        table[columns, np.repeat(np.arange(size), [len(lineage) for lineage in block])] = True
        keys.append(torch.from_numpy(seen))
        visible.append(torch.from_numpy(table))
    return Blocks(
        pad_sequence(keys, batch_first=True), pad_sequence(visible, batch_first=True).mT[:, None].contiguous()
    )


def attend(
    _: Any, query: Tensor, key: Tensor, value: Tensor, *__: Any, scaling: float, blocks: Blocks, **___: Any
) -> tuple[Tensor, None]:
    """From `query` [1, H, N, E] to [1, N, H, E]."""

    def in_blocks(states: Tensor) -> Tensor:  # [1, K, N, E] -> [M, K, S, E]
        by_node = states[0].transpose(0, 1)  # [N, K, E]
        return by_node.index_select(0, blocks.keys.flatten()).unflatten(0, blocks.keys.shape).transpose(1, 2)

    count, size = query.shape[2], blocks.visible.shape[2]
    queries = torch.nn.functional.pad(query[0].transpose(0, 1), (0, 0, 0, 0, 0, -count % size))  # [M * Q, H, E]
    queries = queries.unflatten(0, (-1, size)).transpose(1, 2)  # [M, H, Q, E]
    mixed = torch.nn.functional.scaled_dot_product_attention(
        queries, in_blocks(key), in_blocks(value), blocks.visible, scale=scaling, enable_gqa=True
    )
    return mixed.transpose(1, 2).flatten(0, 1)[None, :count], None


AttentionInterface.register(NAME, attend)
