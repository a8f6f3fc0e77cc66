"""Linear layers on an x86 CPU through oneDNN. The plain twin is `torch.nn.functional.linear`.

PyTorch sends fp32 products to MKL, which is slower than oneDNN on the thin matrices of decoding and of the output head.
Both compute in fp32.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

AVAILABLE = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
# Below this many weights, oneDNN's set-up costs more than it saves.
MIN_WEIGHTS = 2**16


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    suited = AVAILABLE and inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32
    if not suited or weight.numel() < MIN_WEIGHTS or torch.is_autocast_enabled("cpu"):
        return torch.nn.functional.linear(inputs, weight, bias)
    return _Linear.apply(inputs, weight, bias)


def speed_up_linear_layers(model: torch.nn.Module) -> None:
    for module in model.modules():
        if type(module) is torch.nn.Linear and module.weight.is_cpu:
            module.forward = partial(_forward, module)  # type: ignore[method-assign]


def _forward(module: torch.nn.Linear, inputs: Tensor) -> Tensor:
    return linear(inputs, module.weight, module.bias)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), rows = ctx.saved_tensors, grads[0].reshape(-1, grads[0].shape[-1])
        return (
            _product(grads[0], weight.T, None) if ctx.needs_input_grad[0] else None,
            rows.T @ inputs.reshape(len(rows), -1) if ctx.needs_input_grad[1] else None,
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )
