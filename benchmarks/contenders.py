"""One trainer in a process of its own. It prints a line of JSON after each step, and waits for a line to go on.

In short turns it also does so within a step, where its line is `null`.

Of our package it needs only what was first released, so that it can time any commit.
"""

import json
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import count

import numpy as np
import torch
import transformers

from benchmarks.clock import CUDA, Clock, Finished, after, pause_often
from benchmarks.workloads import SETTINGS, WORKLOADS, checksum, rows, tools


def run_ours(model, data, prompts, settings, clock, job) -> None:
    from grpo import Config, Trainer

    config = Config(model=model, prompts_per_step=prompts, **settings, **({"cpu_bf16": True} if job["bf16"] else {}))
    trainer = Trainer(config, data, checksum, tools=job["tools"], on_step=lambda _, metrics: clock.step_ended(metrics))
    policy = type(trainer.policy)
    clock.watch(policy, "sample", "sample")
    clock.watch(policy, "logprobs", lambda scorer, *_: None if scorer.model is trainer.model else "reference")
    if "code" not in job:
        count_operations(trainer.model, clock)
    clock.facts["attention"] = trainer.model.config._attn_implementation
    trainer.train()


def count_operations(model, clock) -> None:
    """Two for each weight and token going forward, and four going back. Attention and recomputation are left out."""
    from grpo_kernels import decode, lines, prefix, score
    from grpo_kernels.gpu import graphs, passes

    head = model.get_output_embeddings().weight.numel()
    body = sum(weight.numel() for weight in model.base_model.parameters()) - head

    def add(weights: int, tokens: int) -> None:
        clock.add("operations", weights * tokens * (6 if torch.is_grad_enabled() else 2))

    def width(memory) -> int:
        return getattr(memory, "_dtype", torch.float32).itemsize

    # A CUDA graph runs no Python, so decoding steps, which read one token a row, are counted where they pick one.
    after(model.get_input_embeddings(), "forward", lambda ids: add(body, ids.numel() * (ids.shape[1] > 1)))
    after(decode, "pick", lambda logits, *_: add(body + head, len(logits)))
    after(decode, "pick", lambda *_: clock.add("bytes_decoded", (2 if CUDA else 4) * head))
    after(lines.StaticLines, "advance", lambda cache, *_: clock.add("bytes_decoded", body * width(cache)))
    after(graphs.Replay, "__call__", lambda _, inputs: add(body, sum(ids.numel() for ids in inputs[::5])))
    clock.watch(passes.Passes, "prefill", "prefill")
    clock.watch(decode, "prefill", "prefill")
    clock.watch(prefix.PrefixCache, "__call__", "prefill")
    after(score, "token_logprobs", lambda hidden, *_: add(head, len(hidden)))


def run_trl(model, data, prompts, settings, clock, job) -> None:
    import datasets
    import trl

    class Callback(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            clock.step_ended(logs)

    config = trl.GRPOConfig(
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=prompts * settings["num_generations"] // job["micro_batch"],
        activation_checkpointing=False,
        bf16=CUDA or job["bf16"],
        use_cpu=not CUDA,
        disable_dropout=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        model_init_kwargs={"attn_implementation": job["attention"]},  # flash-attention too, if we had it
        **({"use_vllm": True, "vllm_mode": "colocate"} if job["vllm"] else {}),
        **settings,
    )
    dataset = datasets.Dataset.from_list(data)
    trainer = trl.GRPOTrainer(model, checksum, config, dataset, callbacks=[Callback()], tools=job["tools"] or None)
    assert not trainer.model.is_gradient_checkpointing and trainer.model.dtype == torch.float32
    clock.watch(trainer, "_generate", "sample")
    if not job["tools"]:
        draw_as_we_do(trainer, prompts, settings)
    trainer.train()


def draw_as_we_do(trainer, prompts: int, settings: dict) -> None:
    """Gives TRL's sampler our random numbers, so that both write the same tokens until a rounding error parts them."""
    generate, positions = trainer._generate, count()
    shape = settings["num_generations"], settings["max_completion_length"]

    def with_our_numbers(*args):
        groups = [np.random.default_rng([settings["seed"], next(positions)]).random(shape) for _ in range(prompts)]
        columns = iter(torch.from_numpy(np.concatenate(groups)).T.contiguous())

        def multinomial(probabilities, num_samples):
            ends = probabilities.cumsum(-1, dtype=torch.float64)  # Quicker than torch's own, so TRL loses nothing.
            return torch.searchsorted(ends, next(columns).to(ends.device)[:, None] * ends[:, -1:], right=True)

        torch.multinomial = multinomial
        return generate(*args)

    trainer._generate = with_our_numbers


def main(job: dict) -> None:
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever else is printed stays out of the reports.

    reporting = threading.Lock()  # A pause may fall in the middle of a step's report.

    def report(step: dict | None) -> None:
        if reporting.acquire(blocking=False):
            print(json.dumps(step), file=channel)
            if not sys.stdin.readline():
                raise Finished
            reporting.release()

    if job.get("short_turns") and not CUDA:
        pause_often(lambda: report(None))
    run_job(job, report)


def run_job(job: dict, report: Callable[[dict], None]) -> None:
    """Until `report`, which gets each step's figures, raises Finished."""
    workload = WORKLOADS[job["workload"]]
    prompts, job["tools"] = workload.prompts * job["scale"], tools(workload)
    data = rows(
        workload,
        transformers.AutoTokenizer.from_pretrained(job["model"]),
        prompts * (job["steps"] + job.get("untimed", 1)),
    )
    with tempfile.TemporaryDirectory() as folder, suppress(Finished):
        settings = SETTINGS | {"output_dir": folder, "max_steps": 1000, "max_completion_length": workload.new_tokens}
        (run_trl if "micro_batch" in job else run_ours)(job["model"], data, prompts, settings, Clock(report), job)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
