"""The sampler. Its randomness comes in as one uniform number a token, so batching never changes what is drawn."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from grpo_kernels.attention import can_share_keys, seat
from grpo_kernels.head import Head
from grpo_kernels.lines import ForkedLines, Lines, StaticLines
from grpo_kernels.prefix import Ids, prefill


@dataclass(frozen=True)
class Sampling:
    stop_ids: frozenset[int]
    temperature: float = 1.0
    top_k: int = 0  # 0 is off; 1 is greedy
    top_p: float = 1.0


@dataclass
class Draw:
    """A completion, with its stop token. Log-probabilities are over the whole vocabulary, whatever top-k or top-p."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


# Called with a row's number and its completion, as soon as that row has ended.
OnEnd = Callable[[int, Draw], None] | None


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
) -> list[Draw]:
    """`plain_decode` from a cache. Rows share one line of `memory` until their texts part, and leave it as they end."""
    head, noise = Head.of(model), noise.to(model.device)
    memory = memory or (StaticLines() if can_share_keys(model.config) else ForkedLines())
    draws = [Draw() for _ in prompts]
    distinct: dict[tuple[int, ...], int] = {}
    line_of = {row: distinct.setdefault(tuple(prompt), len(distinct)) for row, prompt in enumerate(prompts)}
    hidden, prefix = prefill(model, list(distinct))
    memory.start(model, prefix, max(Counter(line_of.values()).values()), noise.shape[1])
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
    logprobs = torch.log_softmax(logits.float() / sampling.temperature, dim=-1)  # [lines, V]
    weights = logprobs.exp()
    if 0 < sampling.top_k < weights.shape[1]:
        weights = weights * (logprobs >= logprobs.topk(sampling.top_k).values[:, -1:])
    if sampling.top_p < 1:
        ranked, order = weights.sort(descending=True)
        needed = ranked.cumsum(-1) - ranked < sampling.top_p * ranked.sum(-1, keepdim=True)
        weights = weights.scatter(-1, order, ranked * needed)
    cumulative = weights.cumsum(-1, dtype=torch.float64)  # [lines, V]; float32 would round the rare tokens away
    if not cumulative[:, -1].isfinite().all():
        raise FloatingPointError("the model's logits are not finite, so nothing can be sampled")
    seats, rows = seat(lines, len(logits))
    quantiles = noise[rows].view(len(logits), -1) * cumulative[:, -1:]  # [lines, G]
    tokens = torch.searchsorted(cumulative, quantiles, right=True).flatten()[seats]  # [B]
    return tokens.tolist(), logprobs[lines, tokens].tolist()
