"""The output head: from hidden states to the log-probabilities of chosen tokens.

It goes through the vocabulary a *chunk* at a time, with all the tokens at once. So each weight is read once a pass,
and its gradient is written once.

More shapes:  C  chunks     W  a chunk's width
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from grpo_kernels.linear import linear, weight_gradient

# Logits held at once. On a CPU they should stay in the cache from pass to pass; a GPU wants few and large products.
CPU_CHUNK_LOGITS = 2**19
GPU_CHUNK_LOGITS = 2**28
MIN_WIDTH = 512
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
    """From the layer's output [N, W], which it uses up, to log-probability, entropy and log-sum-exp, each [N]."""
    logits = _shape_in_place(raw.float(), *shaping)
    chosen = logits.gather(-1, targets[:, None])[:, 0]
    top = logits.clamp_(min=IMPOSSIBLE).amax(-1)  # [N]
    weights = logits.sub_(top[:, None]).exp()
    total, moment = weights.sum(-1), logits.mul_(weights).sum(-1)  # [N]
    return chosen - top - total.log(), total.log() - moment / total, top + total.log()


def logits_gradient(raw: Tensor, targets: Tensor, upstream: Tensor, normalisers: Tensor, *shaping: Any) -> Tensor:
    """d log p(target) / d logits = (onehot(target) - p) / temperature, carried back to `raw`, which it uses up."""
    scale, softcap, temperature = shaping
    logits = _shape_in_place(raw.float(), *shaping)
    slope = 1 - (logits * (temperature / softcap)) ** 2 if softcap else None
    gradient = logits.sub_(normalisers[:, None]).exp_()
    nearest = targets.clamp(0, raw.shape[1] - 1)  # A target may lie in another chunk.
    gradient.scatter_add_(1, nearest[:, None], -(nearest == targets)[:, None].float())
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
    logits = GPU_CHUNK_LOGITS if hidden.is_cuda else CPU_CHUNK_LOGITS
    width = max(MIN_WIDTH, logits // 2 ** (len(hidden) - 1).bit_length())  # A power of two, for the products' sake
    return [slice(start, start + width) for start in range(0, len(weight), width)]


def _raw_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, chunk: slice) -> Tensor:  # [N, W]
    return linear(hidden, weight[chunk], None if bias is None else bias[chunk])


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
        chunks, read = _chunks(hidden, weight), []
        for chunk in chunks:
            raw = _raw_logits(hidden, weight, bias, chunk)
            read += steps[0](raw, (targets - chunk.start).clamp(0, raw.shape[1] - 1), *shaping)
        # Each chunk was read as if it were the whole vocabulary, and p(token) = p(chunk) * p(token | chunk).
        within, entropies, totals = torch.stack(read).unflatten(0, (-1, 3)).unbind(1)  # [C, N]
        of_chunks, normalisers = totals.log_softmax(0), totals.logsumexp(0)
        logprobs = (of_chunks + within).gather(0, targets[None] // chunks[0].stop)[0]
        entropy = (of_chunks.exp() * (entropies - of_chunks)).sum(0)
        ctx.save_for_backward(hidden, weight, bias, targets, normalisers, entropy)
        ctx.set_materialize_grads(False)  # Most losses never use the entropy, whose gradient then costs nothing.
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, normalisers, entropy = ctx.saved_tensors
        d_logprobs, d_entropy = torch.zeros_like(entropy) if grads[0] is None else grads[0], grads[1]
        d_hidden, d_weights, d_biases = torch.zeros_like(hidden, dtype=torch.float32), [], []
        for chunk in _chunks(hidden, weight):
            raw = _raw_logits(hidden, weight, bias, chunk)
            more = None if d_entropy is None else entropy_gradient(raw, d_entropy, entropy, normalisers, *ctx.shaping)
            d_raw = ctx.gradient(raw, targets - chunk.start, d_logprobs, normalisers, *ctx.shaping)
            if more is not None:
                d_raw += more
            d_hidden += linear(d_raw, weight[chunk].T)
            if ctx.needs_input_grad[1] and (part := weight_gradient(ctx.weight, d_raw, hidden, part=chunk)) is not None:
                d_weights.append(part)
            if ctx.needs_input_grad[2]:
                d_biases.append(d_raw.sum(0, dtype=torch.float32))
        d_weight, d_bias = (torch.cat(parts) if parts else None for parts in (d_weights, d_biases))
        return d_hidden, d_weight, d_bias, None, None, None
