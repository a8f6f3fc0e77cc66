"""A decoding step for Llama's kind of model on a CPU. The plain twin is the model's own pass, in `lines`.

With a few rows, a product spends most of its time on being set up, and on rearranging its weights. So projections that
read the same input are joined, which leaves four products in a layer instead of seven, and their weights are arranged
once. That is a copy of the weights, which lasts only while the gradients have no use for the room.

More shapes:  H  query heads     K  key heads     E  a head's size
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from grpo_kernels.attention import attend, can_share_keys
from grpo_kernels.layers import inverse_rms
from grpo_kernels.lines import StaticLines
from grpo_kernels.prefix import Prefix

_MODELS = {"llama", "qwen2", "qwen3"}
_USUAL_ROWS = 16  # oneDNN arranges the weights for this many.


def can_join(model: Any) -> bool:
    """Only if its layers are transformers' own, with no adapter or hook, and have gradients to make room."""
    config, x86 = model.config, torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not (x86 and torch.backends.mkldnn.is_available() and config.model_type in _MODELS and can_share_keys(config)):
        return False
    body = model.base_model
    are_stock = all(map(_is_stock, [body, *body.layers.modules()]))
    return are_stock and config.hidden_act == "silu" and all(own.requires_grad for own in body.layers.parameters())


def _is_stock(module: nn.Module) -> bool:
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    return type(module).__module__.startswith(("torch.nn.modules.", "transformers.")) and not has_hooks


class Joined:
    """Linear layers with one input, as one whose outputs are theirs side by side."""

    def __init__(self, dtype: torch.dtype, *layers: nn.Linear) -> None:
        weights = [layer.weight.to(dtype) for layer in layers]
        weight = torch.cat(weights) if weights[1:] else weights[0]
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
        self._bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers]).to(dtype)

    def __call__(self, rows: Tensor) -> Tensor:
        rows = rows.to(self._weight.dtype)
        return torch.ops.mkldnn._linear_pointwise.default(rows, self._weight, self._bias, "none", [], "").float()


class Layer(NamedTuple):
    original: Any
    queries_keys_values: Joined
    output: Joined
    gate_up: Joined
    down: Joined

    @classmethod
    def of(cls, layer: Any, dtype: torch.dtype) -> "Layer":
        attention, mlp = layer.self_attn, layer.mlp
        return cls(
            layer,
            Joined(dtype, attention.q_proj, attention.k_proj, attention.v_proj),
            Joined(dtype, attention.o_proj),
            Joined(dtype, mlp.gate_proj, mlp.up_proj),
            Joined(dtype, mlp.down_proj),
        )


class JoinedLines(StaticLines):
    """Reads the weights at its first start, so it must not outlive an update."""

    def __init__(self, bf16: bool = False) -> None:
        super().__init__()
        self._dtype, self._layers = torch.bfloat16 if bf16 else torch.float32, list[Layer]()

    def start(self, model: Any, prefix: Prefix, widths: Sequence[int], length: int) -> None:
        super().start(model, prefix, widths, length)
        if length > 1 and not self._layers:
            self._layers = [Layer.of(layer, self._dtype) for layer in model.base_model.layers]

    def _read(self, model: Any, tokens: Tensor, positions: Tensor) -> Tensor:
        body, config = model.base_model, model.config
        heads, key_heads = config.num_attention_heads, config.num_key_value_heads
        hidden = body.embed_tokens(tokens)[:, 0]  # [B, D]
        cos, sin = (own[:, None] for own in body.rotary_emb(hidden, positions))  # [B, 1, 1, E]
        half = sin.shape[-1] // 2
        sin = torch.cat([-sin[..., :half], sin[..., half:]], dim=-1)  # With the sign here, a rotation is a roll.
        for layer, cache in zip(self._layers, self._cache.layers, strict=True):
            original, attention = layer.original, layer.original.self_attn
            projected = layer.queries_keys_values(_normed(hidden, original.input_layernorm))
            projected = projected.view(len(hidden), -1, 1, 2 * half)  # [B, H + 2K, 1, E]
            turned, values = projected[:, :-key_heads], projected[:, -key_heads:]  # Queries and keys turn by position.
            if config.model_type == "qwen3":
                turned = torch.cat([attention.q_norm(turned[:, :heads]), attention.k_norm(turned[:, heads:])], dim=1)
            turned = (turned * cos).addcmul_(turned.roll(half, -1), sin)
            cache.update(turned[:, heads:], values)
            mixed, _ = attend(attention, turned[:, :heads], cache, scaling=attention.scaling)  # [B, 1, H, E]
            hidden = layer.output(mixed.flatten(1)).add_(hidden)
            gate, up = layer.gate_up(_normed(hidden, original.post_attention_layernorm)).chunk(2, dim=1)
            hidden = layer.down(nn.functional.silu(gate).mul_(up)).add_(hidden)
        return body.norm(hidden)[:, None]


def _normed(hidden: Tensor, norm: Any) -> Tensor:
    return (hidden * inverse_rms(hidden, norm.variance_epsilon)).mul_(norm.weight)
