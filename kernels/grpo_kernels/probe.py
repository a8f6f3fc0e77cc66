"""Small trials of a model, by which a fast path is compared with its plain twin before it is trusted."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from grpo_kernels.joined import JoinedLines
from grpo_kernels.lines import ForkedLines, Lines, lines_for
from grpo_kernels.packed import packed_score
from grpo_kernels.prefix import MIN_SHARED_OPENING, prefill
from grpo_kernels.score import plain_score, score

_OPENING = [3 + index % 7 for index in range(MIN_SHARED_OPENING)]
PROMPTS = [[*_OPENING, 4], [*_OPENING, 4], [*_OPENING, 5, 6, 7, 8]]
SHORT = [[5, 6, 7, 8], [5, 9, 3], [4, 3]]
# Long enough for a GPU to copy the cache, and for a recurrent kernel to work in more than one chunk.
LONG = [[5, *_OPENING * 5], [6, 9, 3], [4, *_OPENING]]
# Each step's parent lines. They part, go on and end; the second list comes twice to each of two sizes of graph.
FEW_STEPS = [[0, 0, 1], [0, 1, 2], [2, 0]]
MANY_STEPS = [[0, 0, 1], [0, 1, 2], [0, 1, 2] * 3, list(range(9)), [8, 0]]


@torch.no_grad()
def fast_path_obstacle(model: Any) -> str | None:
    """Why this model must take the plain paths, or None if a small padded, forked batch scores as they score it."""
    expected, _ = plain_score(model, PROMPTS, SHORT, 1.0)
    try:
        gaps = score(model, PROMPTS, SHORT, 1.0)[0] - expected
        decoded, twin = decoding(model, lines_for(model)), decoding(model, ForkedLines())
    except Exception as error:  # An architecture that we have never seen can fail in any way.
        return str(error) or type(error).__name__
    gap = max(gaps.abs().max().item(), relative_error(decoded, twin))
    return None if gap <= _tolerance(model) else f"results through its forked cache are off by {gap:.2g}"


@torch.no_grad()
def packing_agrees(model: Any) -> bool:
    gaps = packed_score(model, PROMPTS, SHORT, 1.0)[0] - plain_score(model, PROMPTS, SHORT, 1.0)[0]
    return gaps.abs().max().item() <= _tolerance(model)


@torch.no_grad()
def joining_agrees(model: Any) -> bool:
    return relative_error(decoding(model, JoinedLines()), decoding(model, ForkedLines())) <= _tolerance(model)


def _tolerance(model: Any) -> float:
    """Quantised layers round differently from one batch shape to the next."""
    return 0.5 if getattr(model, "is_quantized", False) else 1e-2


@torch.no_grad()
def decoding(model: Any, lines: Lines, steps: list[list[int]] = FEW_STEPS, order: int = 1) -> Tensor:
    """The hidden states of those steps. An `order` of -1 swaps the prompts."""
    lines.start(model, prefill(model, PROMPTS[1:][::order])[1], 8, len(steps))
    tokens = ([3 + (step + line) % 7 for line in range(len(parents))] for step, parents in enumerate(steps))
    return torch.cat([lines.advance(*step).float().clone() for step in zip(steps, tokens, strict=True)])


def trial(
    model: Any, bf16: bool, plain: bool = False, triton: bool = False, lines: Lines | None = None
) -> list[Tensor]:
    """Log-probabilities, a gradient that has come through every layer and fork, and decoded states."""
    scorer = plain_score if plain else partial(score, triton=triton)
    lines = lines or (ForkedLines() if plain else lines_for(model))
    embedding = model.get_input_embeddings()
    offset = torch.zeros(embedding.weight.shape[1], device=model.device, requires_grad=True)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=bf16):
        with embedding.register_forward_hook(lambda _, __, output: output + offset), torch.enable_grad():
            logprobs = torch.cat([scorer(model, PROMPTS, rows, 0.8)[0].flatten() for rows in (SHORT, LONG)])
            total = logprobs.sum()
        decoded = torch.cat([decoding(model, lines, MANY_STEPS, order) for order in (1, -1)])
    return [logprobs.detach(), *torch.autograd.grad(total, offset), decoded]


def relative_error(found: Tensor, expected: Tensor) -> float:
    return ((found - expected).norm() / expected.norm()).nan_to_num(torch.inf).item()
