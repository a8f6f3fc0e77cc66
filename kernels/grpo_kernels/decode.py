"""The sampler. Its randomness comes in as one uniform number a token, so batching never changes what is drawn."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from grpo_kernels.gpu import to_device
from grpo_kernels.head import Head
from grpo_kernels.lines import DecodeCache, lines_for
from grpo_kernels.prefix import Ids, Prefix, prefill

BLOCK = 256  # Tokens
# A GPU is idle while the host looks at its tokens. So once no row can part from another, that is done only after this
# many, and what a row writes past its end is dropped. A CPU would only lose by it.
GPU_STRIDE = 4


@dataclass(frozen=True)
class Sampling:
    stop_ids: frozenset[int]
    temperature: float = 1.0
    top_k: int = 0  # 0 is off; 1 is greedy
    top_p: float = 1.0
    min_p: float = 0.0  # As a share of the likeliest token's probability


@dataclass
class Draw:
    """A completion, with its stop token. Log-probabilities are over the whole vocabulary, whatever top-k or top-p."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


# Called with a row's number and its completion, as soon as that row has ended.
OnEnd = Callable[[int, Draw], None] | None
Prefill = Callable[[Any, Sequence[Ids]], tuple[Tensor, Prefix]]


@torch.no_grad()
def plain_decode(
    model: Any, prompts: Sequence[Ids], noise: Tensor, sampling: Sampling, on_end: OnEnd = None
) -> list[Draw]:
    """One completion for each of the B prompts, of at most T tokens, given `noise` [B, T] uniform on [0, 1)."""
    draws = [Draw() for _ in prompts]
    for row, (prompt, draw) in enumerate(zip(prompts, draws, strict=True)):
        for number in noise[row].to(model.device):
            ids = to_device([[*prompt, *draw.ids]], model.device)
            logits = model(input_ids=ids, use_cache=False).logits[:, -1]  # [1, V]
            (written,) = _on_host([pick(logits, to_device([0], model.device), number[None], sampling)])
            if not _goes_on(draw, written, sampling):
                break
        if on_end:
            on_end(row, draw)
    return draws


@torch.no_grad()
def decode(
    model: Any,
    prompts: Sequence[Ids],
    noise: Tensor,
    sampling: Sampling,
    on_end: OnEnd = None,
    memory: DecodeCache | None = None,
    recall: Prefill | None = None,
) -> list[Draw]:
    """`plain_decode` from a cache. Rows share one line of `memory` until their texts part, and leave it as they end."""
    noise, limit = to_device(noise, model.device), noise.shape[1]
    memory = memory or lines_for(model)
    draws = [Draw() for _ in prompts]
    distinct: dict[tuple[int, ...], int] = {}
    line_of = {row: distinct.setdefault(tuple(prompt), len(distinct)) for row, prompt in enumerate(prompts)}
    hidden, prefix = (recall or prefill)(model, list(distinct))
    head = Head.of(model).ready_for(hidden)
    memory.start(model, prefix, list(Counter(line_of.values()).values()), limit)
    del prefix
    position = 0
    while line_of:
        rows, lines = to_device([list(line_of), list(line_of.values())], model.device)  # [B]
        stride = min(GPU_STRIDE, limit - position) if noise.is_cuda and len(hidden) == len(rows) else 1
        picks: list[tuple[Tensor, Tensor]] = []
        for numbers in noise[rows, position : position + stride].T:
            if picks:
                hidden = memory.advance(list(range(len(rows))), picks[-1][0])
            picks.append(pick(head.logits(hidden[:, -1]), lines, numbers, sampling))
        position += stride

        children: dict[tuple[int, int], int] = {}  # (line, token) -> the line that continues it
        for (row, line), written in zip(list(line_of.items()), _on_host(picks), strict=True):
            if _goes_on(draws[row], written, sampling) and position < limit:
                line_of[row] = children.setdefault((line, draws[row].ids[-1]), len(children))
            else:
                del line_of[row]
                if on_end:
                    on_end(row, draws[row])
        if children:
            hidden = memory.advance([line for line, _ in children], [token for _, token in children])
    return draws


def _on_host(picks: list[tuple[Tensor, Tensor]]) -> list[list[tuple[int, float]]]:
    """Each row's tokens with their log-probabilities. This is decoding's only wait for the device."""
    table = torch.stack([part.double() for pair in picks for part in pair], dim=1).tolist()  # [B, 2 T]
    if any(math.isnan(number) for row in table for number in row):
        raise FloatingPointError("the model's logits are not finite, so nothing can be sampled")
    return [list(zip(map(int, row[::2]), row[1::2], strict=True)) for row in table]


def _goes_on(draw: Draw, written: list[tuple[int, float]], sampling: Sampling) -> bool:
    """Adds what was written to the draw, as far as a stop token."""
    for token, logprob in written:
        draw.ids.append(token)
        draw.logprobs.append(logprob)
        if token in sampling.stop_ids:
            return False
    return True


def pick(logits: Tensor, lines: Tensor, noise: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """For each of B rows, the token at quantile `noise` [B] of its line of `logits`, and its log-probability.

    If the logits are not finite, that is NaN, and the token is still one of the vocabulary.
    """
    tempered = logits.float() if sampling.temperature == 1 else logits.float() / sampling.temperature
    weights = probabilities = torch.softmax(tempered, dim=-1)  # [lines, V]
    if 0 < sampling.top_k < weights.shape[1]:
        weights = weights * (tempered >= tempered.topk(sampling.top_k).values[:, -1:])
    if sampling.top_p < 1:
        ranked, order = weights.sort(descending=True)
        needed = ranked.cumsum(-1) - ranked < sampling.top_p * ranked.sum(-1, keepdim=True)
        weights = weights.scatter(-1, order, ranked * needed)
    if sampling.min_p:
        weights = weights * (weights >= sampling.min_p * weights.amax(-1, keepdim=True))
    # First a block of the vocabulary and then a token in it, which spares a running sum over all of it.
    if spare := -weights.shape[1] % BLOCK:
        weights = torch.nn.functional.pad(weights, (0, spare))
    blocks = weights.view(len(weights), -1, BLOCK)
    block, noise = _quantile(blocks.sum(-1)[lines], noise)
    tokens = (block * BLOCK + _quantile(blocks[lines, block], noise)[0]).clamp(max=logits.shape[1] - 1)  # [B]
    return tokens, probabilities[lines, tokens].log()


def _quantile(weights: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of `weights`, the column at that quantile, and how far through the column it lies."""
    ends = weights.cumsum(-1, dtype=torch.float64)  # float32 would round the rare tokens away.
    target = noise.clamp(0, 1 - 1e-12)[:, None] * ends[:, -1:]
    column = torch.searchsorted(ends, target, right=True).clamp(max=weights.shape[1] - 1)
    return column[:, 0], (1 - (ends.gather(1, column) - target) / weights.gather(1, column))[:, 0]
