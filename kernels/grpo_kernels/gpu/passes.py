"""Whole passes through a small model as CUDA graphs. The plain twins are `score.read_trees` and `prefix.prefill`.

On a few thousand tokens, a GPU should finish each kernel before Python has launched the next. A graph has no such gaps,
but its shapes are fixed, so a batch is padded to fit one that has been recorded. `time_passes` finds up to what
size that pays on a card. The limits below are not yet tuned.
"""

import math
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpo_kernels import prefix
from grpo_kernels.attention import seat
from grpo_kernels.gpu import flash, to_device
from grpo_kernels.gpu.graphs import Replay, Tape, addresses
from grpo_kernels.prefix import MAX_SHARED_BRANCH, Ids, Prefix, new_cache, pad
from grpo_kernels.score import ReadTrees, Trees, read_trees

MAX_WORK = 8e12  # Weights times tokens. Past this the GPU is busy anyway, and padding would only add to that.
FREE_WORK = 1e12  # Up to this, padding costs less than another graph would.
MAX_GRAPHS = 24

TIMED_SIZES = (256, 1024, 4096)  # Tokens in a pass
TIMED_RUNS = 2
PROMPT, REPLIES, REPLY = 128, 8, 16  # A group of 256 tokens, which needs no padding to fit a graph
MARGIN = 0.9  # A graph must win by more than noise, as real batches are padded to fit it.


class Shape(NamedTuple):
    trunks: int  # P
    trunk_length: int  # S
    branches: int  # B
    branch_length: int  # T
    width: int  # G, the most branches on one trunk

    @classmethod
    def of(cls, trees: Trees) -> "Shape":
        longest, widest = max(map(len, trees.rests), default=0), max(Counter(trees.parents).values(), default=0)
        return cls(len(trees.trunks), max(map(len, trees.trunks)), len(trees.rests), longest, widest)

    @property
    def tokens(self) -> int:
        return self.trunks * self.trunk_length + self.branches * self.branch_length

    def rounded(self) -> "Shape":
        """With room to spare in what varies from step to step."""
        branches, length, width = (size and max(2, 1 << (size - 1).bit_length()) for size in self[2:])
        return Shape(
            self.trunks, math.ceil(self.trunk_length / 32) * 32, min(branches, self.trunks * width), length, width
        )

    def holds(self, other: "Shape") -> bool:
        return all(size >= needed for size, needed in zip(self, other, strict=True))


Key = tuple[Callable[..., Any], bool, Shape]  # What is run, whether with gradients, and on what


