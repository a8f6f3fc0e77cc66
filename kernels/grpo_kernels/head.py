"""The output head: from hidden states to the log-probabilities of chosen tokens, a chunk of tokens at a time."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from grpo_kernels.linear import linear, weight_gradient

# Logits held at once. A CPU is quickest on chunks that the allocator can reuse; a GPU wants larger products.
CPU_CHUNK_LOGITS = 3 * 2**21
GPU_CHUNK_LOGITS = 2**28
IMPOSSIBLE = -1e30  # In place of a banned token's log-probability, as 0 * -inf is NaN


@dataclass(frozen=True)
class Head:
    """What a model does to its last hidden state: softcap(scale * (hidden @ weight.T + bias))."""

    weight: Tensor  # [V, D]
    bias: Tensor | None = None  # [V]
    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, model: Any) -> "Head":
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        scale = getattr(config, "logit_scale", None) or 1 / (getattr(config, "logits_scaling", None) or 1)
        return cls(layer.weight, layer.bias, scale, getattr(config, "final_logit_softcapping", None))

    def ready_for(self, hidden: Tensor) -> "Head":
        """For many calls of `logits`, each of which would otherwise cast the weight again."""
        return replace(self, weight=self.weight.to(_product_dtype(hidden)))

    def logits(self, hidden: Tensor) -> Tensor:  # [N, D] -> [N, V]
        logits = linear(hidden, self.weight.to(_product_dtype(hidden)), self.bias).float()
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits


def plain_token_logprobs(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The log-probability of each target, and the entropy of the distribution it came from."""
    logprobs = torch.log_softmax(logits.float() / temperature, dim=-1)  # [N, V]
    entropy = -(logprobs.exp() * logprobs.clamp(min=IMPOSSIBLE)).sum(-1)  # [N]
    return logprobs.gather(-1, targets[:, None]).squeeze(-1), entropy


def token_logprobs(
    hidden: Tensor, head: Head, targets: Tensor, temperature: float, triton: bool = False
) -> tuple[Tensor, Tensor]:
    """`plain_token_logprobs(head.logits(hidden), ...)` without ever holding all [N, V] logits."""
    steps = read_logits, logits_gradient
    if triton:
        from grpo_kernels.gpu import triton_head

        steps = triton_head.read_logits, triton_head.logits_gradient
    shaping = head.scale, head.softcap, temperature
    return _ChunkedLogprobs.apply(hidden, head.weight, head.bias, targets, shaping, steps)


def read_logits(raw: Tensor, targets: Tensor, *shaping: Any) -> tuple[Tensor, Tensor, Tensor]:
    """From the layer's output [N, V], which it uses up, to log-probability, entropy and log-sum-exp, each [N]."""
    logits = _shape_in_place(raw.float(), *shaping)
    top = logits.amax(-1, keepdim=True)  # [N, 1]
    chosen = logits.sub_(top).gather(-1, targets[:, None])[:, 0]
    total, moment = torch.empty_like(chosen), torch.empty_like(chosen)  # [N]
    size = len(raw) if raw.is_cuda else 8  # A few rows stay in a CPU's cache from pass to pass.
    for rows in (slice(start, start + size) for start in range(0, len(raw), size)):
        weights = logits[rows].exp()
        total[rows] = weights.sum(-1)
        moment[rows] = weights.mul_(logits[rows]).nansum(-1)
    return chosen - total.log(), total.log() - moment / total, top[:, 0] + total.log()


def logits_gradient(raw: Tensor, targets: Tensor, upstream: Tensor, normalisers: Tensor, *shaping: Any) -> Tensor:
    """d log p(target) / d logits = (onehot(target) - p) / temperature, carried back to `raw`, which it uses up."""
    scale, softcap, temperature = shaping
    logits = _shape_in_place(raw.float(), *shaping)
    slope = 1 - (logits * (temperature / softcap)) ** 2 if softcap else None
    gradient = logits.sub_(normalisers[:, None]).exp_()
    gradient[torch.arange(len(raw), device=raw.device), targets] -= 1
    gradient *= upstream[:, None] * (-scale / temperature)
    return (gradient if slope is None else gradient.mul_(slope)).to(raw.dtype)


def entropy_gradient(raw: Tensor, upstream: Tensor, entropy: Tensor, normalisers: Tensor, *shaping: Any) -> Tensor:
    """d H / d logits = -p (log p + H) / temperature, carried back to `raw`, which it leaves as it is."""
    scale, softcap, temperature = shaping
    logits = _shape_in_place(raw.to(torch.float32, copy=True), *shaping)
    slope = 1 - (logits * (temperature / softcap)) ** 2 if softcap else None
    logprobs = logits.sub_(normalisers[:, None]).clamp_(min=IMPOSSIBLE)
    gradient = logprobs.exp().mul_(logprobs.add_(entropy[:, None])).mul_(upstream[:, None] * (-scale / temperature))
    return (gradient if slope is None else gradient.mul_(slope)).to(raw.dtype)


def _shape_in_place(logits: Tensor, scale: float, softcap: float | None, temperature: float) -> Tensor:
    if softcap:
        return logits.mul_(scale / softcap).tanh_().mul_(softcap / temperature)
    return logits if scale == temperature else logits.mul_(scale / temperature)


def _product_dtype(hidden: Tensor) -> torch.dtype:
    device = hidden.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    size = max(1, (GPU_CHUNK_LOGITS if hidden.is_cuda else CPU_CHUNK_LOGITS) // len(weight))
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


class _ChunkedLogprobs(torch.autograd.Function):
    """Keeps no logits for the backward pass, which computes each chunk's again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,  # [N, D]
        weight: Tensor,  # [V, D]
        bias: Tensor | None,  # [V]
        targets: Tensor,  # [N]
        shaping: tuple[float, float | None, float],
        steps: tuple[Any, Any],
    ) -> tuple[Tensor, Tensor]:
        dtype = _product_dtype(hidden)
        ctx.weight, ctx.shaping, ctx.gradient = weight, shaping, steps[1]
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        read = [steps[0](linear(hidden[c], weight, bias), targets[c], *shaping) for c in _chunks(hidden, weight)]
        logprobs, entropy, normalisers = (torch.cat([chunk[part] for chunk in read]) for part in range(3))  # [N]
        ctx.save_for_backward(hidden, weight, bias, targets, normalisers, entropy)
        ctx.set_materialize_grads(False)  # Most losses never use the entropy, whose gradient then costs nothing.
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, normalisers, entropy = ctx.saved_tensors
        d_logprobs, d_entropy = torch.zeros_like(entropy) if grads[0] is None else grads[0], grads[1]
        d_hidden, d_weight = torch.empty_like(hidden), None
        d_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for chunk in _chunks(hidden, weight):
            raw = linear(hidden[chunk], weight, bias)  # [N, V]
            if d_entropy is not None:
                more = entropy_gradient(raw, d_entropy[chunk], entropy[chunk], normalisers[chunk], *ctx.shaping)
            d_raw = ctx.gradient(raw, targets[chunk], d_logprobs[chunk], normalisers[chunk], *ctx.shaping)
            if d_entropy is not None:
                d_raw += more
            d_hidden[chunk] = linear(d_raw, weight.T)
            if d_bias is not None:
                d_bias += d_raw.sum(0, dtype=torch.float32)
            if ctx.needs_input_grad[1] and (part := weight_gradient(ctx.weight, d_raw, hidden[chunk])) is not None:
                d_weight = part.float() if d_weight is None else d_weight.add_(part)
        return d_hidden, d_weight, d_bias, None, None, None
