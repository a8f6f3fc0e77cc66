"""Calling reward functions by TRL's convention, and checking what they return."""

import asyncio
import inspect
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from copy import deepcopy
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from grpo.config import Config
from grpo.data import Rows
from grpo.errors import RewardError, SetupError
from grpo.group import Group, Prompt, Sample

RewardFunc = Callable[..., Any]


class Rewards:
    def __init__(
        self, funcs: RewardFunc | Sequence[RewardFunc], config: Config, gates: Sequence[RewardFunc], needed: bool = True
    ) -> None:
        listed, barring = (list(own) if isinstance(own, list | tuple) else [own] for own in (funcs, gates))
        if (needed and not listed) or not all(map(callable, listed)):
            raise SetupError("reward_funcs must be a function, or a list of at least one")
        if not all(map(callable, barring)):
            raise SetupError("gates must be a list of functions")
        weights = [1.0] * len(listed) if config.reward_weights is None else config.reward_weights
        if len(weights) != len(listed):
            raise SetupError(f"reward_weights has {len(weights)} entries for {len(listed)} reward functions")
        names = [_name(func) for func in listed + barring]
        # Two lambdas are two rewards, and each gets its own series in the log.
        names = [f"{name}_{names[:i].count(name) + 1}" if name in names[:i] else name for i, name in enumerate(names)]
        self.names, self.gates = names[: len(listed)], names[len(listed) :]
        self._funcs: dict[str, Any] = dict(zip(names, listed + barring, strict=True))
        self._weights = dict(zip(self.names, weights, strict=True))
        self._timeout = config.reward_timeout
        self._metrics: list[tuple[str, float]] = []

    def prefetch(self, rows: Rows) -> None:
        """Show the rows about to be sampled to each function that has an async `prefetch(rows)`, without waiting."""
        for func in self._funcs.values():
            if hasattr(func, "prefetch"):
                asyncio.run_coroutine_threadsafe(func.prefetch(rows), background_loop())

    def preview(self, dataset: Rows, state: Any, group: Group) -> None:
        """Likewise show a group that has just been sampled to each async `preview`, with a reward's keywords."""
        for func in self._funcs.values():
            if hasattr(func, "preview"):
                arguments = self._arguments([group], [dataset[group.index]], state)
                asyncio.run_coroutine_threadsafe(func.preview(**arguments), background_loop())

    def score(self, groups: Sequence[Group], rows: Rows, state: Any) -> None:
        samples = [sample for group in groups for sample in _scored(group)]
        # Coroutines start first, so that they wait on the network while the plain functions run.
        order = sorted(self._funcs, key=lambda name: not _is_async(self._funcs[name]))
        calls = {name: self._start(self._funcs[name], self._arguments(groups, rows, state)) for name in order}
        try:
            values = {name: self._finish(name, *calls[name], len(samples)) for name in self._funcs}
        finally:
            for future, _ in calls.values():
                future.cancel()
        for number, sample in enumerate(samples):
            sample.rewards = {name: values[name][number] for name in self.names}
            terms = [self._weights[name] * value for name, value in sample.rewards.items() if value is not None]
            sample.gates = {name: _passed(name, values[name][number]) for name in self.gates}
            # A baseline only sets the scale, for which its gates do not matter.
            settled = sample.passes or sample.violates or any(sample is group.baseline for group in groups)
            sample.reward = math.fsum(terms) if terms and settled else None

    def take_metrics(self) -> list[tuple[str, float]]:
        """What has been passed to `log_metric` since the last call."""
        taken, self._metrics = self._metrics, []
        return taken

    def _arguments(self, groups: Sequence[Group], rows: Rows, state: Any) -> dict[str, Any]:
        """Fresh lists for each function, so that one that edits them harms neither the others nor the update."""
        entries = [(group, row, sample) for group, row in zip(groups, rows, strict=True) for sample in _scored(group)]
        merged = [{**row, **sample.columns} for _, row, sample in entries]
        keys = dict.fromkeys(key for row in merged for key in row if key not in ("prompt", "completion"))

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for (_, _, sample), value in zip(entries, values, strict=True):
                sample.columns[column] = value

        return {key: [row.get(key) for row in merged] for key in keys} | {
            "prompts": [deepcopy(group.prompt) for group, _, _ in entries],
            "completions": [completion(sample, group.prompt) for group, _, sample in entries],
            "completion_group": [number for number, group in enumerate(groups) for _ in _scored(group)],
            "completion_ids": [list(sample.ids) for _, _, sample in entries],
            "completion_logprobs": [sample.logprobs and list(sample.logprobs) for _, _, sample in entries],
            "completion_truncated": [sample.truncated for _, _, sample in entries],
            "completion_faults": [sum(map(bool, sample.tool_faults)) for _, _, sample in entries],
            "trainer_state": state,
            "log_metric": lambda name, value: self._metrics.append((str(name), float(value))),
            "log_extra": log_extra,
        }

    def _start(self, func: RewardFunc, arguments: dict[str, Any]) -> tuple[Future[Any], float]:
        started = time.monotonic()

        async def call_async() -> Any:
            with _no_exit():
                return await func(**arguments)

        if _is_async(func):
            return asyncio.run_coroutine_threadsafe(call_async(), background_loop()), started
        future: Future[Any] = Future()

        def call() -> None:
            future.set_running_or_notify_cancel()
            try:
                with _no_exit():
                    future.set_result(func(**arguments))
            except Exception as error:
                future.set_exception(error)

        if self._timeout is None:
            call()  # On this thread, as in TRL: some verifiers use signals, which no other thread may.
        else:
            threading.Thread(target=call, daemon=True).start()
            wait([future], self._timeout)
        return future, started

    def _finish(self, name: str, future: Future[Any], started: float, count: int) -> list[float | None]:
        if self._timeout is not None:
            wait([future], max(0, started + self._timeout - time.monotonic()))
            self._metrics.append((f"rewards/{name}/timed_out", float(not future.done())))
            if not future.done():
                return [None] * count
        try:
            result = future.result()
        except Exception as error:
            raise RewardError(f"the reward {name} raised {type(error).__name__}: {error}") from error
        return _checked(name, result, count)


