"""Text that the model has read, held as a cache, so that many continuations can start from it.

The cache is transformers' own, changed just enough that it can be forked, with gradients flowing back through the fork.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer
from transformers.modeling_layers import GradientCheckpointingLayer

from grpo_kernels.attention import NAME, Branches, Layout, can_share_keys, implementation, is_fused, seat
from grpo_kernels.gpu import flash, to_device

Ids = Sequence[int]

# A shorter common opening saves less than the extra pass over the weights costs.
MIN_SHARED_OPENING = 16
MAX_SHARED_BRANCH = 64  # Tokens
MAX_PADDED = 1.5  # Each turn adds padding to a cache. At this many times its longest row, it is read afresh.

# Recurrent models known to pass gradients through their initial and final state. Another might detach it silently.
_RECURRENT_MODELS = {"qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"}
# Models known to locate a token by its position id alone, never by its place in the cache.
_GAP_TOLERANT_MODELS = {"gpt2", "llama", "qwen2", "qwen3", "smollm3"}


@dataclass(frozen=True)
class Prefix:
    cache: Any
    mask: Tensor  # [B, S], false on padding

    def fork(self, rows: Sequence[int]) -> "Prefix":
        """Row i of the result continues row `rows[i]`; a row may be repeated or left out."""
        index = to_device(rows, self.mask.device)
        return Prefix(fork(self.cache, index), self.mask[index])

    def extend(self, model: Any, ids: Tensor, mask: Tensor) -> tuple[Tensor, "Prefix"]:
        """Read `ids` [B, T]; return their hidden states [B, T, D] and the longer prefix. This one is used up.

        With `flash`, any padding must be on the left.
        """
        mask = torch.cat([self.mask, mask], dim=1)  # [B, S + T]
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]  # [B, T]
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions, "cache": self.cache}
        if flash.is_on(model.config):
            hidden = flash.read(model, flash.Spans.of_rows(mask, ids.shape[1]), **inputs, use_cache=True)
        else:
            hidden = model.base_model(**inputs, use_cache=True).last_hidden_state
        return hidden, Prefix(self.cache, mask)

    def branch(self, model: Any, parents: Sequence[int], ids: Tensor, mask: Tensor) -> Tensor:
        """`fork(parents).extend(...)`'s hidden states for `ids` padded on the right, without copying any keys."""
        length, device = ids.shape[1], ids.device
        # Beside long rows a copy costs little, and lets them use the model's own attention if that alone is fused.
        long = length > min(self.mask.shape[1], MAX_SHARED_BRANCH)
        if (long and not is_fused(ids) and not flash.is_on(model.config)) or not can_share_keys(model.config):
            return self.fork(parents).extend(model, ids, mask)[0]
        index, seats, rows = (to_device(ints, device) for ints in (parents, *seat(parents, len(self.mask))))
        return self.share(model, index, seats, rows, ids, mask)

    def share(self, model: Any, parents: Tensor, seats: Tensor, rows: Tensor, ids: Tensor, mask: Tensor) -> Tensor:
        """`branch` for rows that have been seated. It never waits for a value from the device."""
        positions = self.mask.sum(1)[parents, None] + (mask.cumsum(1) - 1)  # [B, T]
        inputs = {"input_ids": ids, "position_ids": positions, "use_cache": True}
        if flash.is_on(model.config):
            cache = self._shared_cache(parents, flash.AfterPrefixes)
            return flash.read(model, self._spans(parents, ids), **inputs, cache=cache)
        causal = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool, device=ids.device).tril()
        cache = self._shared_cache(parents, partial(Branches, Layout.of(model.config, seats, rows, self.mask, causal)))
        with implementation(model.config, NAME):
            return model.base_model(**inputs, cache=cache).last_hidden_state

    def _shared_cache(self, parents: Tensor, layer_of: Callable[[Tensor, Tensor], Any]) -> Any:
        """Keys and values stay with the prefixes. Only a recurrent state is copied to each row."""
        cache = fork(self.cache)
        for number, layer in enumerate(cache.layers):
            if isinstance(layer, DynamicLayer):
                cache.layers[number] = layer_of(layer.keys, layer.values)
            else:
                layer.reorder_cache(parents)
        return cache

    def _spans(self, parents: Tensor, ids: Tensor) -> flash.Spans:
        """No token sees what follows it, so the padding on the right of `ids` can count as real."""
        numbers = torch.arange(self.mask.numel() + ids.numel(), device=ids.device)
        in_prefixes, in_rows = numbers.split([self.mask.numel(), ids.numel()])
        places = torch.cat([in_prefixes.view_as(self.mask)[parents], in_rows.view_as(ids)], dim=1)  # [B, S + T]
        mask = torch.nn.functional.pad(self.mask[parents], (0, ids.shape[1]), value=True)  # [B, S + T]
        return flash.Spans.of_rows(mask, ids.shape[1], places)


