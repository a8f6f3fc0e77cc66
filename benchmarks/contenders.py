"""One job in a process of its own. `benchmarks.step` starts it and reads the JSON it writes."""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import torch
import transformers

from benchmarks.clock import CUDA, Clock, Finished, after, matmul_rate
from benchmarks.workloads import SETTINGS, WORKLOADS, checksum, rows
from grpo.run.metrics import peak_memory


def run_ours(model, data, prompts, settings, clock, log, job) -> None:
    from grpo import Config, Trainer
    from grpo.model.policy import Policy

    def on_step(_, metrics):
        log.append(metrics)
        clock.step_ended()

    trainer = Trainer(Config(model=model, prompts_per_step=prompts, **settings), data, checksum, on_step=on_step)
    clock.watch(Policy, "sample", "sample")
    clock.watch(Policy, "logprobs", lambda policy, *_: None if policy.model is trainer.model else "reference")
    count_operations(trainer.model, clock)
    job["attention"] = trainer.model.config._attn_implementation
    trainer.train()


def count_operations(model, clock) -> None:
    """Two for each weight and token going forward, and four going back. Attention and recomputation are left out."""
    from grpo_kernels import decode, score

    head = model.get_output_embeddings().weight.numel()
    body = sum(weight.numel() for weight in model.base_model.parameters()) - head

    def count(weights: int, tokens: int) -> None:
        clock.add("operations", weights * tokens * (6 if torch.is_grad_enabled() else 2))

    # A CUDA graph runs no hooks, so decoding steps, which read one token a row, are counted where they pick one.
    embedding = model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, ids: count(body, ids[0].numel() * (ids[0].shape[1] > 1)))
    after(decode, "pick", lambda logits, *_: count(body + head, len(logits)))
    after(score, "token_logprobs", lambda hidden, *_: count(head, len(hidden)))


def run_trl(model, data, prompts, settings, clock, log, job) -> None:
    import datasets
    import trl

    class Callback(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            log.append(logs)
            clock.step_ended()

    config = trl.GRPOConfig(
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=prompts * settings["num_generations"] // job["micro_batch"],
        activation_checkpointing=False,
        bf16=CUDA,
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
    trainer = trl.GRPOTrainer(model, reward_funcs=checksum, args=config, train_dataset=dataset, callbacks=[Callback()])
    assert not trainer.model.is_gradient_checkpointing and trainer.model.dtype == torch.float32
    clock.watch(trainer, "_generate", "sample")
    trainer.train()


def time_steps(job: dict) -> dict:
    workload, clock, log = WORKLOADS[job["workload"]], Clock(job["steps"], job.get("give_up_at")), []
    prompts = workload.prompts * job["scale"]
    data = rows(workload, transformers.AutoTokenizer.from_pretrained(job["model"]), prompts * (job["steps"] + 1))
    with tempfile.TemporaryDirectory() as folder, suppress(Finished):
        settings = SETTINGS | {"output_dir": folder, "max_steps": 1000, "max_completion_length": workload.new_tokens}
        (run_trl if "micro_batch" in job else run_ours)(job["model"], data, prompts, settings, clock, log, job)
    result = {"times": clock.times, "phases": clock.means, "peak_bytes": peak_memory(), "attention": job["attention"]}
    result["phases"]["the rest"] = fmean(clock.times) - sum(
        result["phases"].get(own, 0) for own in ("sample", "reference")
    )
    if operations := result["phases"].pop("operations", None):
        result |= {"operations": operations, "matmul_rate": matmul_rate()}
    return result | {"completion_tokens": sum(entry["completions/mean_length"] for entry in log[1:]) / len(clock.times)}


def prepare(job: dict) -> dict:
    from benchmarks.models import RANDOM, save_random, save_warmed_up

    model, random = job["model"], job["model"] in RANDOM
    if random:
        save_random(job["model"], model := f"{job['folder']}/random")
    if job["warm_up"]:
        save_warmed_up(model, warm := f"{job['folder']}/warm", random)
    return {"plain": model, "warm": warm if job["warm_up"] else None}


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    Path(job["result"]).write_text(json.dumps(time_steps(job) if "workload" in job else prepare(job)))
