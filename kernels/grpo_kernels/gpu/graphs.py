"""CUDA graphs: kernels that Python launched one by one, recorded once and then replayed by a single call.

A replay reads and writes the very addresses that were recorded, and runs none of the Python, hooks included.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def can_record(model: Any) -> bool:
    return bool(model.device.type == "cuda")


def has_hooks(model: Any) -> bool:
    """A replay would pass them over."""
    on_layers = (layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks for layer in model.modules())
    on_weights = (weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in model.parameters())
    return any(on_layers) or any(on_weights)


def addresses(model: Any) -> list[int]:
    """If these change, the graphs that were recorded on the model are void."""
    return [weight.data_ptr() for weight in model.parameters()]


class Tape:
    """Graphs that share their working memory, so that each replay spoils what the last one left. Drop all at once."""

    def __init__(self) -> None:
        # A stream of its own, as cuBLAS keeps a workspace for each, which goes when that stream's graphs do.
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self.last_inputs: Sequence[Tensor] | None = None  # Whose activations are in that memory

    @contextmanager
    def recording(self) -> Iterator[torch.cuda.CUDAGraph]:
        """Nothing in the block is executed, so kernels must have been compiled and tuned by an earlier run."""
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # Freeing an old graph would spoil this one.
        torch.clear_autocast_cache()  # Each replay must cast the weights afresh, as an update may have come between.
        try:
            # The stream is set twice, as `graph` does not restore it after a failure. A judge has its own thread.
            with torch.cuda.stream(self._stream), torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                yield graph
        finally:
            torch.clear_autocast_cache()
            if collects:
                gc.enable()


class Replay:
    """`function(model, *inputs)` for inputs of these shapes. Without gradients, the result lasts to the next replay.

    With them, the result is one tensor, whose backward pass is a graph too and adds to each weight's `.grad`.
    """

    def __init__(self, tape: Tape, function: Callable[..., Any], model: Any, inputs: Sequence[Tensor]) -> None:
        self._tape, self._inputs, call = tape, [tensor.clone() for tensor in inputs], _Call(function, model)
        self._learns = torch.is_grad_enabled()
        warmed_up = call.on_fresh_leaves(self._inputs)
        if self._learns:
            self._upstream = torch.zeros_like(warmed_up)  # Zeros leave the gradients as they are.
            _backward(warmed_up, self._upstream)
        del warmed_up
        with tape.recording() as self._forward_graph:
            self._output = call.on_fresh_leaves(self._inputs)
        if self._learns:
            with tape.recording() as self._backward_graph:
                _backward(self._output, self._upstream)
            self._output = self._output.detach()

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        if self._learns:
            return _Replayed.apply(torch.empty(0, requires_grad=True), self, inputs)
        return self.forward(inputs)

    def forward(self, inputs: Sequence[Tensor]) -> Any:
        for buffer, tensor in zip(self._inputs, inputs, strict=True):
            buffer.copy_(tensor)
        self._forward_graph.replay()
        self._tape.last_inputs = inputs
        return self._output

    def backward(self, inputs: Sequence[Tensor], upstream: Tensor) -> None:
        if self._tape.last_inputs is not inputs:  # A loss of the user's may score twice before it goes back once.
            self.forward(inputs)
        self._upstream.copy_(upstream)
        self._backward_graph.replay()
        self._tape.last_inputs = None


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, replay: Replay, inputs: Sequence[Tensor]) -> Tensor:
        ctx.replay, ctx.inputs = replay, inputs
        return replay.forward(inputs).clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, None, None]:
        ctx.replay.backward(ctx.inputs, grads[0])
        return None, None, None


class _Call(nn.Module):
    def __init__(self, function: Callable[..., Any], model: Any) -> None:
        super().__init__()
        self.function, self.model = function, model

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(self.model, *inputs)

    def on_fresh_leaves(self, inputs: Sequence[Tensor]) -> Any:
        """Autograd ties a weight to the stream that it was last used on, which a recording may not wait for."""
        leaves = {}
        for name, weight in self.named_parameters():
            if weight.requires_grad:
                leaves[name] = weight.detach().requires_grad_()
                leaves[name].grad = weight.grad
        return torch.func.functional_call(self, leaves, tuple(inputs))


def _backward(output: Tensor, upstream: Tensor) -> None:
    with torch.autocast(output.device.type, enabled=False):
        output.backward(upstream)
