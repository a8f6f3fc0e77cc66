"""flash-attention for rows that share prompts. The plain twin is the model's own attention under a mask.

transformers' own use of it asks the device where the padding is, in every layer. That makes the host wait, and cannot
be recorded in a CUDA graph. Here the layout is worked out once a pass, in shapes that are known beforehand.

More shapes:  H  query heads     K  key heads     E  a head's size     M  sequences
"""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface
from transformers.modeling_flash_attention_utils import lazy_import_flash_attention

from grpo_kernels.attention import can_share_keys, implementation
from grpo_kernels.gpu import to_device

NAME = "grpo_flash"
Piece = tuple[list[int], int]  # The places of a sequence's keys, and how many of the last are also its queries


def offered(capability: tuple[int, int]) -> list[str]:
    """transformers' names for the builds that may serve this card, the best first. Those with a slash are the Hub's."""
    # The Hub's are named outright, as transformers would fall back to vLLM's build, which is made for inference.
    builds = [
        ("flash_attention_3", "flash_attn_interface", capability[0] == 9),
        ("flash_attention_2", "flash_attn", capability[0] >= 8),
        ("kernels-community/flash-attn3", "kernels", capability[0] == 9),
        ("kernels-community/flash-attn2", "kernels", capability[0] >= 8),
    ]
    return [name for name, package, suits in builds if suits and find_spec(package)]


def is_on(config: Any) -> bool:
    """Whether this module serves the model. Others that have flash-attention call it in transformers' way."""
    return "flash" in config._attn_implementation and can_share_keys(config)


class Spans(NamedTuple):
    """A pass's queries, cut into sequences. Each sequence's keys end with its own, and may begin with a prompt's."""

    keys: Tensor  # [N], the places among all keys of each sequence's, one sequence after another
    query_bounds: Tensor  # [M + 1]
    key_bounds: Tensor  # [M + 1]
    most_queries: int
    most_keys: int

    @classmethod
    def of_rows(cls, mask: Tensor, length: int, places: Tensor | None = None) -> "Spans":
        """For rows whose last `length` tokens are the queries, with any padding before those that are real.

        `mask` [B, S + T] is false on padding, and `places` [B, S + T] says where each token's key is. A row is two
        sequences, its padding and its real tokens, so that no shape depends on how much padding there is.
        """
        if places is None:
            places = torch.arange(mask.numel(), device=mask.device).view_as(mask)
        padding_first = mask.to(torch.uint8).argsort(dim=1, stable=True)
        keys = places.gather(1, padding_first).flatten()
        # Told of at most one query, version 2 takes every sequence to have exactly one.
        return cls(keys, _bounds(mask[:, -length:]), _bounds(mask), max(length, 2), mask.shape[1])

    @classmethod
    def of_pieces(cls, pieces: Sequence[Piece], device: torch.device) -> "Spans":
        """For one row without padding, whose queries are those of each piece in turn."""
        keys = [place for places, _ in pieces for place in places]
        query_counts, key_counts = [queries for _, queries in pieces], [len(places) for places, _ in pieces]
        bounds = to_device([[0, *accumulate(counts)] for counts in (query_counts, key_counts)], device).int()
        return cls(to_device(keys, device), bounds[0], bounds[1], max(2, *query_counts), max(key_counts))


def _bounds(mask: Tensor) -> Tensor:
    real = mask.sum(1)  # [B]
    lengths = torch.stack([mask.shape[1] - real, real], dim=1).flatten()  # [2 B]
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()


class AfterPrefixes(NamedTuple):
    """One attention layer's cache. It gives the prefixes' keys and then the rows' own, as a single row."""

    keys: Tensor  # [P, K, S, E]
    values: Tensor  # [P, K, S, E]

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        def joined(prefixes: Tensor, rows: Tensor) -> Tensor:
            return torch.cat([_by_token(prefixes), _by_token(rows)]).transpose(0, 1)[None]  # [1, K, N, E]

        return joined(self.keys, keys), joined(self.values, values)


def read(model: Any, spans: Spans, **inputs: Any) -> Tensor:
    """The last hidden states [B, T, D]."""
    (_, kernel, *_), _ = lazy_import_flash_attention(model.config._attn_implementation)
    with implementation(model.config, NAME):
        return model.base_model(**inputs, spans=spans, kernel=kernel).last_hidden_state


def attend(
    _: Any, query: Tensor, key: Tensor, value: Tensor, *__: Any, scaling: float, spans: Spans, kernel: Any, **___: Any
) -> tuple[Tensor, None]:
    """From `query` [B, H, T, E] to [B, T, H, E]."""
    arguments = kernel, _by_token(query).bfloat16(), _by_token(key), _by_token(value), spans, scaling
    if torch.is_grad_enabled() and len(spans.keys) > len(key) * key.shape[2]:
        # The kernel needs a copy of a prompt's keys for each row. It is made again for the backward pass, and not kept.
        mixed = checkpoint(_attend, *arguments, use_reentrant=False, preserve_rng_state=False)
    else:
        mixed = _attend(*arguments)
    return mixed.unflatten(0, (len(query), -1)), None


def _attend(
    kernel: Callable[..., Any], queries: Tensor, keys: Tensor, values: Tensor, spans: Spans, scale: float
) -> Tensor:
    # Copied in fp32, so that the copies' gradients are not summed in bf16.
    keys, values = (states.float().index_select(0, spans.keys).bfloat16() for states in (keys, values))
    # With more keys than queries, `causal` lines up the last of each. Only these arguments are alike in all builds.
    mixed = kernel(
        queries,
        keys,
        values,
        cu_seqlens_q=spans.query_bounds,
        cu_seqlens_k=spans.key_bounds,
        max_seqlen_q=spans.most_queries,
        max_seqlen_k=spans.most_keys,
        softmax_scale=scale,
        causal=True,
    )
    return mixed[0] if isinstance(mixed, tuple) else mixed  # Some builds of version 3 add the softmax's denominators.


def _by_token(states: Tensor) -> Tensor:  # [B, K, T, E] -> [B * T, K, E]
    return states.transpose(1, 2).flatten(0, 1)


AttentionInterface.register(NAME, attend)
