"""Correcting for a sampler whose arithmetic is not the trainer's, as TRL does for vLLM.

    w = p_old(token) / p_sampler(token)        or, for a whole completion, the product over its tokens

The completions were drawn from p_sampler. With each one's loss times w, the gradient is on average what it would be had
they come from p_old. A large w would let one completion decide the update, so it is capped or dropped.
"""

import math

from torch import Tensor

from grpo.config import Config
from grpo.interfaces import Figures
from grpo.records import Batch


def sampler_weights(batch: Batch, config: Config) -> tuple[Tensor, Figures]:
    """w, as [B, T] or [B, 1]. It has no gradient."""
    assert batch.sampler_logprobs is not None
    level, treatment = config.vllm_importance_sampling_mode.split("_")
    low, high = config.vllm_importance_sampling_clip_min or 0.0, config.vllm_importance_sampling_clip_max or math.inf

    gap = (batch.old_logprobs - batch.sampler_logprobs).where(batch.mask, 0).nan_to_num(0.0)  # [B, T]
    ratio = (gap.sum(dim=1, keepdim=True) if level == "sequence" else gap).exp()
    outside = (ratio < low) | (ratio > high)
    weights = ratio.clamp(low, high) if treatment == "truncate" else ratio.masked_fill(outside, 0.0)
    return weights, {
        "sampling/importance_sampling_ratio/mean": weights,
        "sampling/frac_modified_importance_sampling_ratio": outside,
    }
