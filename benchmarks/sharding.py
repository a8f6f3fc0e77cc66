"""`python -m benchmarks.sharding` measures each process's peak memory under each kind of sharding."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from statistics import fmean

import torch

from benchmarks.workloads import SETTINGS, WORKLOADS, rows
from grpo import Config, Trainer
from grpo.model.load import load_text
from grpo.run.metrics import peak_memory

WORKLOAD, STEPS = WORKLOADS["short"], 3


def rollouts(prompts: list[str], trainer: Trainer) -> dict:
    """Random tokens stand in for a vLLM server's, so that every kind of sharding is given the same work."""
    draws = [random.Random(f"{text} {number}") for number, text in enumerate(prompts)]
    completions = [draw.choices(range(100, 1000), k=WORKLOAD.new_tokens) for draw in draws]
    return {"prompt_ids": trainer.processing_class(prompts)["input_ids"], "completion_ids": completions}


def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [sum(ids) % 7 for ids in completion_ids]


def train(model: str, sharding: str, folder: str) -> None:
    """As one of the processes."""
    sizes = {"max_steps": STEPS, "prompts_per_step": WORKLOAD.prompts}
    config = Config(model=model, output_dir=folder, sharding=sharding, **sizes, **SETTINGS)
    prompts = rows(WORKLOAD, load_text(config).tokenizer, STEPS * WORKLOAD.prompts)
    trainer = Trainer(config, prompts, reward, rollout_func=rollouts)
    loaded = peak_memory()
    trainer.train()
    peaks, steps = trainer.policy.processes.gather((loaded, peak_memory())), trainer.state.log_history
    if trainer.policy.processes.is_main:
        found = {"peaks": peaks, "seconds": fmean(step["step_time"] for step in steps[1:])}
        print(json.dumps(found | {"grad_norm": steps[-1]["grad_norm"]}))


def measure(model: str, sharding: str, processes: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        worker = ["-m", "benchmarks.sharding", f"--model={model}", f"--sharding={sharding}", f"--worker={folder}"]
        done = subprocess.run([*launcher, *worker], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    found = json.loads(done.stdout.splitlines()[-1])
    loading, whole = (", ".join(f"{peak / 1e9:.2f}" for peak in peaks) for peaks in zip(*found["peaks"], strict=True))
    return f"| `{sharding}` | {loading} | {whole} | {found['seconds']:.1f} | {found['grad_norm']:.5f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--sharding", nargs="+", default=["none", "optimizer", "full"])
    parser.add_argument("--worker", metavar="FOLDER", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return train(args.model, args.sharding[0], args.worker)
    print(f"{args.model}, {args.processes} processes, torch {torch.__version__}\n")
    print("| `sharding` | Peak GB once loaded | Peak GB of the run | Seconds a step | Last gradient's norm |")
    print("|---|---|---|---|---|")
    for sharding in args.sharding:
        print(measure(args.model, sharding, args.processes), flush=True)


if __name__ == "__main__":
    main()
