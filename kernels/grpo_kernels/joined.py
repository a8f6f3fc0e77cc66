"""A quicker decoding step for Llama's kind of model on a CPU. The plain twin is `lines.ForkedLines`.

With a few rows, a product spends most of its time on being set up, and on rearranging its weights. So projections that
read the same input are joined, which leaves four products in a layer instead of seven, and their weights are arranged
once. Reading those also empties the processor's caches, which makes every small operation between them slow, so the
step has as few as it can.

More shapes:  H  query heads     K  key heads     E  a head's size
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from grpo_kernels.attention import attend, can_share_keys
from grpo_kernels.lines import StaticLines
from grpo_kernels.prefix import Prefix

_JOINABLE_MODELS = {"llama", "qwen2", "qwen3"}
_USUAL_ROWS = 16  # oneDNN arranges the weights for this many.

Function = Callable[[Tensor], Tensor]


class JoinedLines(StaticLines):
    """The same buffers, with its own pass through the layers. It copies the weights, so must not outlive an update."""

    def __init__(self, bf16: bool = False) -> None:
        super().__init__()
        self._dtype, self._layers = torch.bfloat16 if bf16 else torch.float32, list[_Layer]()

    def start(self, model: Any, prefix: Prefix, widths: Sequence[int], length: int) -> None:
        super().start(model, prefix, widths, length)
        if length > 1 and not self._layers:
            self._layers = [_Layer.of(layer, self._dtype) for layer in model.base_model.layers]

    @torch.inference_mode()
    def _read(self, model: Any, tokens: Tensor, positions: Tensor) -> Tensor:
        body, config = model.base_model, model.config
        heads, key_heads = config.num_attention_heads, config.num_key_value_heads
        hidden = body.embed_tokens(tokens)[:, 0]  # [B, D]
        rotation = _rotation(*body.rotary_emb(hidden, positions))  # [B, E, E]
        for layer, cache in zip(self._layers, self._cache.layers, strict=True):
            projected = layer.queries_keys_values(layer.first_norm(hidden)).unflatten(1, (-1, rotation.shape[1]))
            turning, values = projected.split([heads + key_heads, key_heads], dim=1)  # [B, H + K, E] and [B, K, E]
            if config.model_type == "qwen3":
                queries, keys = turning.split([heads, key_heads], dim=1)
                turning = torch.cat([layer.attention.q_norm(queries), layer.attention.k_norm(keys)], dim=1)
            queries, keys = turning.bmm(rotation).split([heads, key_heads], dim=1)
            cache.keys[:, :, -1], cache.values[:, :, -1] = keys, values
            mixed, _ = attend(None, queries[:, :, None], cache, scaling=layer.attention.scaling)  # [B, 1, H, E]
            hidden = layer.output(mixed.flatten(1)).add_(hidden)
            gate, up = layer.gate_up(layer.second_norm(hidden)).chunk(2, dim=1)
            hidden = layer.down(nn.functional.silu(gate).mul_(up)).add_(hidden)
        return body.norm(hidden)[:, None]


def can_join(model: Any) -> bool:
    """Only if its layers are transformers' own, with no adapter or hook, and have gradients to make room."""
    config, x86 = model.config, torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    has_onednn = x86 and torch.backends.mkldnn.is_available()
    if not (has_onednn and config.model_type in _JOINABLE_MODELS and can_share_keys(config)):
        return False
    body = model.base_model
    are_stock = all(map(_is_stock, [body, *body.layers.modules()]))
    are_trained = all(weight.requires_grad for weight in body.layers.parameters())
    return are_stock and are_trained and config.hidden_act == "silu"


def _is_stock(module: nn.Module) -> bool:
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    return type(module).__module__.startswith(("torch.nn.modules.", "transformers.")) and not has_hooks


class _Layer(NamedTuple):
    attention: Any
    first_norm: Function
    queries_keys_values: Function
    output: Function
    second_norm: Function
    gate_up: Function
    down: Function

    @classmethod
    def of(cls, layer: Any, dtype: torch.dtype) -> "_Layer":
        attention, mlp = layer.self_attn, layer.mlp
        return cls(
            attention,
            _norm(layer.input_layernorm),
            _joined(dtype, attention.q_proj, attention.k_proj, attention.v_proj),
            _joined(dtype, attention.o_proj),
            _norm(layer.post_attention_layernorm),
            _joined(dtype, mlp.gate_proj, mlp.up_proj),
            _joined(dtype, mlp.down_proj),
        )


def _norm(module: Any) -> Function:
    weight, epsilon = module.weight, module.variance_epsilon
    return lambda rows: torch.rms_norm(rows, weight.shape, weight, epsilon)


def _joined(dtype: torch.dtype, *layers: nn.Linear) -> Function:
    """Linear layers with one input, as one whose outputs are theirs side by side."""
    weights = [layer.weight.to(dtype) for layer in layers]
    weight = torch.ops.mkldnn._reorder_linear_weight(torch.cat(weights) if weights[1:] else weights[0], _USUAL_ROWS)
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers]).to(dtype)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda rows: multiply(rows.to(dtype), weight, bias, "none", [], "").float()


def _rotation(cos: Tensor, sin: Tensor) -> Tensor:
    """Each row's rotary embedding as a matrix, from [B, 1, E] to [B, E, E]."""
    same = torch.eye(cos.shape[-1])
    first, second = same.chunk(2, dim=1)
    return same * cos + torch.cat([-second, first], dim=1) * sin
