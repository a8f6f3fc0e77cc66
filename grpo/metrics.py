"""The figures that are logged for a step, under TRL's names."""

import math
import sys
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev

import torch

from grpo.config import Config
from grpo.group import Group
from grpo.update import Update

Metrics = dict[str, float | None]


def sampling_metrics(groups: Sequence[Group], logged: Iterable[tuple[str, float]]) -> Metrics:
    """`logged` is what the reward functions passed to `log_metric`, in any process."""
    samples = [sample for group in groups for sample in group.samples]
    metrics: Metrics = {}
    metrics["reward"], metrics["reward_std"] = _mean_and_std(sample.reward for sample in samples)
    for name in samples[0].rewards:
        values = [sample.rewards[name] for sample in samples]
        metrics[f"rewards/{name}/mean"], metrics[f"rewards/{name}/std"] = _mean_and_std(values)
        metrics[f"rewards/{name}/unscored"] = values.count(None) / len(values)
    metrics["frac_reward_zero_std"] = fmean(group.flat for group in groups)
    metrics["groups_drawn"] = len(groups)
    metrics["completions/clipped_ratio"] = fmean(sample.truncated for sample in samples)
    for kind, chosen in (("", samples), ("terminated_", [sample for sample in samples if not sample.truncated])):
        lengths = [sample.length for sample in chosen] or [0]
        for name, value in (("mean", fmean(lengths)), ("min", min(lengths)), ("max", max(lengths))):
            metrics[f"completions/{name}_{kind}length"] = value
    series: dict[str, list[float]] = {}
    for name, value in logged:
        series.setdefault(name, []).append(value)
    return {name: _mean_and_std(values)[0] for name, values in series.items()} | metrics


def update_metrics(update: Update, config: Config) -> Metrics:
    rows = [row for row in update.rows if row["tokens"]] or update.rows

    def token_mean(name: str) -> float:
        return sum(row[name] * row["tokens"] for row in rows) / max(1, sum(row["tokens"] for row in rows))

    def clipped(name: str) -> float:
        by_row = config.importance_sampling_level == "sequence"
        return fmean(row[name] for row in rows) if by_row else token_mean(name)

    metrics = {"loss": update.loss, "grad_norm": update.grad_norm, "learning_rate": update.learning_rate}
    metrics |= {name: token_mean(name) for name in ("entropy", "kl") if name in rows[0]}
    if all("sampler_gap" in row for row in rows):
        metrics["sampling/sampling_logp_difference/mean"] = token_mean("sampler_gap")
    if config.loss_type == "cispo":
        metrics["cispo_clip_ratio"] = clipped("cispo_clip_ratio")
    else:
        metrics["clip_ratio/low_mean"], metrics["clip_ratio/high_mean"] = clipped("clip_low"), clipped("clip_high")
        metrics["clip_ratio/region_mean"] = clipped("clip_low") + clipped("clip_high")
        metrics["clip_ratio/low_min"] = min(row["clip_low"] for row in rows)
        metrics["clip_ratio/high_max"] = max(row["clip_high"] for row in rows)
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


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
