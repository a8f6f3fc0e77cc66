"""A run's checks without the run, and an estimate of the memory that it will need."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from grpo.model.load import check_model, meta_model
from grpo.model.memory import Part, Work, estimate, total
from grpo.objectives import OBJECTIVES
from grpo.objectives.exact import MAX_SCORED
from grpo.records import Row
from grpo.run.folder import RunFolder
from grpo.run.plan import Plan
from grpo.sampling.given import demonstrations, pair
from grpo_kernels.prefix import common_length
from launch.pipeline.development import watcher_for
from launch.pipeline.heldout import AT_ONCE
from launch.pipeline.resources import Resources, opened
from launch.pipeline.tasks import RunTask
from launch.pipeline.train import trainer_arguments
from launch.prepare.data import Data
from launch.settings.schema import Settings

LOOKED_AT = 50  # Rows: the longest, by their characters
JUDGE_WORK = 0.3e9  # Bytes for a local judge's batch


def check_run(settings: Settings, data: Data, accounts: RunFolder) -> list[str]:
    """Every check of `train_and_examine` that needs no weights and no judge's answer. Returns the estimate in words."""
    with opened(settings, data, accounts) as run:
        run.check_certificate()
        if not run.tasks:  # Its problems are still to be generated.
            check_model(run.config, run.text, run.processes)
            accounts.check_writable()
            return []
        Plan(**trainer_arguments(run, watcher_for(run))).check()
        try:
            return list(_memory(run))
        except Exception as error:  # An architecture may describe itself in any way, and still train.
            return [f"There is no estimate of memory for this model: {type(error).__name__}."]


def _memory(run: Resources) -> Iterator[str]:
    """For a CPU and for a GPU, as a dry run is often made on a laptop for a machine that has not been hired yet."""
    model, judge = meta_model(run.config, run.text), _judges_weights(run.settings)
    reference = any(OBJECTIVES[task.config.objective](task.config).needs_reference for task in run.tasks)
    for device, title in (("cpu", "a CPU"), ("cuda", "a GPU")):
        work = [_work(task, run.processes.count, device) for task in run.tasks]
        parts = estimate(model, run.config, work, device, reference, run.processes.count)
        if judge:
            parts.append(Part("the judge", judge * (2 if device == "cuda" else 4) + JUDGE_WORK, "use a hosted judge"))
        yield f"Peak memory on {title}, an estimate: {total(parts) / 1e9:.1f} GB a process"
        for part in sorted(parts, key=lambda part: -part.size):
            if part.size >= 0.05e9:
                yield f"  {part.size / 1e9:5.1f}  {part.name:<31}{part.remedy}".rstrip()


def _work(task: RunTask, processes: int, device: str) -> Work:
    """Sampled completions are taken to be all different, and as long as they may be."""
    config, given = task.config, task.for_trainer()
    rows = sorted(given.train_dataset, key=lambda row: len(str(row)))[-LOOKED_AT:]
    prompts = [task.decoder.encode(row["prompt"], "a prompt") for row in rows]
    work = Work(
        groups=math.ceil(config.prompts_per_step / processes),
        prompt=max(map(len, prompts)),
        rows=config.num_generations,
        length=config.max_completion_length,
        sampled=True,
        held_out=min(math.ceil(len(task.data.held_out) / processes), AT_ONCE[device]),
        prompt_opening=common_length(prompts),
    )
    if given.reward_funcs and config.objective != "exact":
        return work
    groups = [_given_replies(task, row) for row in rows]
    return work._replace(
        rows=max(map(len, groups)),
        length=max(len(reply) for replies in groups for reply in replies),
        sampled=False,
        whole=config.objective != "sft",
        reply_opening=min(map(common_length, groups)),
    )


def _given_replies(task: RunTask, row: Row) -> list[list[int]]:
    text = task.decoder.text
    if task.config.objective == "exact":
        return [[*text.encode_reply(reply), 0] for reply in row["candidates"][:MAX_SCORED]]  # With an end token
    if task.config.objective == "sft":
        return [sample.ids for sample in demonstrations(row, "completion", "a row", task.decoder)]
    return [sample.ids for sample in pair(row, "a pair", text)]


def _judges_weights(settings: Settings) -> int:
    kind, _, name = (settings.judge.spec if settings.judge else "").partition(":")
    if kind != "local":
        return 0
    config: Any = AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind_of_model = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    with torch.device("meta"):
        return int(kind_of_model.from_config(config, trust_remote_code=False).num_parameters())
