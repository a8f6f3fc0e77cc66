"""The figures that are logged for a step, under TRL's names."""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

import torch

from grpo.errors import TrainingError
from grpo.interfaces import Figures
from grpo.records import Batch, Group, samples_of
from grpo.rewards import Logged
from grpo.tasks import ActiveTask

Metrics = dict[str, float | None]


def sampling_metrics(groups: Sequence[Group]) -> Metrics:
    """Those that also make sense over the groups of several tasks."""
    samples = samples_of(groups)
    metrics: Metrics = {}
    metrics["reward"], metrics["reward_std"] = _mean_and_std(sample.reward for sample in samples)
    metrics["frac_reward_zero_std"] = fmean(group.flat for group in groups)
    metrics["groups_drawn"] = len(groups)
    metrics["completions/clipped_ratio"] = fmean(sample.truncated for sample in samples)
    for kind, chosen in (("", samples), ("terminated_", [sample for sample in samples if not sample.truncated])):
        lengths = [sample.length for sample in chosen] or [0]
        for name, value in (("mean", fmean(lengths)), ("min", min(lengths)), ("max", max(lengths))):
            metrics[f"completions/{name}_{kind}length"] = value
    if any(sample.gates for sample in samples):
        metrics["violated"] = fmean(sample.violates for sample in samples)
        metrics["frac_all_violate"] = fmean(all(sample.violates for sample in group.samples) for group in groups)
    if any(sample.messages for sample in samples):
        faults = [fault for sample in samples for fault in sample.tool_faults]
        metrics["tools/call_frequency"] = len(faults) / len(samples)
        metrics["tools/failure_frequency"] = sum(map(bool, faults)) / max(1, len(faults))
        metrics |= {f"tools/{kind}": faults.count(kind) for kind in ("malformed", "failed", "timed_out")}
        results = [pair for sample in samples for pair in sample.tool_results]
        ran = [(result["name"], fault) for result, fault in results if fault != "malformed"]
        for name in sorted({name for name, _ in ran}):
            metrics[f"tools/{name}/calls"] = sum(tool == name for tool, _ in ran)
            metrics[f"tools/{name}/failures"] = sum(tool == name and bool(fault) for tool, fault in ran)
    return metrics


def task_metrics(groups: Sequence[Group]) -> Metrics:
    samples, metrics = samples_of(groups), sampling_metrics(groups)
    for name in samples[0].rewards:
        values = [sample.rewards[name] for sample in samples]
        metrics[f"rewards/{name}/mean"], metrics[f"rewards/{name}/std"] = _mean_and_std(values)
        metrics[f"rewards/{name}/unscored"] = values.count(None) / len(values)
    for name in samples[0].gates:
        for kind, outcome in (("violated", False), ("unscored", None)):
            metrics[f"gates/{name}/{kind}"] = fmean(sample.gates[name] is outcome for sample in samples)
    if groups[0].baseline:
        metrics["baseline_unscored"] = fmean(not group.baseline or group.baseline.reward is None for group in groups)
    if samples[0].ref_logprobs and groups[0].baseline:
        metrics["kl_per_reply"] = fmean(sample.drift for sample in samples)
    return metrics


def listed_metrics(groups: Sequence[Group]) -> Metrics:
    """For groups that were listed and not sampled, whose rewards say nothing about the policy."""
    untaught = [not any(sample.advantage for sample in group.samples) for group in groups]
    return {"groups_drawn": len(groups), "frac_no_target": fmean(untaught)}


def logged_metrics(logged: Iterable[Logged]) -> Metrics:
    """The mean of what was passed to `log_metric`. Each process counts by its completions, so their number does not."""
    series: dict[str, list[tuple[float, int]]] = {}
    for name, value, weight in logged:
        series.setdefault(name, []).extend([(value, weight)] * math.isfinite(value))
    return {name: fmean(*zip(*pairs, strict=True)) if pairs else None for name, pairs in series.items()}


