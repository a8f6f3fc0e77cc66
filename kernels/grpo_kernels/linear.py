"""Leaner layers for a CPU, on fp32 weights. The plain twin of each is the layer's own `forward`.

Three things make them quicker. Each product is handed to MKL or oneDNN in the form that suits its shape and the
processor. A weight's gradient is added straight into `.grad`, where autograd would first build one as large as the
model for every pass. And of the intermediate results, only those that cost a matrix product are kept for the backward
pass, which is about three fifths as much. With `bf16`, each product's factors are also rounded, as they are on a GPU.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
# On AMD's processors, which alone have SSE4a, MKL leaves AVX-512 unused.
SLOW_MKL = ONEDNN and hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get("sse4a", False)
HAS_BF16 = ONEDNN and torch.cpu._is_avx512_bf16_supported()  # Without these instructions, bf16 is the slower.
# Below this many weights, the set-up costs more than it saves.
MIN_WEIGHTS = 2**16
# Up to this many rows, reading the weights takes longer than multiplying by them.
THIN = 64
LARGEST_KEPT = 2**25  # Bytes. The allocator maps a larger result afresh, which costs more than computing it.

_GATED_MLPS = {"LlamaMLP", "Qwen2MLP", "Qwen3MLP", "Qwen3_5MLP", "SmolLM3MLP"}
_RMS_NORMS = {"LlamaRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "SmolLM3RMSNorm"}


def speed_up_layers(model: Any, bf16: bool = False) -> None:
    """For a model in fp32. Call it once any adapters are in place."""
    torch.empty(LARGEST_KEPT - 2**16, dtype=torch.uint8)  # Once it has freed such a block, glibc keeps them for reuse.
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


def gains_from_bf16(model: Any) -> bool:
    layers = (module for module in model.base_model.modules() if type(module) is nn.Linear)
    return HAS_BF16 and any(layer.weight.is_cpu and layer.weight.numel() >= MIN_WEIGHTS for layer in layers)


def suits(inputs: Tensor, weight: Tensor) -> bool:
    fp32 = inputs.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return inputs.is_cpu and fp32 and weight.numel() >= MIN_WEIGHTS


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, bf16: bool = False) -> Tensor:
    if not suits(inputs, weight):
        return nn.functional.linear(inputs, weight, bias)
    outputs = _Linear.apply(inputs, weight, bf16) if torch.is_grad_enabled() else product(inputs, weight, bf16)
    return outputs if bias is None else outputs + bias


def product(inputs: Tensor, weight: Tensor, bf16: bool = False) -> Tensor:
    """`inputs @ weight.T`, without gradient."""
    rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
    if bf16 and len(rows) > THIN:
        outputs = (_rounded(rows) @ weight.bfloat16().T)[: len(rows)].float()
    elif ONEDNN:
        outputs = _onednn(rows, weight)
    elif len(rows) <= THIN and weight.is_contiguous():
        # This way round, the weights are read straight through. 15 rows would take twice as long as 16.
        spare = -len(rows) % 4 if len(rows) > 6 else 0
        padded = nn.functional.pad(rows, (0, 0, 0, spare)) if spare else rows
        outputs = (weight @ padded.T).T[: len(rows)].contiguous()
    else:
        outputs = rows @ weight.T
    return outputs.view(*inputs.shape[:-1], -1)


def weight_gradient(
    weight: Tensor, d_outputs: Tensor, inputs: Tensor, bf16: bool = False, part: slice = slice(None)
) -> Tensor | None:
    """What a backward pass should return for `weight[part]`: None if it could be added to a `.grad` that is there."""
    d_rows, rows = d_outputs.reshape(-1, d_outputs.shape[-1]), inputs.reshape(-1, inputs.shape[-1])
    if not weight.is_leaf or weight.grad is None or weight.dtype != rows.dtype:
        return d_rows.T @ rows
    gradient = weight.grad[part]
    if bf16 and len(rows) > THIN:
        gradient += _rounded(d_rows).T @ _rounded(rows)
    elif SLOW_MKL and len(rows) > THIN and gradient.nbytes < LARGEST_KEPT:
        d_columns = d_rows.T[None].contiguous()[0]  # With a third dimension, torch transposes on all its threads.
        gradient += _onednn(d_columns, rows.contiguous().T)
    else:
        gradient.addmm_(d_rows.T, rows)
    return None


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`"""
    return torch.ops.mkldnn._linear_pointwise.default(left, right, None, "none", [], "")


def _rounded(rows: Tensor) -> Tensor:
    """In bf16, with rows of zeros up to one of a few counts. oneDNN keeps megabytes for every shape that it meets."""
    spare = -len(rows) % max(1, 2 ** len(rows).bit_length() // 32)
    padded = rows.new_empty(len(rows) + spare, rows.shape[1], dtype=torch.bfloat16)
    padded[: len(rows)], padded[len(rows) :] = rows, 0
    return padded


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bf16: bool) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None)
        ctx.weight, ctx.bf16 = weight, bf16  # Checkpointing would give back a saved weight as a copy, with no `.grad`.
        return product(inputs, weight, bf16).detach()  # No view, so that the caller may change it in place.

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (inputs,) = ctx.saved_tensors
        return (
            product(grads[0], ctx.weight.T, ctx.bf16) if ctx.needs_input_grad[0] else None,
            weight_gradient(ctx.weight, grads[0], inputs, ctx.bf16) if ctx.needs_input_grad[1] else None,
            None,
        )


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
