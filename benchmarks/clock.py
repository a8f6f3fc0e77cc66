"""Timing a trainer from outside, by wrapping its methods."""

import resource
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import wraps

import torch

CUDA = torch.cuda.is_available()
TURN = 0.2  # Seconds. A shared machine's speed changes many times within one step.

_paused = 0.0  # Seconds


class Finished(Exception):
    """Leaves a trainer's loop once the steps are timed, before it spends time on saving."""


def now() -> float:
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter() - _paused


def pause_often(wait: Callable[[], None]) -> None:
    """Interrupts the work after every `TURN` to call `wait`, whose time `now` leaves out."""

    def pause(*_) -> None:
        global _paused
        start = time.perf_counter()
        wait()
        _paused += time.perf_counter() - start
        signal.setitimer(signal.ITIMER_REAL, TURN)

    signal.signal(signal.SIGALRM, pause)
    signal.setitimer(signal.ITIMER_REAL, TURN)


class Clock:
    """Whole steps, and the time in named calls. After each step it reports, and waits until it is told to go on."""

    def __init__(self, report: Callable[[dict], None]) -> None:
        self.report, self.start, self.totals = report, now(), Counter()
        self.facts: dict[str, str] = {}  # Reported with every step

    def add(self, name: str, amount: float) -> None:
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

    def step_ended(self, metrics: dict) -> None:
        step = {"seconds": now() - self.start, "tokens": metrics["completions/mean_length"], "peak": peak_bytes()}
        self.report(step | self.totals | self.facts)
        self.start, self.totals = now(), Counter()


def peak_bytes() -> int:
    if CUDA:
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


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


def memory_bandwidth() -> float:
    """Bytes a second that can be read from memory, at best."""
    numbers, times = torch.ones(2**27, device="cuda" if CUDA else "cpu"), []
    for _ in range(10):
        start = now()
        numbers.sum()
        times.append(now() - start)
    return numbers.nbytes / min(times)
