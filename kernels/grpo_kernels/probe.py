"""Whether the fast paths are right for a given model, found by trying them."""

from typing import Any

import torch

from grpo_kernels.prefix import MIN_SHARED_OPENING
from grpo_kernels.score import plain_score, score


@torch.no_grad()
def fast_path_obstacle(model: Any) -> str | None:
    """Why this model must take the plain paths, or None if a small padded, forked batch scores as they score it."""
    opening = [3 + index % 7 for index in range(MIN_SHARED_OPENING)]
    prompts = [[*opening, 4], [*opening, 4], [*opening, 5, 6, 7, 8]]
    completions = [[5, 6, 7, 8], [5, 9, 3], [4, 3]]
    expected, _ = plain_score(model, prompts, completions, 1.0)
    try:
        found, _ = score(model, prompts, completions, 1.0)
    except Exception as error:  # An architecture that we have never seen can fail in any way.
        return str(error) or type(error).__name__
    # Quantised layers round differently from one batch shape to the next.
    tolerance = 0.5 if getattr(model, "is_quantized", False) else 1e-2
    gap = (found - expected).abs().max().item()
    return None if gap <= tolerance else f"log-probabilities through its forked cache are off by {gap:.2g}"
