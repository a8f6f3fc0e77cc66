"""A bound on how far one update may move the policy, kept by stepping back, as TRPO does (arXiv:1502.05477).

Adam makes steps of about the same size in the weights, whatever they do to the policy. Most move a token's probability
by a little, and now and then one takes it from 0.02 to 0.98. If that token decides the reward, every reply then agrees,
every group is flat, and no gradient is left to undo it. The clip cannot prevent this, as it acts from the second update
on the same samples, and by default there is none.

So once the optimiser has stepped, the update's replies are read again:

    shift = mean over replies of  max over its tokens of  |p_new(token) - p(token)|

The maximum finds the one token in fifty that matters. The mean lets a few replies move far, as they do in learning, and
keeps the figure from growing with the batch. While it is over the bound, the weights go part of the way back.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from grpo.model.policy import Policy
from grpo.records import Batch

AIM = 0.8  # Of the bound. The shift is not quite proportional to the step, and each miss costs a forward pass.
MAX_STEPS_BACK = 6  # Rounding alone may keep the shift over a very tight bound.


class TrustRegion:
    """It watches the tasks in `temperatures`: those whose replies the policy writes, and so may cease to write."""

    def __init__(self, policy: Policy, bound: float, temperatures: Mapping[str, float]) -> None:
        self._policy, self._bound, self._temperatures = policy, bound, temperatures if bound else {}
        self._watched: list[tuple[str, Batch, Tensor]] = []  # With its task, and its probabilities [B, T]
        self._start: dict[str, Tensor] = {}  # The weights, from just before a step until it has been checked
        self._metrics: dict[str, float] = {}

    @contextmanager
    def around_steps_of(self, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        if not self._temperatures:
            yield
            return
        with optimizer.register_step_pre_hook(self._remember), optimizer.register_step_post_hook(self._step_back):
            yield

    def watch(self, task: str, batch: Batch, logprobs: Tensor) -> None:
        """A micro-batch of the coming update, and its log-probabilities [B, T] before that."""
        if task in self._temperatures:
            self._watched.append((task, batch, logprobs.detach().exp()))

    def end_update(self) -> dict[str, float]:
        """Its metrics. There are none if it was skipped."""
        metrics, self._metrics, self._watched = self._metrics, {}, []
        return metrics

    def _remember(self, *_: Any) -> None:
        self._start = {name: weight.detach().clone() for name, weight in self._policy.weights().items()}

    @torch.no_grad()
    def _step_back(self, *_: Any) -> None:
        shift = whole_shift = self._shift()
        kept = 1.0
        for _attempt in range(MAX_STEPS_BACK):
            if shift <= self._bound:
                break
            share = AIM * self._bound / shift
            for name, weight in self._policy.weights().items():
                weight.lerp_(self._start[name], 1 - share)
            shift, kept = self._shift(), kept * share
        self._start, self._metrics = {}, {"trust_region/shift": whole_shift, "trust_region/kept": kept}

    def _shift(self) -> float:
        """That of the task which moved most. It is over the replies of all processes, so that they step back alike."""
        shifts: dict[str, list[float]] = {task: [] for task in self._temperatures}
        for task, batch, before in self._watched:
            logprobs, _ = self._policy.logprobs(batch.samples, self._temperatures[task])  # [B, T]
            moves = (logprobs.exp() - before).abs().nan_to_num(1.0).where(batch.mask, 0)  # [B, T]
            shifts[task] += moves.amax(dim=1)[batch.mask.any(dim=1)].tolist()
        shares = self._policy.processes.gather(shifts)
        return max(fmean([shift for share in shares for shift in share[task]] or [0.0]) for task in shifts)
