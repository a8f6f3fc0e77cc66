"""Scoring the policy on other rows with the run's own rewards and loss. Nothing about the run changes."""

from collections.abc import Callable, Mapping, Sequence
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
from grpo.trainer import micro_batches

AT_ONCE = 16  # Prompts for each process
MAX_STREAMED = 100_000  # Rows


class Evaluation:
    is_also_greedy = True

    def __init__(self, rows: Rows | Mapping[str, Rows], task_for: Callable[[Rows, str], ActiveTask]) -> None:
        """`task_for` gives a task like the one that is trained, for these rows under that name."""
        self._tasks = {}
        for name, own in rows.items() if isinstance(rows, Mapping) else [("", rows)]:
            listed = list(islice(own, MAX_STREAMED + 1)) if is_stream(own) else own
            if is_stream(own) and len(listed) > MAX_STREAMED:
                raise SetupError(f"eval_dataset is a stream of over {MAX_STREAMED:,} rows: take a part of it")
            task = task_for(listed, f"eval_dataset[{name!r}]" if name else "eval_dataset")
            self._tasks[f"{name}_" if name else ""] = task, task.sampler.prepare(listed)

    def run(self, policy: Policy, state: State, prefix: str = "eval") -> Metrics:
        """Every process must make the call. Each time, a row is sampled with the same noise."""
        metrics: Metrics = {}
        with same_randomness(), torch.no_grad():
            for name, (task, rows) in self._tasks.items():
                scores = _scores(task, rows, policy, state, self.is_also_greedy and task.sampler is task.decoder)
                metrics |= {f"{prefix}_{name}{key}": own for key, own in scores.items()}
        return metrics


def _scores(task: ActiveTask, rows: Rows, policy: Policy, state: State, is_also_greedy: bool) -> Metrics:
    start, processes, sampled, greedy = perf_counter(), policy.processes, list[Group](), list[Group]()

    def fresh(numbers: range) -> list[Group]:
        return [Group(number, rows[number]["prompt"], [], position=number, row=rows[number]) for number in numbers]

    def fill(share: Sequence[Group]) -> None:
        task.sampler.fill(policy, share, lambda _: None)
        task.objective.measure(share, policy)

    if task.sampler.draws:
        task.decoder.sync(policy)
    size, logged = AT_ONCE * processes.count, list[Logged]()
    with processes.progress(len(rows), "prompt") as bar:
        for numbers in (range(at, min(at + size, len(rows))) for at in range(0, len(rows), size)):
            sampled += _scored(task, fresh(numbers), fill, policy, state)
            logged += chain.from_iterable(processes.gather(task.rewards.take_metrics()))
            if is_also_greedy:
                greedy += _scored(task, fresh(numbers), partial(task.decoder.fill_greedily, policy), policy, state)
                task.rewards.take_metrics()
            bar.update(len(numbers))
    metrics = logged_metrics(logged) | (task_metrics(sampled) if task.sampler.draws else {})
    if greedy:
        kept = {key: own for key, own in task_metrics(greedy).items() if "std" not in key and key != "groups_drawn"}
        metrics |= {f"greedy/{key}": own for key, own in kept.items()}
    return metrics | _loss(task, sampled, policy) | {"runtime": perf_counter() - start}


def _scored(
    task: ActiveTask, groups: list[Group], fill: Callable[[Sequence[Group]], None], policy: Policy, state: State
) -> list[Group]:
    share = policy.processes.share(groups)
    policy.processes.together(lambda: fill(share) if share else None)
    return task.score_once(groups, state)


def _loss(task: ActiveTask, groups: list[Group], policy: Policy) -> Metrics:
    total, rows = 0.0, []
    for batch in micro_batches(task.objective.advantages(groups), task.objective, policy):
        batch.old_logprobs, batch.entropy = policy.logprobs(batch.samples, task.config.temperature)
        loss, figures = task.objective.loss(batch.old_logprobs, batch)
        total += loss.item() / batch.denominator
        rows += completion_figures(batch, figures | {"entropy": batch.entropy})
    totals, shares = zip(*policy.processes.gather((total, rows)), strict=True)
    return update_metrics(sum(totals), list(chain.from_iterable(shares)), clips_whole_rows=False)