def completion(sample: Sample, prompt: Prompt) -> Prompt:
    """Text after a text prompt, and messages after messages."""
    if isinstance(prompt, str):
        return sample.text
    return deepcopy(sample.messages) or [{"role": "assistant", "content": sample.text}]


def reward_table(groups: Sequence[Group]) -> Tensor:
    """[P, G] in float64, after the gates, and NaN where there is no score."""
    table = [[math.nan if reward is None else reward for reward in group.gated_rewards] for group in groups]
    return torch.tensor(table, dtype=torch.float64)


def set_advantages(groups: Sequence[Group], advantages: Any) -> None:
    advantages, shape = torch.as_tensor(advantages), (len(groups), len(groups[0].samples))
    if advantages.shape != shape or not advantages.isfinite().all():
        raise SetupError(f"it must return finite numbers in the shape of its rewards, {list(shape)}")
    for group, row in zip(groups, advantages.tolist(), strict=True):
        # Equal rewards can still differ from their mean by a rounding error, which is no signal.
        residue = group.flat and max(map(abs, row)) < 1e-8
        for sample, advantage in zip(group.samples, row, strict=True):
            sample.advantage = 0.0 if residue else float(advantage)


@cache
def background_loop() -> asyncio.AbstractEventLoop:
    """The one loop on which every async reward runs, so that a client's connections outlive a step."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True, name="grpo-rewards").start()
    return loop


@contextmanager
def _no_exit() -> Iterator[None]:
    """A reward that runs other code may meet sys.exit(), which would end the run, or the loop, without a word."""
    try:
        yield
    except SystemExit as error:
        raise RuntimeError(f"it called sys.exit({error.code!r})") from error


def _checked(name: str, result: Any, count: int) -> list[float | None]:
    result = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(result, list | tuple):
        raise RewardError(f"the reward {name} returned a {type(result).__name__}, not a list of {count} numbers")
    if len(result) != count:
        raise RewardError(f"the reward {name} returned {len(result)} values for {count} completions")
    values: list[float | None] = []
    for number, value in enumerate(result):
        if value is not None and (not hasattr(value, "__float__") or math.isinf(value)):
            raise RewardError(f"the reward {name} gave {value!r} to completion {number}; give a finite number or None")
        values.append(None if value is None or math.isnan(value) else float(value))
    return values


def _scored(group: Group) -> list[Sample]:
    return [*group.samples, group.baseline] if group.baseline else group.samples


def _passed(name: str, value: float | None) -> bool | None:
    if value not in (0, 1, None):
        raise RewardError(f"the gate {name} gave {value:g}; give True, False or None")
    return None if value is None else bool(value)


def _unwrapped(func: Any) -> Any:
    return _unwrapped(func.func) if isinstance(func, partial) else func


def _name(func: Any) -> str:
    func = _unwrapped(func)
    return str(getattr(func, "__name__", type(func).__name__))


def _is_async(func: Any) -> bool:
    func = _unwrapped(func)
    return inspect.iscoroutinefunction(func) or inspect.iscoroutinefunction(type(func).__call__)
