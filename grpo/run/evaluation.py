"""Scoring the policy on other rows with the run's own rewards and loss. Nothing about the run changes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from time import perf_counter

import torch

from grpo.errors import SetupError
from grpo.model.policy import Policy
from grpo.prompts import is_stream
from grpo.records import Group, Rows, State
from grpo.rewards import Logged
from grpo.run.checkpoint import same_randomness
from grpo.run.metrics import Metrics, completion_figures, logged_metrics, task_metrics, update_metrics
from grpo.tasks import ActiveTask

AT_ONCE = 16  # Prompts for each process
MAX_STREAMED = 100_000  # Rows


class Evaluation:
    is_also_greedy = True

    def __init__(self, rows: Rows | Mapping[str, Rows], task_for: Callable[[Rows, str], ActiveTask]) -> None:
        """`task_for` gives a task like the one that is trained, for these rows under that name."""
        self._tasks = {}
        for name, given in rows.items() if isinstance(rows, Mapping) else [("", rows)]:
            listed = list(islice(given, MAX_STREAMED + 1)) if is_stream(given) else given
            if is_stream(given) and len(listed) > MAX_STREAMED:
                raise SetupError(f"eval_dataset is a stream of over {MAX_STREAMED:,} rows: take a part of it")
            task = task_for(listed, f"eval_dataset[{name!r}]" if name else "eval_dataset")
            self._tasks[f"{name}_" if name else ""] = task, task.sampler.prepare(listed)

    def run(self, policy: Policy, state: State, prefix: str = "eval") -> Metrics:
        """Every process must make the call. Each time, a row is sampled with the same noise."""
        metrics: Metrics = {}
        with same_randomness(), torch.no_grad():
            for name, (task, rows) in self._tasks.items():
                scores = _scores(task, rows, policy, state, self.is_also_greedy and task.sampler is task.decoder)
                metrics |= {f"{prefix}_{name}{key}": value for key, value in scores.items()}
        return metrics


def _scores(task: ActiveTask, rows: Rows, policy: Policy, state: State, is_also_greedy: bool) -> Metrics:
    start, processes, sampled, greedy = perf_counter(), policy.processes, list[Group](), list[Group]()

    def fill(share: list[Group]) -> list[Group]:
        return task.objective.measure(task.sampler.fill(policy, share, lambda _: None), policy)

    size, logged = AT_ONCE * processes.count, list[Logged]()
    with processes.progress(len(rows), "prompt") as bar:
        for first in range(0, len(rows), size):
            numbers = range(first, min(first + size, len(rows)))
            groups = [Group(n, rows[n]["prompt"], [], position=n, row=rows[n]) for n in numbers]
            sampled += task.score_once(task.fill_shares(groups, policy, fill), state)
            logged += chain.from_iterable(processes.gather(task.rewards.take_metrics()))
            if is_also_greedy:
                fill_greedily = partial(task.decoder.fill_greedily, policy)
                greedy += task.score_once(task.fill_shares(groups, policy, fill_greedily), state)
                task.rewards.take_metrics()
            bar.update(len(groups))
    metrics = logged_metrics(logged) | (task_metrics(sampled) if task.sampler.draws else {})
    for key, value in task_metrics(greedy).items() if greedy else ():
        if "std" not in key and key != "groups_drawn":  # A group of one has no spread.
            metrics[f"greedy/{key}"] = value
    return metrics | _loss(task, sampled, policy) | {"runtime": perf_counter() - start}


def _loss(task: ActiveTask, groups: list[Group], policy: Policy) -> Metrics:
    total, rows = 0.0, []
    for batch in task.objective.micro_batches(task.objective.advantages(groups), policy):
        logprobs, entropy = policy.logprobs(batch.samples, task.config.temperature)
        batch = replace(batch, old_logprobs=logprobs, entropy=entropy)
        loss, figures = task.objective.loss(logprobs, batch)
        total += loss.item() / batch.denominator
        rows += completion_figures(batch, figures | {"entropy": entropy})
    totals, shares = zip(*policy.processes.gather((total, rows)), strict=True)
    return update_metrics(sum(totals), list(chain.from_iterable(shares)), clips_whole_rows=False)