class Passes:
    """For one model. A shape is recorded once it has come more than `patience` times, as that costs two passes."""

    def __init__(self, token_budget: int, patience: int = 1) -> None:
        self._budget, self._patience, self.has_failed = token_budget, patience, False
        self._addresses: dict[tuple[Any, bool], list[int]] = {}  # By kind of pass, as the decoder reads its own weights
        self._tape: Tape | None = None
        self._replays: dict[Key, Replay] = {}
        self._sightings = Counter[Key]()
        self.replayed_updates = 0

    def read_trees(self, model: Any, trees: Trees) -> tuple[Tensor, Tensor]:
        needed = Shape.of(trees)
        if not (shape := self._shape_for(model, _read_trees, needed)):
            return read_trees(model, trees)
        hidden = self._run(model, _read_trees, shape, trees)  # [N, D]
        trunks, branches = hidden.tensor_split([shape.trunks * shape.trunk_length])
        trunks = trunks.view(shape.trunks, shape.trunk_length, hidden.shape[1])[: needed.trunks, -trees.keep :]
        branches = branches.view(shape.branches, shape.branch_length, hidden.shape[1])[: needed.branches]
        return trunks.clone(), branches.clone()  # The next replay may overwrite them.

    def prefill(self, model: Any, rows: Sequence[Ids]) -> tuple[Tensor, Prefix]:
        trees = Trees(rows, 1, [], [])
        if not (shape := self._shape_for(model, _read_trunks, Shape.of(trees))):
            return prefix.prefill(model, rows)
        hidden, read = self._run(model, _read_trunks, shape, trees)
        return hidden[: len(rows), -1:].clone(), read.fork(range(len(rows)))

    def _shape_for(self, model: Any, function: Callable[..., Any], needed: Shape) -> Shape | None:
        """None for a batch that is better off without a graph."""
        learns, weights = torch.is_grad_enabled(), list(model.parameters())
        gradients = [weight.grad for weight in weights if weight.requires_grad]
        size, fresh = sum(weight.numel() for weight in weights), needed.rounded()
        # Without flash-attention, long branches are better served by the model's own attention than by shared keys.
        is_long = needed.branch_length > MAX_SHARED_BRANCH and not flash.is_on(model.config)
        if self.has_failed or is_long or fresh.tokens > min(self._budget, MAX_WORK / size):
            return None
        if learns and (not gradients or any(gradient is None for gradient in gradients)):
            return None
        present = addresses(model) + [gradient.data_ptr() for gradient in gradients if learns and gradient is not None]
        if self._addresses.setdefault((function, learns), present) != present:
            self._drop_graphs()
            self._addresses = {(function, learns): present}
        limit = max(2 * fresh.tokens, FREE_WORK / size)
        known = [shape for *kind, shape in self._replays if kind == [function, learns]]
        if fitting := [shape for shape in known if shape.holds(needed) and shape.tokens <= limit]:
            return min(fitting, key=lambda shape: shape.tokens)
        self._sightings[function, learns, fresh] += 1
        is_due = self._sightings[function, learns, fresh] > self._patience
        return fresh if is_due and len(self._replays) < MAX_GRAPHS else None

    def _run(self, model: Any, function: Callable[..., Any], shape: Shape, trees: Trees) -> Any:
        key, inputs = (function, torch.is_grad_enabled(), shape), _padded(trees, shape, model.device)
        if key not in self._replays:
            try:
                self._tape = self._tape or Tape()
                self._replays[key] = Replay(self._tape, function, model, inputs)
            except RuntimeError as error:  # Memory has run out, or another thread has waited for the whole device.
                warnings.warn(f"passes go on without CUDA graphs, as one could not be recorded: {error}", stacklevel=1)
                self.has_failed = True
                self._drop_graphs()
                return function(model, *inputs)
        self.replayed_updates += torch.is_grad_enabled()
        return self._replays[key](inputs)

    def _drop_graphs(self) -> None:
        self._tape, self._replays, self._sightings = None, {}, Counter()


def _padded(trees: Trees, shape: Shape, device: torch.device) -> list[Tensor]:
    """Spare trunks repeat the first, and spare branches take the free seats. Nothing reads their results."""
    trunks = [*trees.trunks, *[trees.trunks[0]] * (shape.trunks - len(trees.trunks))]
    inputs = [*pad(trunks, device, left=True, width=shape.trunk_length)]
    if shape.branches:
        free = Counter(dict.fromkeys(range(shape.trunks), shape.width)) - Counter(trees.parents)
        parents = [*trees.parents, *free.elements()][: shape.branches]
        inputs += [to_device(ints, device) for ints in (parents, *seat(parents, shape.trunks, shape.width))]
        inputs += pad([*trees.rests, *[[0]] * (len(parents) - len(trees.rests))], device, width=shape.branch_length)
    return inputs


def _read_trunks(model: Any, ids: Tensor, mask: Tensor) -> tuple[Tensor, Prefix]:
    return Prefix(new_cache(model.config, model.device), mask[:, :0]).extend(model, ids, mask)


def _read_trees(model: Any, ids: Tensor, mask: Tensor, *branches: Tensor) -> Tensor:
    hidden, read = _read_trunks(model, ids, mask)
    parts = [hidden, read.share(model, *branches)] if branches else [hidden]
    return torch.cat([part.flatten(0, 1) for part in parts])


def time_passes(model: Any, token_budget: int) -> dict[int, dict[str, float]]:
    """By size, the seconds of a forward and backward pass each way. It ends at the first size where graphs lose."""
    limit = min(token_budget, MAX_WORK / sum(weight.numel() for weight in model.parameters()))
    timings: dict[int, dict[str, float]] = {}
    with _scratch_gradients(model), suppress(torch.OutOfMemoryError):  # What has no room here would have none later.
        for size in sorted({min(size, int(limit)) for size in TIMED_SIZES}):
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
    for _ in range(TIMED_RUNS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


@contextmanager
def _scratch_gradients(model: Any) -> Iterator[None]:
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
