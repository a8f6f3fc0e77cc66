"""Timing a trainer from outside, by wrapping its methods."""

import time
from collections import Counter
from functools import wraps
from itertools import pairwise

import torch

CUDA = torch.cuda.is_available()


class Finished(Exception):
    """Leaves a trainer's loop once the steps are timed, before it spends time on saving."""


def now() -> float:
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


class Clock:
    """Whole steps, from the end of one to the end of the next, and the time in named calls. The first step is free."""

    def __init__(self, steps: int, give_up_at: float | None = None) -> None:
        """It stops early if every step so far has taken over `give_up_at` seconds."""
        self.steps, self.give_up_at, self.ends, self.totals = steps, give_up_at, [], Counter()

    @property
    def times(self) -> list[float]:
        return [end - start for start, end in pairwise(self.ends)]

    @property
    def means(self) -> dict[str, float]:
        return {name: total / len(self.times) for name, total in self.totals.items()}

    def add(self, name: str, amount: float) -> None:
        if self.ends:
            self.totals[name] += amount

    def watch(self, owner, method: str, phase) -> None:
        original = getattr(owner, method)

        @wraps(original)
        def timed(*args, **kwargs):
            start = now()
            result = original(*args, **kwargs)
            if name := phase(*args) if callable(phase) else phase:
                self.add(name, now() - start)
            return result

        setattr(owner, method, timed)

    def step_ended(self, *_) -> None:
        self.ends.append(now())
        if len(self.ends) > self.steps or (self.give_up_at and min(self.times, default=0) > self.give_up_at):
            raise Finished


def after(owner, method: str, then) -> None:
    """Calls `then` with the same arguments whenever that method has run."""
    original = getattr(owner, method)
    setattr(owner, method, lambda *args: (original(*args), then(*args))[0])


def matmul_rate() -> float:
    """Floating-point operations a second on large square matrices, at best, in the precision that training uses."""
    from grpo_kernels.linear import linear

    size = 8192 if CUDA else 2048
    square = torch.randn(size, size, device="cuda" if CUDA else "cpu", dtype=torch.bfloat16 if CUDA else None)
    times = []
    for product in [linear, torch.matmul] * 5:
        start = now()
        product(square, square)
        times.append(now() - start)
    return 2 * size**3 / min(times)
