"""The output head: from hidden states to the log-probabilities of chosen tokens, a chunk of tokens at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grpo_kernels.linear import linear

# Logits held at once. A CPU is quickest on chunks that the allocator can reuse; a GPU wants larger products.
CPU_CHUNK_LOGITS = 2**23
GPU_CHUNK_LOGITS = 2**27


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

    def logits(self, hidden: Tensor) -> Tensor:  # [N, D] -> [N, V]
        logits = linear(hidden, self.weight, self.bias).float()
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits


def plain_token_logprobs(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The log-probability of each target, and the entropy (without gradient) of the distribution it came from."""
    logprobs = torch.log_softmax(_tempered(logits.float(), temperature), dim=-1)  # [N, V]
    with torch.no_grad():
        entropy = -logprobs.exp().mul_(logprobs).nansum(-1)  # [N]; a banned token gives 0 * -inf
    return logprobs.gather(-1, targets[:, None]).squeeze(-1), entropy


def token_logprobs(hidden: Tensor, head: Head, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """`plain_token_logprobs(head.logits(hidden), ...)` without ever holding all [N, V] logits."""
    return _ChunkedLogprobs.apply(hidden, head.weight, head.bias, targets, head.scale, head.softcap, temperature)


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits / temperature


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
        scale: float,
        softcap: float | None,
        temperature: float,
    ) -> tuple[Tensor, Tensor]:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        head = Head(weight, bias, scale, softcap)
        logprobs, entropy = (torch.empty(len(hidden), device=hidden.device) for _ in range(2))  # [N]
        for chunk in _chunks(hidden, weight):
            logits = head.logits(hidden[chunk])
            logprobs[chunk], entropy[chunk] = plain_token_logprobs(logits, targets[chunk], temperature)
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.settings = scale, softcap, temperature
        ctx.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        scale, softcap, temperature = ctx.settings
        head = Head(weight, bias, scale, softcap)
        d_hidden = torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        d_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for chunk in _chunks(hidden, weight):
            logits = head.logits(hidden[chunk])  # [N, V]
            # d log p(target) / d logits = (onehot(target) - p) / temperature
            d_logits = torch.softmax(_tempered(logits, temperature), dim=-1)
            d_logits[torch.arange(len(logits), device=logits.device), targets[chunk]] -= 1
            d_logits *= grads[0][chunk, None] * (-scale / temperature)
            if softcap:
                d_logits *= 1 - (logits / softcap) ** 2
            if d_bias is not None:
                d_bias += d_logits.sum(0)
            d_logits = d_logits.to(weight.dtype)
            d_hidden[chunk] = linear(d_logits, weight.T)
            if d_weight is not None and weight.dtype == torch.float32:
                d_weight.addmm_(d_logits.T, hidden[chunk])
            elif d_weight is not None:
                d_weight += d_logits.T @ hidden[chunk]
        return d_hidden, d_weight, d_bias, None, None, None, None
