"""Frozen weights that are held in 16 or 4 bits, in a model that otherwise behaves as one in fp32.

Under autocast, a product rounds its weight to bf16 anyway. Only a weight that is updated needs the other 16 bits.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def keep_narrow(model: Any) -> None:
    """The frozen weights of linear layers and embeddings stay in bf16 if they are in it. All else becomes fp32."""
    for module in model.modules():
        may_stay = can_stay_narrow(module)
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if tensor.dtype == torch.bfloat16 and not (may_stay and name == "weight"):
                tensor.data = tensor.data.float()
        if hasattr(module, "compute_dtype"):  # One of bitsandbytes' 4-bit layers
            module.forward = partial(_four_bit, module)
        elif may_stay and module.weight.dtype == torch.bfloat16:
            module.forward = partial(_linear if type(module) is nn.Linear else _embedding, module)
    model.config.dtype = torch.float32


def can_stay_narrow(module: Any) -> bool:
    """A subclass, or a block of experts, may use its weight in ways that need it to be as wide as its input."""
    return type(module) in (nn.Linear, nn.Embedding) and not module.weight.requires_grad


def _embedding(module: nn.Embedding, ids: Tensor) -> Tensor:
    return nn.Embedding.forward(module, ids).float()  # Every layer adds to this, in its precision.


def _linear(module: nn.Linear, inputs: Tensor) -> Tensor:
    if torch.is_autocast_enabled(inputs.device.type):
        return nn.functional.linear(inputs, module.weight, module.bias)
    outputs = _Widened.apply(inputs, module.weight)
    return outputs if module.bias is None else outputs + module.bias


def _four_bit(module: Any, inputs: Tensor) -> Tensor:
    """bitsandbytes computes in one precision whatever autocast says, which would leave no exact result to try by."""
    from bitsandbytes import matmul_4bit

    dtype = torch.bfloat16 if torch.is_autocast_enabled(inputs.device.type) else torch.float32
    bias = None if module.bias is None else module.bias.to(dtype)
    return matmul_4bit(inputs.to(dtype), module.weight, module.weight.quant_state, bias=bias)


class _Widened(torch.autograd.Function):
    """`inputs @ weight.float().T`. Autograd would keep that copy, and so hold the whole model in fp32 after all."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return inputs @ weight.to(inputs.dtype).T

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return grads[0] @ ctx.saved_tensors[0].to(grads[0].dtype), None
