"""Calling reward functions by TRL's convention, and checking what they return."""

import inspect
import math
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future, wait
from copy import deepcopy
from dataclasses import replace
from functools import partial
from statistics import fmean, mean, stdev
from typing import Any

from grpo import background
from grpo.errors import RewardDown, RewardError, SetupError
from grpo.records import Group, Row, Rows, Sample, State

RewardFunc = Callable[..., Any]
Logged = tuple[str, float, int]  # A metric's name, its value, and the number of completions that this stands for
Call = tuple[Future[Any], float]  # Of one function, and when it started
Scoring = Future[tuple[list[Group], list[Logged]]]


class Rewards:
    def __init__(
        self,
        funcs: RewardFunc | Sequence[RewardFunc],
        gates: Sequence[RewardFunc] = (),
        weights: Sequence[float] | None = None,
        timeout: float | None = None,
        normalizes: bool = False,  # Whether each reward is normalised within the group before they are summed
    ) -> None:
        paying, barring = _listed(funcs), _listed(gates)
        if not all(map(callable, paying)):
            raise SetupError("reward_funcs must be a function, or a list of at least one")
        if not all(map(callable, barring)):
            raise SetupError("gates must be a list of functions")
        weights = [1.0] * len(paying) if weights is None else weights
        if len(weights) != len(paying):
            raise SetupError(f"reward_weights has {len(weights)} entries for {len(paying)} reward functions")
        names = _names(paying + barring)
        self.names, self.gates = names[: len(paying)], names[len(paying) :]
        self.early_failures: dict[str, str] = {}  # The first of each prefetch and preview
        self.funcs: dict[str, Any] = dict(zip(names, paying + barring, strict=True))
        self._graded = [name for name in self.gates if getattr(self.funcs[name], "graded", False)]
        self._weights = dict(zip(self.names, weights, strict=True))
        self._timeout, self._normalizes = timeout, normalizes
        self.metrics: list[Logged] = []
        self.hidden_columns: set[str] = set()  # The dataset's, that have a keyword's name

    @property
    def looks_ahead(self) -> bool:
        return any(hasattr(func, "prefetch") for func in self.funcs.values())

    def prefetch(self, rows: Rows) -> None:
        """Show the rows about to be sampled to each function that has an async `prefetch(rows)`, without waiting."""
        for name, func in self.funcs.items():
            if hasattr(func, "prefetch"):
                self._start_early(f"{name}.prefetch", func.prefetch(rows))

    def preview(self, state: State, group: Group) -> None:
        """Likewise show a group that has just been sampled to each async `preview`, with a reward's keywords."""
        for name, func in self.funcs.items():
            if hasattr(func, "preview"):
                self._start_early(f"{name}.preview", func.preview(**self._arguments([group], state, {}, {})))

    def score(self, groups: Sequence[Group], state: State | None = None) -> list[Group]:
        """The groups, with rewards and gates on each sample."""
        return self.collect(self.begin(groups, state, in_background=False))

    def begin(self, groups: Sequence[Group], state: State | None, in_background: bool) -> Scoring:
        """Calls the plain functions here and now. Waiting for the async ones may be left to the background."""
        count = sum(len(_scored(group)) for group in groups)
        logged: dict[str, list[float]] = {}  # By `log_metric`
        extra: dict[str, list[Any]] = {}  # By `log_extra`
        metrics: list[Logged] = []

        def start(names: list[str], **more: Any) -> dict[str, Call]:
            def call(name: str) -> Call:
                return self._start(self.funcs[name], self._arguments(groups, state, logged, extra) | more)

            # Coroutines start first, so that they wait on the network while the plain functions run.
            with background.together():
                started = {name: call(name) for name in names if _is_async(self.funcs[name])}
            return {name: started.get(name) or call(name) for name in names}

        def finish(calls: dict[str, Call]) -> dict[str, list[float | None]]:
            try:
                return {name: self._finish(name, *call, count, metrics) for name, call in calls.items()}
            finally:
                for future, _ in calls.values():
                    future.cancel()

        def rest() -> tuple[list[Group], list[Logged]]:
            values = finish(first)
            if waiting:
                passed = [all(self._gates(row).values()) for row in _by_row(values, count)]
                values |= finish(start(waiting, completion_passed=passed))
            # A function that has run out of time may still be logging, so these two are read as copies.
            for name, series in dict(logged).items():
                metrics.append((name, fmean(list(filter(math.isfinite, series)) or [math.nan]), count))
            rows = zip(_by_row(values, count), _by_row(dict(extra), count), strict=True)
            return [self._scored_group(group, rows) for group in groups], metrics

        waiting = [name for name in self.names if getattr(self.funcs[name], "after_gates", False)]
        first = start([name for name in self.funcs if name not in waiting])
        return background.call(rest, on_a_thread=in_background)

    def collect(self, scoring: Scoring) -> list[Group]:
        groups, metrics = scoring.result()
        self.metrics += metrics
        return groups

    def take_metrics(self) -> list[Logged]:
        """What has been passed to `log_metric` since the last call."""
        taken, self.metrics = self.metrics, []
        return taken

    def _scored_group(self, group: Group, rows: Iterator[tuple[Row, Row]]) -> Group:
        """It takes from `rows` the values and the extra columns of each of its samples."""
        samples = [self._with_scores(sample, *next(rows)) for sample in _scored(group)]
        baseline = self._with_reward(samples.pop(), samples, needs_gates=False) if group.baseline else None
        samples = [self._with_reward(sample, samples) for sample in samples]
        return replace(group, samples=self._normalized(samples) if self._normalizes else samples, baseline=baseline)

    def _with_scores(self, sample: Sample, values: Row, extra: Row) -> Sample:
        rewards = {name: values[name] for name in self.names}
        gates, columns = self._gates(values), {**sample.columns, **extra}
        shortfall = math.fsum(1 - values[name] for name in self._graded if gates[name] is False)
        return replace(sample, rewards=rewards, gates=gates, shortfall=shortfall, columns=columns)

    def _gates(self, values: Row) -> dict[str, bool | None]:
        """Whether a reply passes each. A graded gate gives a number, and any below 1 is a violation."""
        for name in self.gates:
            if values[name] not in (0, 1, None) and name not in self._graded:
                raise RewardError(f"the gate {name} gave {values[name]:g}; give True, False or None")
        return {name: None if values[name] is None else values[name] >= 1 for name in self.gates}

    def _with_reward(self, sample: Sample, group: Sequence[Sample], needs_gates: bool = True) -> Sample:
        """The weighted sum. A baseline only sets the scale, for which its gates do not matter."""
        values = {name: value for name, value in sample.rewards.items() if value is not None}
        if not values or (needs_gates and not (sample.passes or sample.violates)):
            return sample
        # In TRL's sum a missing value counts as 0. The group's mean in its place neither helps nor harms the reply.
        for name in sample.rewards.keys() - values.keys():
            if getattr(self.funcs[name], "none_is_neutral", False) and (others := _present(name, group)):
                values[name] = mean(others)
        return replace(sample, reward=math.fsum(self._weights[name] * value for name, value in values.items()))

    def _normalized(self, samples: list[Sample]) -> list[Sample]:
        """GDPO (arXiv:2601.05242): no reward drowns another by its scale, as each is standardised before the sum."""
        columns = {name: values for name in self.names if len(values := _present(name, samples)) > 1}
        spreads = {name: (mean(values), stdev(values) + 1e-4) for name, values in columns.items()}

        def total(sample: Sample) -> float:
            terms = []
            for name, (centre, spread) in spreads.items():
                if (value := sample.rewards[name]) is not None:
                    terms.append(self._weights[name] * (value - centre) / spread)
            return round(math.fsum(terms), 10)  # Rewards that cancel on paper must leave a flat group.

        return [each if each.reward is None else replace(each, normalized_reward=total(each)) for each in samples]

    def _start_early(self, name: str, work: Coroutine[Any, Any, Any]) -> None:
        async def noting_failure() -> None:
            try:
                await work
            except (Exception, SystemExit) as error:
                self.early_failures.setdefault(name, f"{type(error).__name__}: {error}")

        background.submit(noting_failure())

    def _arguments(
        self, groups: Sequence[Group], state: State | None, logged: dict[str, Any], extra: dict[str, Any]
    ) -> dict[str, Any]:
        """Fresh lists for each function, so that one that edits them harms neither the others nor the update."""
        entries = [(group, sample) for group in groups for sample in _scored(group)]
        samples = [sample for _, sample in entries]
        merged = [{**group.row, **sample.columns} for group, sample in entries]
        keys = dict.fromkeys(key for row in merged for key in row if key not in ("prompt", "completion"))

        def log_extra(column: str, values: Sequence[Any]) -> None:
            if len(values) != len(samples):
                raise ValueError(f"log_extra got {len(values)} values for {len(samples)} completions")
            extra[column] = list(values)

        keywords = {
            "prompts": [deepcopy(sample.prompt or group.prompt) for group, sample in entries],
            "completions": [sample.completion(group.prompt) for group, sample in entries],
            "completion_answers": [sample.answer for sample in samples],
            "completion_group": [number for number, group in enumerate(groups) for _ in _scored(group)],
            "completion_ids": [list(sample.ids) for sample in samples],
            "completion_logprobs": [sample.logprobs and list(sample.logprobs) for sample in samples],
            "completion_truncated": [sample.truncated for sample in samples],
            "completion_faults": [sum(map(bool, sample.tool_faults)) for sample in samples],
            "trainer_state": state,
            "log_metric": lambda name, value: logged.setdefault(str(name), []).append(float(value)),
            "log_extra": log_extra,
        }
        if any(sample.lease for sample in samples):
            keywords["environments"] = [sample.lease and sample.lease.environment for sample in samples]
        self.hidden_columns |= keywords.keys() & keys.keys()
        return {key: [row.get(key) for row in merged] for key in keys} | keywords

    def _start(self, func: RewardFunc, arguments: dict[str, Any]) -> Call:
        async def awaited() -> Any:  # Even a call with the wrong arguments must fail in its future.
            return await func(**arguments)

        started = time.monotonic()
        if _is_async(func):
            return background.submit(awaited()), started
        # On this thread if possible, as in TRL: some verifiers use signals, which no other thread may.
        future = background.call(partial(func, **arguments), on_a_thread=self._timeout is not None)
        wait([future], self._timeout)
        return future, started

    def _finish(
        self, name: str, future: Future[Any], started: float, count: int, metrics: list[Logged]
    ) -> list[float | None]:
        if self._timeout is not None:
            wait([future], max(0, started + self._timeout - time.monotonic()))
            metrics.append((f"rewards/{name}/timed_out", float(not future.done()), count))
            if not future.done():
                return [None] * count
        try:
            result = future.result()
        except SystemExit as error:  # From code that the reward runs. It would end the run without a word.
            raise RewardError(f"the reward {name} called sys.exit({error.code!r})") from error
        except Exception as error:
            kind = RewardDown if getattr(error, "transient", False) else RewardError
            raise kind(f"the reward {name} raised {type(error).__name__}: {error}") from error
        return _checked(name, result, count)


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


def _present(name: str, samples: Sequence[Sample]) -> list[float]:
    """Of the replies that are ranked by their rewards, which one that violates a gate is not."""
    return [value for sample in samples if (value := sample.rewards[name]) is not None and not sample.violates]


def _by_row(columns: dict[str, list[Any]], count: int) -> Iterator[Row]:
    return ({name: values[number] for name, values in columns.items()} for number in range(count))


def _scored(group: Group) -> list[Sample]:
    return [*group.samples, group.baseline] if group.baseline else group.samples


def _unwrapped(func: Any) -> Any:
    return _unwrapped(func.func) if isinstance(func, partial) else func


def _listed(funcs: Any) -> list[Any]:
    return list(funcs) if isinstance(funcs, list | tuple) else [funcs]


def _names(funcs: Sequence[Any]) -> list[str]:
    """Two lambdas are two rewards, and each gets its own series in the log."""
    names, seen = [], Counter[str]()
    for func in map(_unwrapped, funcs):
        name = str(getattr(func, "__name__", type(func).__name__))
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return names


def _is_async(func: Any) -> bool:
    func = _unwrapped(func)
    return inspect.iscoroutinefunction(func) or inspect.iscoroutinefunction(type(func).__call__)
