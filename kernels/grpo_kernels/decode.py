"""The sampler. Its randomness comes in as one uniform number a token, so batching never changes what is drawn."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from grpo_kernels.head import Head
from grpo_kernels.lines import Lines, lines_for
from grpo_kernels.prefix import Ids, Prefix, prefill

BLOCK = 256  # Tokens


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
            ids = torch.tensor([[*prompt, *draw.ids]], device=model.device)
            logits = model(input_ids=ids, use_cache=False).logits[:, -1]  # [1, V]
            (token,), (logprob,) = pick(logits, [0], number[None], sampling)
            draw.ids.append(token)
            draw.logprobs.append(logprob)
            if token in sampling.stop_ids:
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
    memory: Lines | None = None,
    recall: Prefill | None = None,
) -> list[Draw]:
    """`plain_decode` from a cache. Rows share one line of `memory` until their texts part, and leave it as they end."""
    noise = noise.to(model.device)
    memory = memory or lines_for(model)
    draws = [Draw() for _ in prompts]
    distinct: dict[tuple[int, ...], int] = {}
    line_of = {row: distinct.setdefault(tuple(prompt), len(distinct)) for row, prompt in enumerate(prompts)}
    hidden, prefix = (recall or prefill)(model, list(distinct))
    head = Head.of(model).ready_for(hidden)
    memory.start(model, prefix, list(Counter(line_of.values()).values()), noise.shape[1])
    del prefix
    for position in range(noise.shape[1]):
        rows, lines = list(line_of), list(line_of.values())
        tokens, logprobs = pick(head.logits(hidden[:, -1]), lines, noise[rows, position], sampling)
        children: dict[tuple[int, int], int] = {}  # (line, token) -> the line that continues it
        line_of = {}
        for row, line, token, logprob in zip(rows, lines, tokens, logprobs, strict=True):
            draws[row].ids.append(token)
            draws[row].logprobs.append(logprob)
            if token not in sampling.stop_ids and position + 1 < noise.shape[1]:
                line_of[row] = children.setdefault((line, token), len(children))
            elif on_end:
                on_end(row, draws[row])
        if not children:
            break
        hidden = memory.advance([line for line, _ in children], [token for _, token in children])
    return draws


def pick(logits: Tensor, lines: list[int], noise: Tensor, sampling: Sampling) -> tuple[list[int], list[float]]:
    """For each of B rows, the token at quantile `noise` [B] of its line of `logits`, and its log-probability."""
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
    if not (masses := blocks.sum(-1)).isfinite().all():
        raise FloatingPointError("the model's logits are not finite, so nothing can be sampled")
    block, noise = _quantile(masses[lines], noise)
    tokens = block * BLOCK + _quantile(blocks[lines, block], noise)[0]  # [B]
    return tokens.tolist(), probabilities[lines, tokens].log().tolist()


def _quantile(weights: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of `weights`, the column at that quantile, and how far through the column it lies."""
    ends = weights.cumsum(-1, dtype=torch.float64)  # float32 would round the rare tokens away.
    target = noise.clamp(0, 1 - 1e-12)[:, None] * ends[:, -1:]
    column = torch.searchsorted(ends, target, right=True)
    return column[:, 0], (1 - (ends.gather(1, column) - target) / weights.gather(1, column))[:, 0]
