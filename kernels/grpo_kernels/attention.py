"""Attention for rows that continue a shared prefix, without a copy of the prefix's keys for each row.

A row attends to its prefix and to its own tokens separately, and the two results are mixed by their softmax
denominators (as in Hydragen, arXiv:2402.05099). All the rows of one prefix meet its keys in one matrix product.
The plain twin is `cache.fork`, which copies the keys and leaves attention to the model.

More shapes:  H  query heads     K  key heads     E  a head's size     U  a row's own tokens so far
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

NAME = "grpo_branches"
# Models whose attention is a plain causal softmax, and which hand it whatever their cache returns.
_MODELS = {"llama", "qwen2", "qwen3", "qwen3_5_text", "smollm3"}


def can_share_keys(config: Any) -> bool:
    return config.model_type in _MODELS and "sliding_attention" not in (getattr(config, "layer_types", None) or ())


def seat(owners: Sequence[int], prefixes: int, width: int = 0) -> tuple[list[int], list[int]]:
    """Lays rows out in a table [P, G], each beside the others of its owner. Returns each row's seat, and each seat's
    row; an empty seat names row 0. G is `width`, or the most that any owner has."""
    width = width or max(Counter(owners).values())
    seats, rows, taken = [], [0] * (prefixes * width), Counter[int]()
    for row, owner in enumerate(owners):
        seats.append(owner * width + taken[owner])
        rows[seats[-1]] = row
        taken[owner] += 1
    return seats, rows


@dataclass(frozen=True)
class Layout:
    """What the layers of one pass have in common."""

    seats: Tensor  # [B]
    rows: Tensor  # [P * G]
    prefix_mask: Tensor  # [P, S], false on padding
    own_mask: Tensor  # [T, U], false on the future


@dataclass(frozen=True)
class Branches:
    """One attention layer's cache. It passes itself to `attend` in the place of keys."""

    layout: Layout
    prefix_keys: Tensor  # [P, K, S, E]
    prefix_values: Tensor  # [P, K, S, E]
    keys: Tensor | None = None  # [B, K, U, E]; in decoding, a buffer that `update` writes to
    values: Tensor | None = None  # [B, K, U, E]
    position: Tensor | None = None  # [1], where in that buffer

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple["Branches", None]:
        if self.keys is None or self.values is None or self.position is None:
            return replace(self, keys=keys, values=values), None
        self.keys.index_copy_(2, self.position, keys.to(self.keys.dtype))
        self.values.index_copy_(2, self.position, values.to(self.values.dtype))
        return self, None


@contextmanager
def implementation(config: Any, name: str) -> Iterator[None]:
    previous, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = previous


def attend(_: Any, query: Tensor, cached: Branches, *__: Any, scaling: float, **___: Any) -> tuple[Tensor, None]:
    """From `query` [B, H, T, E] to [B, T, H, E]."""
    arguments = query, cached.prefix_keys, cached.prefix_values, cached.keys, cached.values, cached.layout, scaling
    if torch.is_grad_enabled():  # The scores are large to keep and cheap to compute again.
        return checkpoint(_attend, *arguments, use_reentrant=False, preserve_rng_state=False), None
    return _attend(*arguments), None  # type: ignore[arg-type]


def _attend(
    query: Tensor,
    prefix_keys: Tensor,
    prefix_values: Tensor,
    keys: Tensor,
    values: Tensor,
    layout: Layout,
    scale: float,
) -> Tensor:
    (batch, heads, length, size), (prefixes, key_heads) = query.shape, prefix_keys.shape[:2]
    # The query heads that share a key head become more queries of that head, so that keys are never repeated.
    queries = (query * scale).reshape(batch, key_heads, -1, size)  # [B, K, H / K * T, E]
    own, own_weight = _softmax_read(queries, keys, values, layout.own_mask.repeat(heads // key_heads, 1))

    seated = queries.index_select(0, layout.rows).unflatten(0, (prefixes, -1)).transpose(1, 2).flatten(2, 3)
    shared, shared_weight = (
        part.unflatten(2, (-1, queries.shape[2])).transpose(1, 2).flatten(0, 1).index_select(0, layout.seats)
        for part in _softmax_read(seated, prefix_keys, prefix_values, layout.prefix_mask[:, None, None])
    )
    mixed = torch.lerp(own.float(), shared.float(), torch.sigmoid(shared_weight - own_weight))
    return mixed.view(batch, heads, length, size).transpose(1, 2)


def _softmax_read(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Attention's result, and the log of its softmax's denominator."""
    scores = (queries @ keys.mT).float().masked_fill_(~mask, torch.finfo(torch.float32).min)
    top = scores.detach().amax(-1, keepdim=True)
    weights = (scores - top).exp_()
    total = weights.sum(-1, keepdim=True)
    return (weights @ values) / total, top + total.log()


AttentionInterface.register(NAME, attend)
