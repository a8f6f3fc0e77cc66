"""Linear layers for a CPU, on fp32 weights. The plain twin is `torch.nn.functional.linear`.

Two things make them quicker. Each product is handed to MKL or oneDNN in the form that suits its shape and the
processor. And a weight's gradient is added straight into `.grad`, where autograd would first build one as large as the
model for every pass. With `bf16`, each product's factors are also rounded, as they are on a GPU.
"""

from typing import Any

import torch
from torch import Tensor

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


def suits(inputs: Tensor, weight: Tensor) -> bool:
    fp32 = inputs.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return inputs.is_cpu and fp32 and weight.numel() >= MIN_WEIGHTS


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, bf16: bool = False) -> Tensor:
    if not suits(inputs, weight):
        return torch.nn.functional.linear(inputs, weight, bias)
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
        padded = torch.nn.functional.pad(rows, (0, 0, 0, spare)) if spare else rows
        outputs = (weight @ padded.T).T[: len(rows)].contiguous()
    else:
        outputs = rows @ weight.T
    return outputs.view(*inputs.shape[:-1], -1)


def weight_gradient(weight: Tensor, d_outputs: Tensor, inputs: Tensor, bf16: bool = False) -> Tensor | None:
    """What a backward pass should return for `weight`: None if it could be added to a `.grad` that is there."""
    d_rows, rows = d_outputs.reshape(-1, weight.shape[0]), inputs.reshape(-1, weight.shape[1])
    if not weight.is_leaf or weight.grad is None or weight.dtype != rows.dtype:
        return d_rows.T @ rows
    if bf16 and len(rows) > THIN:
        weight.grad += _rounded(d_rows).T @ _rounded(rows)
    elif SLOW_MKL and len(rows) > THIN and weight.nbytes < LARGEST_KEPT:
        d_columns = d_rows.T[None].contiguous()[0]  # With a third dimension, torch transposes on all its threads.
        weight.grad += _onednn(d_columns, rows.contiguous().T)
    else:
        weight.grad.addmm_(d_rows.T, rows)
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
