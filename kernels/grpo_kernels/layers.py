"""Leaner forward methods for a model's layers on a CPU. Each layer's own method is the plain twin.

Autograd keeps every intermediate result for the backward pass. These keep only what costs a matrix product to compute
again, which is about three fifths as much.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from grpo_kernels.linear import linear, product, suits, weight_gradient

_GATED_MLPS = {"LlamaMLP", "Qwen2MLP", "Qwen3MLP", "Qwen3_5MLP", "SmolLM3MLP"}
_RMS_NORMS = {"LlamaRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "SmolLM3RMSNorm"}


def speed_up_layers(model: Any, bf16: bool = False) -> None:
    """For a model in fp32. Call it once any adapters are in place."""
    for module in model.modules():
        name = type(module).__name__
        if type(module) is nn.Linear:
            module.forward = partial(_linear, module, bf16)  # type: ignore[method-assign]
        elif name in _RMS_NORMS:
            module.forward = partial(_rms_norm, module)
        elif name in _GATED_MLPS and module.config.hidden_act == "silu":
            module.forward = partial(_gated_mlp, module, bf16)
        elif isinstance(module, nn.Embedding):
            module.forward = partial(_embedding, module)  # type: ignore[method-assign]


def _linear(module: nn.Linear, bf16: bool, inputs: Tensor) -> Tensor:
    return linear(inputs, module.weight, module.bias, bf16)


def _embedding(module: nn.Embedding, *args: Any, **kwargs: Any) -> Tensor:
    # A sparse gradient adds a few rows to a `.grad` that is there. With none there, it would become the `.grad`.
    module.sparse = module.weight.grad is not None
    return type(module).forward(module, *args, **kwargs)


def _rms_norm(module: Any, inputs: Tensor) -> Tensor:
    if inputs.dtype != torch.float32:
        return type(module).forward(module, inputs)
    if not torch.is_grad_enabled():
        return (inputs * inverse_rms(inputs, module.variance_epsilon)).mul_(module.weight)
    return _RMSNorm.apply(inputs, module.weight, module.variance_epsilon)


def inverse_rms(inputs: Tensor, epsilon: float) -> Tensor:
    squares = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).square_()
    return squares.div_(inputs.shape[-1]).add_(epsilon).rsqrt_()


def _gated_mlp(module: Any, bf16: bool, inputs: Tensor) -> Tensor:
    down = module.down_proj
    if type(down) is not nn.Linear or down.bias is not None or not suits(inputs, down.weight):
        return type(module).forward(module, inputs)
    gate, up = module.gate_proj(inputs), module.up_proj(inputs)
    if not torch.is_grad_enabled():
        return product(nn.functional.silu(gate, inplace=True).mul_(up), down.weight, bf16)
    return _GatedProduct.apply(gate, up, down.weight, bf16)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = inverse_rms(inputs, epsilon)
        ctx.save_for_backward(inputs, weight, scale)
        return (inputs * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, scale = ctx.saved_tensors
        normed = inputs * scale
        both = grads[0] * normed
        along = (both @ weight)[..., None] / len(weight)  # The part of the gradient that would only rescale a row
        d_inputs = (grads[0] * weight).addcmul_(normed, along, value=-1).mul_(scale)
        return d_inputs, both.reshape(-1, len(weight)).sum(0), None


class _GatedProduct(torch.autograd.Function):
    """(silu(gate) * up) @ weight.T"""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, bf16: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.weight, ctx.bf16 = weight, bf16
        return product(nn.functional.silu(gate).mul_(up), weight, bf16).detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (gate, up), weight = ctx.saved_tensors, ctx.weight
        opened, d_hidden = nn.functional.silu(gate), product(grads[0], weight.T, ctx.bf16)
        d_up = d_hidden * opened
        d_weight = weight_gradient(weight, grads[0], opened.mul_(up), ctx.bf16) if ctx.needs_input_grad[2] else None
        return torch.ops.aten.silu_backward(d_hidden.mul_(up), gate), d_up, d_weight, None