def prefill(model: Any, rows: Sequence[Ids], keep: int = 1) -> tuple[Tensor, Prefix]:
    """Read each row, padded on the left; return the hidden states of the last `keep` tokens [B, keep, D]."""
    cache, device = new_cache(model.config, model.device), model.device
    shared = min(common_length(rows), min(map(len, rows)) - keep)
    if len(rows) > 1 and shared >= MIN_SHARED_OPENING and tolerates_gaps(model.config, cache):
        # The opening that all rows have (a system prompt, instructions) is read once.
        empty = Prefix(cache, torch.ones(1, 0, dtype=torch.bool, device=device))
        prefix = empty.extend(model, *pad([rows[0][:shared]], device))[1].fork([0] * len(rows))
        rows = [row[shared:] for row in rows]
    else:
        prefix = Prefix(cache, torch.ones(len(rows), 0, dtype=torch.bool, device=device))
    hidden, prefix = prefix.extend(model, *pad(rows, device, left=True))
    return hidden[:, -keep:], prefix


class PrefixCache:
    """`prefill` for the turns of episodes: a row that goes on from one of the last call is read only from there.

    It must not outlive an update.
    """

    def __init__(self) -> None:
        self._rows: list[tuple[int, ...]] = []
        self._prefix: Prefix | None = None

    def __call__(self, model: Any, rows: Sequence[Ids]) -> tuple[Tensor, Prefix]:
        hidden, prefix = self._read_on(model, rows) or prefill(model, rows)
        if tolerates_gaps(model.config, prefix.cache):
            self._rows, self._prefix = list(map(tuple, rows)), Prefix(fork(prefix.cache), prefix.mask)
        return hidden[:, -1:], prefix

    def _read_on(self, model: Any, rows: Sequence[Ids]) -> tuple[Tensor, Prefix] | None:
        known, self._prefix = self._prefix, None
        parents = [parent for row in rows if (parent := self._parent(tuple(row))) is not None]
        if known is None or len(parents) < len(rows):
            return None
        rests = [row[len(self._rows[parent]) :] for row, parent in zip(rows, parents, strict=True)]
        if known.mask.shape[1] + max(map(len, rests)) > MAX_PADDED * max(map(len, rows)):
            return None
        return known.fork(parents).extend(model, *pad(rests, model.device, left=True))

    def _parent(self, row: tuple[int, ...]) -> int | None:
        openings = [number for number, old in enumerate(self._rows) if len(old) < len(row) and row[: len(old)] == old]
        return max(openings, key=lambda number: len(self._rows[number]), default=None)


def pad(rows: Sequence[Ids], device: torch.device, left: bool = False, width: int = 2) -> tuple[Tensor, Tensor]:
    """Ids and mask, both [B, T]. T is at least 2: one token would take decoding kernels, which have no backward."""
    width = max(width, *map(len, rows))
    ids = [[0] * (width - len(row)) + list(row) if left else list(row) + [0] * (width - len(row)) for row in rows]
    mask = torch.arange(width) < torch.tensor([len(row) for row in rows])[:, None]
    return to_device(ids, device), to_device(mask.flip(1) if left else mask, device)


