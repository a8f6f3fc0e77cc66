"""Weights that are held in fewer bits than fp32. The plain twin is the fp32 model under autocast.

Under autocast, a product rounds its weight to bf16 anyway, so only the update needs the other 16 bits. Frozen weights
can therefore stay in 16 or 4 bits, and the decoder can read a bf16 copy of those that are trained.
"""

from collections.abc import Iterator
from contextlib import contextmanager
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
    """bitsandbytes computes in one precision whatever autocast says, which would leave the trial no fp32 result."""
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


class Casts:
    """A bf16 copy of each linear layer's weight, at a fixed address. Autocast in a graph would cast at every token."""

    def __init__(self) -> None:
        self.lasts = False  # Whether one cast serves call after call, as it may between two updates
        self._copies: list[Tensor] = []
        self._cast_from: list[tuple[int, int]] = []  # Each weight's address and version

    def expire(self) -> None:
        self.lasts, self._cast_from = False, []

    @contextmanager
    def in_place_of_weights(self, model: Any) -> Iterator[None]:
        """For passes under autocast and without gradients."""
        layers: list[Any] = [layer for layer in model.modules() if _is_linear_in_fp32(layer)]
        weights = [layer.weight for layer in layers]
        self._refresh(weights)
        try:
            for layer, copy in zip(layers, self._copies, strict=True):
                layer._parameters["weight"] = copy
            yield
        finally:
            for layer, weight in zip(layers, weights, strict=True):
                layer._parameters["weight"] = weight

    @torch.inference_mode(False)
    @torch.no_grad()
    def _refresh(self, weights: list[Tensor]) -> None:
        if [weight.shape for weight in weights] != [copy.shape for copy in self._copies]:
            self._copies = [torch.empty_like(weight, dtype=torch.bfloat16) for weight in weights]
        present = [(weight.data_ptr(), weight._version) for weight in weights]
        if weights and present != self._cast_from:
            torch._foreach_copy_(self._copies, weights)
        self._cast_from = present if self.lasts else []  # A write through `.data` leaves the version as it was.


def _is_linear_in_fp32(layer: nn.Module) -> bool:
    weight = layer._parameters.get("weight")  # Pruning, for one, computes it in a hook.
    return type(layer) is nn.Linear and weight is not None and weight.dtype == torch.float32
