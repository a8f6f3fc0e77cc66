"""`python -m benchmarks.memory` sets `--dry-run`'s estimate of peak memory beside a run's measured peak."""

import argparse
import json
import tempfile
from pathlib import Path

import torch

from benchmarks.clock import CUDA, peak_bytes
from benchmarks.step import elsewhere, prepare
from benchmarks.workloads import Workload, checksum, rows
from grpo import Config, Trainer
from grpo.model.load import load_text, meta_model
from grpo.model.memory import Work, estimate, total

PROMPT, HELD_OUT = 150, 64  # Tokens and prompts
USUAL = {"max_steps": 3, "prompts_per_step": 2, "max_completion_length": 96, "beta": 0.04, "log_completions": False}
CASES = {
    "whole": {},
    "checkpointed": {"activation_checkpointing": True, "beta": 0.0},
    "lora": {"lora_r": 16},
    "qlora": {"lora_r": 16, "load_in_4bit": True, "activation_checkpointing": True},
}


def measure(config: Config, card: float | None) -> tuple[float, float]:
    """Estimated and measured bytes. On a GPU, that is the peak of tensors plus all outside PyTorch's pool."""
    text = load_text(config)
    if card:
        torch.cuda.set_per_process_memory_fraction((card * 1e9 - outside_the_pool()) / torch.cuda.mem_get_info()[1])
    data = rows(Workload(0, PROMPT, 0), text.tokenizer, HELD_OUT)
    trainer = Trainer(config, data, checksum)
    trainer.train()
    trainer.generate([row["prompt"] for row in data])
    work = Work(config.prompts_per_step, PROMPT, config.num_generations, config.max_completion_length, True, HELD_OUT)
    parts = estimate(meta_model(config, text), config, [work], "cuda" if CUDA else "cpu", config.beta > 0)
    return total(parts), peak_bytes() + (outside_the_pool() if CUDA else 0)


def outside_the_pool() -> int:
    free, whole = torch.cuda.mem_get_info()
    return whole - free - torch.cuda.memory_reserved()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)} (default: all)")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="as for benchmarks.step")
    add("--settings", type=json.loads, default={}, metavar="JSON", help="more of the trainer's")
    add("--card", type=float, metavar="GB", help="fail as a GPU of this size would")
    add("--models", type=Path, metavar="FOLDER", help="keep random models here for the next time")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = elsewhere(prepare, args.model, "free", args.models or Path(folder))
        for name in args.cases:
            config = Config(model=model, output_dir=f"{folder}/{name}", **USUAL | CASES[name] | args.settings)
            guess, peak = elsewhere(measure, config, args.card)
            print(
                f"{name}: estimated {guess / 1e9:.2f} GB, measured {peak / 1e9:.2f} ({guess / peak - 1:+.0%})",
                flush=True,
            )


if __name__ == "__main__":
    main()