def common_length(rows: Sequence[Sequence[object]]) -> int:
    """The length of the longest opening that all rows have."""
    for length, column in enumerate(zip(*rows, strict=False)):
        if len(set(column)) > 1:
            return length
    return min(map(len, rows))


class _RebindingLayer(LinearAttentionLayer):
    """The stock layer overwrites its state in place, and with it a tensor that autograd has saved."""

    def update_conv_state(self, conv_states: Tensor, state_idx: int = 0, **kwargs: Any) -> Tensor:
        if self.is_conv_states_initialized[state_idx]:
            self.conv_states[state_idx] = self.conv_states[state_idx].clone()
        return super().update_conv_state(conv_states, state_idx, **kwargs)

    def update_recurrent_state(self, recurrent_states: Tensor, state_idx: int = 0, **kwargs: Any) -> Tensor:
        self.recurrent_states[state_idx] = recurrent_states
        self.is_recurrent_states_initialized[state_idx] = True
        return recurrent_states


def new_cache(config: Any, device: torch.device | None = None) -> Cache:
    """An empty forkable cache. Raises NotImplementedError for a model with a kind of layer that we cannot fork."""
    cache = DynamicCache(config=config)
    for index, layer in enumerate(cache.layers):
        if type(layer) is LinearAttentionLayer and config.get_text_config().model_type in _RECURRENT_MODELS:
            cache.layers[index] = _RebindingLayer(layer.number_of_states)
            # It would be copied from the host at first use, which a CUDA graph cannot record.
            cache.layers[index].cumulative_length_linear = torch.zeros((), dtype=torch.long, device=device)
        elif type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise NotImplementedError(f"its cache has a {type(layer).__name__}")
    return cache


def tolerates_gaps(config: Any, cache: Cache) -> bool:
    """Whether padding may sit between real tokens. It would shift a sliding window and decay a recurrent state."""
    return config.model_type in _GAP_TOLERANT_MODELS and all(type(layer) is DynamicLayer for layer in cache.layers)


def fork(cache: Cache, rows: Tensor | None = None) -> Cache:
    """A cache of the given rows (all by default; repeats allowed) that can grow without changing the original."""
    forked = copy.copy(cache)
    forked.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in forked.layers:
        if isinstance(layer, _RebindingLayer):
            layer.__dict__ = {name: dict(v) if isinstance(v, dict) else v for name, v in vars(layer).items()}
            layer.cumulative_length_linear = layer.cumulative_length_linear.clone()
    if rows is not None:
        forked.reorder_cache(rows)  # An index_select, so the rows' gradients add up on their common parent.
    return forked


def checkpoint_activations(model: Any) -> None:
    """Recompute each layer in the backward pass. transformers' own switch would drop the cache, and so the prompt."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise NotImplementedError("it has no layers that transformers marks for checkpointing")
    for layer in layers:
        layer.forward = partial(_checkpointed_forward, layer, model.config)


def _checkpointed_forward(layer: torch.nn.Module, config: Any, *args: Any, **kwargs: Any) -> Any:
    def fork_caches(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args = tuple(fork(value) if isinstance(value, Cache) else value for value in args)
        return args, {name: fork(value) if isinstance(value, Cache) else value for name, value in kwargs.items()}

    if not torch.is_grad_enabled():
        return type(layer).forward(layer, *args, **kwargs)
    # The first run extends the real cache. The recomputation must find the cache and attention as that run did.
    first_run, as_found, attention = [(args, kwargs)], fork_caches(args, kwargs), config._attn_implementation

    def run(_: Tensor) -> Any:
        run_args, run_kwargs = first_run.pop() if first_run else fork_caches(*as_found)
        with implementation(config, attention):
            return type(layer).forward(layer, *run_args, **run_kwargs)

    # The hidden states tell `checkpoint` which device's autocast to restore.
    return checkpoint(run, args[0] if args else kwargs["hidden_states"], use_reentrant=False)