def completion_figures(batch: Batch, figures: Figures) -> list[dict[str, float]]:
    """For each completion, its number of "tokens" and the mean over them of each figure."""
    if batch.sampler_logprobs is not None:
        figures = figures | {"sampler_gap": (batch.old_logprobs - batch.sampler_logprobs).abs()}
    columns = {"tokens": batch.mask.sum(dim=1)}  # [B]
    for name, figure in figures.items():
        columns[name] = figure.detach().float().to(batch.mask.device).where(batch.mask, 0).sum(dim=1) / columns[
            "tokens"
        ].clamp(min=1)
    table = torch.stack(list(columns.values()), dim=1).tolist()
    return [dict(zip(columns, row, strict=True)) for row in table]


def update_metrics(loss: float, rows: list[dict[str, float]], clips_whole_rows: bool) -> Metrics:
    rows = [row for row in rows if row["tokens"]] or rows
    names = [name for name in (rows[0] if rows else ()) if all(name in row for row in rows)]

    def token_mean(name: str) -> float:
        return sum(row[name] * row["tokens"] for row in rows) / max(1, sum(row["tokens"] for row in rows))

    def clipped(name: str) -> float:
        return fmean(row[name] for row in rows) if clips_whole_rows else token_mean(name)

    metrics = {"loss": loss} | {name: token_mean(name) for name in ("entropy", "kl") if name in names}
    metrics |= {name: fmean(row[name] for row in rows) for name in names if "/" in name}  # DPO's, by pair
    if "sampler_gap" in names:
        metrics["sampling/sampling_logp_difference/mean"] = token_mean("sampler_gap")
    if "cispo_clip_ratio" in names:
        metrics["cispo_clip_ratio"] = clipped("cispo_clip_ratio")
    if "clip_low" in names:
        metrics["clip_ratio/low_mean"], metrics["clip_ratio/high_mean"] = clipped("clip_low"), clipped("clip_high")
        metrics["clip_ratio/region_mean"] = clipped("clip_low") + clipped("clip_high")
        metrics["clip_ratio/low_min"] = min(row["clip_low"] for row in rows)
        metrics["clip_ratio/high_max"] = max(row["clip_high"] for row in rows)
    return {name: finite(value) for name, value in metrics.items()}


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def peak_memory() -> int | None:
    """This process's, in bytes: on its GPU if it has one. Windows does not say."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _mean_and_std(values: Iterable[float | None]) -> tuple[float | None, float | None]:
    present = [value for value in values if value is not None and math.isfinite(value)]
    return fmean(present) if present else None, stdev(present) if len(present) > 1 else None


# Saying in plain words when a run has stopped learning.

# Steps for which a symptom must last. One flat step is luck.
PATIENCE = 5
MAX_SAMPLER_GAP = 0.1  # Nats a token, on average. It is meant to lie well above bf16's rounding.


def symptoms(
    history: Sequence[Mapping[str, Any]], tasks: Sequence[ActiveTask], groups: Mapping[str, list[Group]]
) -> Iterator[tuple[str, str]]:
    """A key and a message for each thing that is wrong, given the metrics of the steps so far."""
    last, recent = history[-1], history[-PATIENCE:]
    if last["grad_norm"] is None:
        if len(recent) == PATIENCE and all(step["grad_norm"] is None for step in recent):
            raise TrainingError(f"the gradient was not finite for {PATIENCE} steps in a row. Lower the learning rate.")
        yield f"gradient {last['step']}", "the gradient was not finite, so this update was skipped."
    for task in tasks:
        where = f"in the task {task.name}, " if task.name else ""
        steps = [of_task(step, task.name) for step in recent]
        for key, message in () if task.offline else _task_symptoms(steps, task, groups[task.name]):
            yield f"{task.name} {key}".strip(), where + message


def of_task(metrics: Mapping[str, Any], task: str) -> Mapping[str, Any]:
    prefix = f"tasks/{task}/" if task else ""
    return {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}


def _task_symptoms(
    recent: Sequence[Mapping[str, Any]], task: ActiveTask, groups: list[Group]
) -> Iterator[tuple[str, str]]:
    last, rewards, gates = recent[-1], task.rewards.names, task.rewards.gates
    for name in (*rewards, *gates):
        if last.get(f"rewards/{name}/timed_out"):
            yield f"timeout {name}", f"the reward {name} ran past reward_timeout, so it scored none of those replies."
    for name, failure in list(task.rewards.early_failures.items()):
        yield name, f"{name} raised {failure}, so that reward may not have started early."
    for column in sorted(task.rewards.hidden_columns):
        yield (
            f"column {column}",
            f'rewards get the trainer\'s own "{column}", and not the column. Rename that to use it.',
        )
    unscored = [(group.index, sample) for group in groups for sample in group.samples if sample.reward is None]
    if rows := [row for row, sample in unscored if task.sampler.draws and sample.passes]:
        yield "no score", f"no reward scored {len(rows)} of the replies, first in row {rows[0]}, so they teach nothing."
    gap = last.get("sampling/sampling_logp_difference/mean") or 0
    if task.config.use_vllm and not task.config.filters_tokens and gap > MAX_SAMPLER_GAP:
        yield "vllm", f"vLLM's log-probabilities are {gap:.2f} from the trainer's, so it may lack some of the weights."
    yield from _failing_tools(recent, groups)
    if len(recent) < PATIENCE:
        return
    lately = f"for {PATIENCE} steps"
    if all(step.get("frac_no_target") == 1 for step in recent):
        yield "no target", f"no reply has been scored and passed every gate {lately}, so nothing is being learned."
    if not task.sampler.draws:
        return
    if all(step.get("baseline_unscored") for step in recent):
        yield "baseline", f"some baseline replies have had no reward {lately}, so their groups teach nothing."
    for name in gates:
        if all(step[f"gates/{name}/unscored"] == 1 for step in recent):
            yield f"unscored {name}", f"the gate {name} has given no answer {lately}, so no reply can pass."
    if all(step.get("frac_all_violate") == 1 for step in recent):
        advice = "Add a supervised warm-up, or make the rule a weighted reward until some replies keep it."
        yield "violated", f"every reply has violated a gate {lately}, so there is none to learn from. {advice}"
    elif task.objective.compares_within_groups and all(step["frac_reward_zero_std"] == 1 for step in recent):
        message = (
            f"every group has been flat {lately}: all replies to a prompt earn the same, so nothing is being learned. "
            "If the reward is high, the prompts are solved. If not, the model has collapsed onto one reply or never "
            "finds a good one: lower the learning rate, reward exploration, or add a supervised warm-up. "
            'Under the objective grpo, try scale_rewards="mean".'
        )
        yield "flat", message
    if all(step["completions/clipped_ratio"] == 1 for step in recent):
        yield "cut off", f"every reply has been cut off {lately}. Raise max_completion_length if they should end."
    for name in rewards:
        means = {step[f"rewards/{name}/mean"] for step in recent}
        if means == {None}:
            yield f"unscored {name}", f"the reward {name} has given no score at all {lately}."
        elif len(means) == 1 and not any(step[f"rewards/{name}/std"] for step in recent):
            message = f"the reward {name} has never varied {lately} (always {means.pop():g}), so it teaches nothing."
            yield f"constant {name}", message


def _failing_tools(recent: Sequence[Mapping[str, Any]], groups: list[Group]) -> Iterator[tuple[str, str]]:
    results = (result for sample in samples_of(groups) for result in sample.tool_results)
    errors = {result["name"]: result["content"] for result, fault in results if fault in ("failed", "timed_out")}
    for name, error in errors.items():
        calls, failures = (sum(step.get(f"tools/{name}/{key}", 0) for step in recent) for key in ("calls", "failures"))
        if failures == calls > 1:
            yield f"tool {name}", f"the tool {name} has failed on all of its last {calls} calls. {error[:300]}"
