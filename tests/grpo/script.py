"""A small training run for tests that need real processes: `python script.py MODEL OUT JSON`."""

import json
import os
import random
import signal
import sys
import time

from grpo import Config, Trainer

ROWS = [
    {"prompt": text} for text in ("a", "flat", "What is the colour of the sky, would you say?", "flat too", "Hm", "b c")
]
SETTINGS = {"max_steps": 4, "prompts_per_step": 3, "num_generations": 4, "max_completion_length": 24, "beta": 0.1}
SETTINGS |= {"learning_rate": 0.1, "optim": "sgd", "shuffle_dataset": False, "save_steps": 1, "warmup_steps": 1}


def main(model, out, options):
    rank = int(os.environ.get("RANK", 0))
    noisy, fault = options.pop("noisy", False), options.pop("fault", None)

    def reward(prompts, completion_ids, log_metric, trainer_state, **_):
        if rank == 1:
            log_metric("only_on_rank_1", 7)
        if fault and trainer_state.global_step == 2 and rank == fault["rank"]:
            if fault["kind"] == "raise":
                raise ValueError("planted")
            time.sleep(600) if fault["kind"] == "stall" else os.kill(os.getpid(), getattr(signal, fault["kind"]))
        scores = [
            0 if text.startswith("flat") else sum(ids) % 7 for text, ids in zip(prompts, completion_ids, strict=True)
        ]
        return [score + noisy * random.random() for score in scores]

    config = Config(model=model, output_dir=out, **SETTINGS | options)
    Trainer(config, ROWS, reward, sft_dataset=[{"prompt": "a", "completion": ["b", "cd"]}]).train()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))
