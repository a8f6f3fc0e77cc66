"""What `--dry-run` says of memory."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from grpo.model.load import outline
from grpo.model.memory import Part, Work, estimate
from grpo.objectives.exact import MAX_SCORED
from grpo.sampling.given import demonstrations, pair
from launch.pipeline.heldout import AT_ONCE
from launch.pipeline.resources import Resources
from launch.pipeline.tasks import RunTask
from launch.settings.schema import Settings

LOOKED_AT = 50  # Rows: the longest, by their characters
JUDGE_WORK = 0.3e9  # Bytes for a local judge's batch


def forecast(settings: Settings, run: Resources) -> Iterator[str]:
    """For a CPU and for a GPU, as a dry run is often made on a laptop for a machine that has not been hired yet."""
    model, judge = outline(run.config, run.text), _judges_weights(settings)
    reference = any(
        task.config.beta or task.config.objective in ("dpo", "codpo", "crpg", "crraft") for task in run.tasks
    )
    for device, title in (("cpu", "a CPU"), ("cuda", "a GPU")):
        work = [_work(task, run.processes.count, device) for task in run.tasks]
        parts = estimate(model, run.config, work, device, reference, run.processes.count)
        if judge:
            parts.append(Part("the judge", judge * (2 if device == "cuda" else 4) + JUDGE_WORK, "use a hosted judge"))
        yield from describe(parts, title)


def describe(parts: Sequence[Part], title: str) -> Iterator[str]:
    yield f"Peak memory on {title}, an estimate: {sum(part.size for part in parts) / 1e9:.1f} GB a process"
    for part in sorted(parts, key=lambda part: -part.size):
        if part.size >= 0.05e9:
            yield f"  {part.size / 1e9:5.1f}  {part.name:<30}{part.remedy}".rstrip()


def _work(task: RunTask, processes: int, device: str) -> Work:
    config, decoder, given = task.config, task.decoder, task.for_trainer()
    rows = sorted(given.train_dataset, key=lambda row: len(str(row)))[-LOOKED_AT:]
    prompt = max(len(decoder.encode(row["prompt"], "a prompt")) for row in rows)
    count, length, sampled = config.num_generations, config.max_completion_length, bool(given.reward_funcs)
    if config.objective == "exact":
        count, sampled = min(MAX_SCORED, max(len(row["candidates"]) for row in rows)), False
    elif config.objective == "sft":
        count, length = (
            1,
            max(len(own.ids) for row in rows for own in demonstrations(row, "completion", "a row", decoder)),
        )
    elif not sampled:
        count, length = 2, max(len(own.ids) for row in rows for own in pair(row, "a pair", decoder.text))
    held_out = min(math.ceil(len(task.data.held_out) / processes), AT_ONCE[device])
    return Work(math.ceil(config.prompts_per_step / processes), prompt, count, length, sampled, held_out)


def _judges_weights(settings: Settings) -> int:
    kind, _, name = (settings.judge.spec if settings.judge else "").partition(":")
    if kind != "local":
        return 0
    config: Any = AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        model = (AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM).from_config(config)
    return int(model.num_parameters())
