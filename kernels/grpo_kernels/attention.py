"""Attention for rows that continue a shared prefix, without a copy of the prefix's keys for each row.

A row attends to its prefix and to its own tokens separately, and the two results are mixed by their softmax
denominators (as in Hydragen, arXiv:2402.05099). All the rows of one prefix meet its keys in one matrix product.
The plain twin is `Prefix.fork`, which copies the keys and leaves attention to the model.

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
_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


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

    seats: Tensor  # [B * K], for each key head of each row
    rows: Tensor  # [P * K * G], likewise
    prefix_bias: Tensor  # [P, 1, 1, S], added to the scores
    row_bias: Tensor  # [H / K * T, U], likewise

    @classmethod
    def of(cls, config: Any, seats: Tensor, rows: Tensor, prefix_mask: Tensor, row_mask: Tensor) -> "Layout":
        """From what `seat` gives. `prefix_mask` [P, S] is false on padding, and `row_mask` [T, U] on the future."""
        count, width = config.num_key_value_heads, len(rows) // len(prefix_mask)  # K, G
        heads = torch.arange(count, device=seats.device)
        seats = (seats[:, None] // width * count + heads) * width + seats[:, None] % width  # [B, K]
        rows = rows.view(-1, 1, width) * count + heads[:, None]  # [P, K, G]
        row_mask = row_mask.repeat(config.num_attention_heads // count, 1)
        # Finite, as rounded sizes leave prefixes that are all padding.
        return cls(seats.flatten(), rows.flatten(), ~prefix_mask[:, None, None] * -1e30, ~row_mask * -1e30)

    def seated(self, tensor: Tensor) -> Tensor:  # [B, K, N, ...] -> [P, K, G * N, ...]
        shape = len(self.prefix_bias), tensor.shape[1], -1, *tensor.shape[3:]
        return tensor.flatten(0, 1).index_select(0, self.rows).view(shape)

    def unseated(self, tensor: Tensor) -> Tensor:
        shape = -1, tensor.shape[1], len(self.row_bias), *tensor.shape[3:]
        return tensor.reshape(-1, *shape[2:]).index_select(0, self.seats).view(shape)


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
    # The query heads that share a key head become more queries of that head, so that keys are never repeated.
    queries = query.reshape(len(query), cached.prefix_keys.shape[1], -1, query.shape[3])  # [B, K, H / K * T, E]
    arguments = queries, cached.keys, cached.values, cached.prefix_keys, cached.prefix_values, cached.layout, scaling
    if not torch.is_grad_enabled():
        mixed = _mix(*arguments)[0]  # type: ignore[arg-type]
    elif is_fused(query):
        mixed = _FusedMix.apply(*arguments)
    else:  # The scores are large to keep and cheap to compute again.
        mixed = checkpoint(_mix, *arguments, use_reentrant=False, preserve_rng_state=False)[0]
    return mixed.reshape(query.shape).transpose(1, 2), None


def is_fused(tensor: Tensor) -> bool:
    """Whether scores are never held whole. PyTorch's CPU kernel gives its denominators, which its public one hides."""
    return tensor.is_cpu and not torch.is_autocast_enabled("cpu")


def _mix(
    queries: Tensor, keys: Tensor, values: Tensor, prefix_keys: Tensor, prefix_values: Tensor, at: Layout, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Attention's result, and the log of the denominator of each of its two parts."""
    private, private_total = _read(queries, keys, values, at.row_bias, scale)
    seated, seated_total = _read(at.seated(queries), prefix_keys, prefix_values, at.prefix_bias, scale)
    shared, shared_total = at.unseated(seated), at.unseated(seated_total)
    mixed = torch.lerp(private, shared, (shared_total - private_total).sigmoid()[..., None])
    return mixed, private_total, shared_total


def _read(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Attention's result, and the log of its softmax's denominator."""
    if is_fused(queries):
        return _FORWARD(queries, keys, values, attn_mask=bias, scale=scale)
    with torch.autocast(queries.device.type, enabled=False):  # bf16 would round a large score by whole units.
        scores = torch.add(bias, _in_fp32(queries, keys.mT), alpha=scale)
    return (scores.softmax(-1) @ values).float(), scores.logsumexp(-1)


def _in_fp32(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`. A GPU can give that from the decoder's bf16 keys with no fp32 copy of them."""
    if right.is_cuda and right.dtype == torch.bfloat16 and not torch.is_grad_enabled():
        return torch.bmm(left.bfloat16().flatten(0, 1), right.flatten(0, 1), torch.float32).unflatten(0, left.shape[:2])
    return left.float() @ right.float()


class _FusedMix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        mixed, *totals = _mix(*arguments)
        ctx.save_for_backward(*arguments[:5], mixed, torch.logaddexp(*totals))
        ctx.layout, ctx.scale = arguments[5:]
        return mixed

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # Given the whole softmax's result and denominator, the usual backward pass is exact for any part of the keys.
        queries, keys, values, *prefix, mixed, total = ctx.saved_tensors
        at, upstream = ctx.layout, grads[0].contiguous()
        inputs = upstream, queries, keys, values, mixed, total
        d_queries, *d_private = _BACKWARD(*inputs, 0.0, False, attn_mask=at.row_bias, scale=ctx.scale)
        # An empty seat gets a denominator so large that it attends to nothing.
        empty = at.seats[at.rows] != torch.arange(len(at.rows))
        empty = empty.view(*prefix[0].shape[:2], -1).repeat_interleave(total.shape[2], 2)
        totals = at.seated(total).masked_fill(empty, 1e30)
        inputs = at.seated(upstream), at.seated(queries), *prefix, at.seated(mixed), totals
        d_seated, *d_prefix = _BACKWARD(*inputs, 0.0, False, attn_mask=at.prefix_bias, scale=ctx.scale)
        return d_queries + at.unseated(d_seated), *d_private, *d_prefix, None, None


AttentionInterface.register(NAME, attend)
