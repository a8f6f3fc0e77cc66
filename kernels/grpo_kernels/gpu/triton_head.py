"""Triton twins of `head.read_logits` and `head.logits_gradient`, for vocabularies of any size.

Each makes one pass over the logits in whatever precision they have, where PyTorch makes several over an fp32 copy.
One program handles one token's row, a block of the vocabulary at a time.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK, WARPS = 8192, 16


@triton.jit
def _shaped(raw: tl.tensor, scale: tl.tensor, softcap: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    logits = raw.to(tl.float32) * scale
    if CAPPED:
        logits = softcap * (2 * tl.sigmoid(2 * logits / softcap) - 1)  # tanh
    return logits


@triton.jit
def forward_kernel(  # type: ignore[no-untyped-def]
    raw, targets, logprobs, entropies, normalisers, size, scale, softcap, temperature,
    CAPPED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)  # Rows times a large vocabulary can pass 2**31.
    raw += row * size
    # With x measured from the largest logit so far: total = sum(exp(x)) and moment = sum(x * exp(x)).
    top, total, moment = -1e30, 0.0, 0.0
    for start in range(0, size, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = _shaped(tl.load(raw + columns, columns < size, other=0.0), scale, softcap, CAPPED) / temperature
        # A finite floor, as a banned token would give 0 * -inf. A NaN stays one.
        logits = tl.where((columns >= size) | (logits < -1e30), -1e30, logits)
        new_top = tl.maximum(top, tl.max(logits))
        weights, fade = tl.exp(logits - new_top), tl.exp(top - new_top)
        moment = fade * moment + fade * (top - new_top) * total + tl.sum(weights * (logits - new_top))
        total = fade * total + tl.sum(weights)
        top = new_top
    chosen = _shaped(tl.load(raw + tl.load(targets + row)), scale, softcap, CAPPED) / temperature
    tl.store(logprobs + row, chosen - top - tl.log(total))
    tl.store(entropies + row, tl.log(total) - moment / total)
    tl.store(normalisers + row, top + tl.log(total))


@triton.jit
def backward_kernel(  # type: ignore[no-untyped-def]
    raw, targets, upstream, normalisers, size, scale, softcap, temperature, CAPPED: tl.constexpr, BLOCK: tl.constexpr
):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    raw += row * size
    logits = _shaped(tl.load(raw + columns, columns < size, other=0.0), scale, softcap, CAPPED)
    chosen = (columns == tl.load(targets + row)).to(tl.float32)
    gradient = chosen - tl.exp(logits / temperature - tl.load(normalisers + row))
    gradient *= tl.load(upstream + row) * scale / temperature
    if CAPPED:
        gradient *= 1 - (logits / softcap) * (logits / softcap)
    tl.store(raw + columns, gradient, columns < size)


def read_logits(raw: Tensor, targets: Tensor, *shaping: Any) -> tuple[Tensor, Tensor, Tensor]:
    logprobs, entropies, normalisers = torch.empty(3, len(raw), device=raw.device)
    tensors = raw.contiguous(), targets.contiguous(), logprobs, entropies, normalisers
    forward_kernel[(len(raw),)](*tensors, raw.shape[1], *_constants(*shaping), num_warps=WARPS)
    return logprobs, entropies, normalisers


def logits_gradient(raw: Tensor, targets: Tensor, upstream: Tensor, normalisers: Tensor, *shaping: Any) -> Tensor:
    raw, grid = raw.contiguous(), (len(raw), triton.cdiv(raw.shape[1], BLOCK))
    tensors = raw, targets.contiguous(), upstream.contiguous(), normalisers
    backward_kernel[grid](*tensors, raw.shape[1], *_constants(*shaping), num_warps=WARPS)
    return raw


def _constants(scale: float, softcap: float | None, temperature: float) -> tuple[float, float, float, bool, int]:
    return float(scale), float(softcap or 1), float(temperature), bool(softcap), BLOCK
