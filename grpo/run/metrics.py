"""The figures that are logged for a step, under TRL's names."""

import math
import sys
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev

import torch

from grpo.interfaces import Figures
from grpo.records import Batch, Group, samples_of
from grpo.rewards import Logged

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
    bests = [max(filter(math.isfinite, group.gated_rewards), default=None) for group in groups]
    best, spread = _mean_and_std(bests)
    metrics |= {"reward_best_of_group": best, "reward_best_of_group_std": spread or 0.0}  # There may be one group.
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
    if batch.sampler_logprobs is not None and batch.sampler_logprobs is not batch.old_logprobs:
        figures = figures | {"sampler_gap": (batch.old_logprobs - batch.sampler_logprobs).abs()}
    lengths = batch.mask.sum(dim=1)  # [B]
    columns = {"tokens": lengths}
    for name, figure in figures.items():
        columns[name] = figure.detach().float().to(lengths.device).where(batch.mask, 0).sum(1) / lengths.clamp(min=1)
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
