"""Small runs, one after another in the same processes: `python sharded_script.py JSON`, a list of `run`'s keywords."""

import errno
import json
import os
import random
import signal
import sys
from pathlib import Path

import torch
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.tensor import DTensor

from grpo import Config, Trainer
from grpo.model import load
from grpo.run.checkpoint import checkpoints

PROMPTS = ("a", "flat", "What is the colour of the sky, would you say?", "flat too", "Hm", "b c " * 50)
ROWS = [{"prompt": text, "candidates": ["x", "yz", "yes"], "chosen": " so", "rejected": " not so"} for text in PROMPTS]
SETTINGS = {"max_steps": 3, "prompts_per_step": 3, "num_generations": 4, "max_completion_length": 12, "beta": 0.1}
SETTINGS |= {"shuffle_dataset": False, "save_steps": 1, "save_total_limit": 9, "sft_steps": 1, "token_budget": 64}
# With the usual epsilon, Adam would blow up rounding, and hide a gradient of the wrong scale.
SETTINGS |= {"learning_rate": 0.01, "sft_learning_rate": 0.01, "adam_epsilon": 1e-2, "weight_decay": 0.1}
SETTINGS |= {"max_grad_norm": 0.5}
RANK = int(os.environ.get("RANK", 0))


def rollouts(prompts, trainer):
    """The same on any process."""
    draws = [random.Random(f"{text} {n % 4} {trainer.state.global_step}") for n, text in enumerate(prompts)]
    completions = [[draw.randrange(5, 200) for _ in range(draw.randint(1, 12))] for draw in draws]
    return {"prompt_ids": trainer.processing_class(prompts)["input_ids"], "completion_ids": completions}


def reward(prompts, completion_ids, **_):
    return [0 if text.startswith("flat") else sum(ids) % 7 for text, ids in zip(prompts, completion_ids, strict=True)]


def plant(fault, out):
    """At the second checkpoint, one process is killed or finds its disk full, once it has begun to write its rows."""

    def write_data(*arguments, usual=FileSystemWriter.write_data):
        written = usual(*arguments)
        if fault["rank"] == RANK and checkpoints(Path(out)):
            if fault["kind"] == "disk":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.kill(os.getpid(), signal.SIGKILL)
        return written

    FileSystemWriter.write_data = write_data


def held(tensors):
    return sum((tensor.to_local() if isinstance(tensor, DTensor) else tensor).numel() for tensor in tensors)


def run(out, samples=False, in_bf16=False, fault=None, **settings):
    """Leaves in `out` what this process saw. With `samples`, it uses the usual decoder."""
    config, hooks = Config(output_dir=out, **SETTINGS | settings), {"sft_dataset": [{"prompt": "a", "completion": "b"}]}
    hooks["rollout_func"] = rollouts if config.objective == "grpo" and not samples else None
    if fault:
        plant(fault, out)
    usual, load._computes_in_bf16 = load._computes_in_bf16, lambda *_: in_bf16
    try:
        trainer = Trainer(config, ROWS, () if config.objective == "dpo" else reward, **hooks)
    finally:
        load._computes_in_bf16 = usual
    trainer.train()
    trainer.save_model(Path(out, "copy"))
    states = [value for state in trainer._optimizer.state.values() for value in state.values() if value.dim()]
    seen = {"weights": held(trainer.policy.weights().values()), "state": held(states)}
    if config.sharding == "full" and RANK == 1:  # A pass whose backward half never comes must not hold up the others.
        trainer.model(input_ids=torch.tensor([[5, 6, 7]]), use_cache=False)
    replies = trainer.generate(PROMPTS[: 1 + 2 * RANK])  # Each process decodes for another number of steps.
    seen |= {"reply": replies[0].ids, "loss": trainer.evaluate(ROWS[:3])["eval_loss"]}
    Path(out, f"seen-{RANK}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    for case in json.loads(sys.argv[1]):
        run(**case)
