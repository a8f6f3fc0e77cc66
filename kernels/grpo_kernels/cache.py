"""A transformers cache that can be forked, with gradients flowing back through the fork."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer
from transformers.modeling_layers import GradientCheckpointingLayer

from grpo_kernels.attention import implementation

# Recurrent models known to pass gradients through their initial and final state. Another might detach it silently.
_RECURRENT_MODELS = {"qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"}
# Models known to locate a token by its position id alone, never by its place in the cache.
_GAP_TOLERANT_MODELS = {"gpt2", "llama", "qwen2", "qwen3", "smollm3"}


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


def recurrent_layer(conv_state: Tensor, recurrent_state: Tensor) -> LinearAttentionLayer:
    """A stock layer, which updates these two tensors in place."""
    layer = LinearAttentionLayer()
    layer.conv_states[0], layer.recurrent_states[0] = conv_state, recurrent_state
    layer.is_conv_states_initialized[0] = layer.is_recurrent_states_initialized[0] = layer.has_previous_state[0] = True
    layer.conv_kernel_size[0] = conv_state.shape[-1]
    return layer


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
