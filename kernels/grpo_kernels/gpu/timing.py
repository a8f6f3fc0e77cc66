"""Timing whole passes with and without CUDA graphs, on the card that the run has."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

from grpo_kernels.gpu.passes import MAX_WORK, Passes
from grpo_kernels.score import ReadTrees, Trees, read_trees

SIZES = (256, 1024, 4096)  # Tokens in a pass
PROMPT, REPLIES, REPLY = 128, 8, 16  # A group of 256 tokens, which needs no padding to fit a graph
RUNS = 2
MARGIN = 0.9  # A graph must win by more than noise, as real batches are padded to fit it.


def time_passes(model: Any, token_budget: int) -> dict[int, dict[str, float]]:
    """By size, the seconds of a forward and backward pass each way. It ends at the first size where graphs lose."""
    limit = min(token_budget, MAX_WORK / sum(weight.numel() for weight in model.parameters()))
    timings: dict[int, dict[str, float]] = {}
    with _spare_gradients(model), suppress(torch.OutOfMemoryError):  # What has no room here would have none later.
        for size in sorted({min(size, int(limit)) for size in SIZES}):
            if not (groups := size // (PROMPT + REPLIES * REPLY)):
                break
            trunks = [[group + 1] * PROMPT for group in range(groups)]
            trees = Trees(trunks, 1, [*range(groups)] * REPLIES, [[1] * REPLY] * (groups * REPLIES))
            passes = Passes(size, patience=0)
            ways = {"launched": read_trees, "replayed": passes.read_trees}
            timing = {way: seconds(partial(_learn, model, read, trees)) for way, read in ways.items()}
            if passes.has_failed:  # Both ways were then the same.
                break
            timings[size] = timing
            if not replaying_wins(timing):
                break
    return timings


def replaying_wins(timing: dict[str, float]) -> bool:
    return timing["replayed"] < MARGIN * timing["launched"]


def seconds(work: Callable[[], None]) -> float:
    work()  # Kernels are compiled, and graphs recorded.
    times = []
    for _ in range(RUNS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


@contextmanager
def _spare_gradients(model: Any) -> Iterator[None]:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    before = [weight.grad for weight in trained]
    try:
        for weight in trained:
            weight.grad = torch.zeros_like(weight)
        with torch.enable_grad():
            yield
    finally:
        for weight, gradient in zip(trained, before, strict=True):
            weight.grad = gradient


def _learn(model: Any, read: ReadTrees, trees: Trees) -> None:
    with torch.autocast(model.device.type, torch.bfloat16):
        trunks, branches = read(model, trees)
    (trunks.sum() + branches.sum()).backward()
