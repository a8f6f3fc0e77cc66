"""The weights in bf16, for decoding. The plain twin is autocast, which in a CUDA graph casts them at every token."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class Casts:
    """A copy of each linear layer's weight, at an address that a graph can count on."""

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
