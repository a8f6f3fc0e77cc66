"""One trainer on one workload, in a process of its own. `benchmarks.step` starts it and reads the JSON it writes."""

import json
import resource
import sys
import tempfile
import time
from collections import Counter
from functools import wraps
from itertools import pairwise
from pathlib import Path

import torch
import transformers

from benchmarks.workloads import SETTINGS, WORKLOADS, checksum, rows

CUDA = torch.cuda.is_available()


class Finished(Exception):
    """Leaves a trainer's loop once the steps are timed, before it spends time on saving."""


class Clock:
    """Whole steps, from the end of one to the end of the next, and the time in named calls. The first step is free."""

    def __init__(self, steps: int) -> None:
        self.steps, self.ends, self.phases = steps, [], Counter()

    def now(self) -> float:
        if CUDA:
            torch.cuda.synchronize()
        return time.perf_counter()

    def watch(self, owner, method: str, phase) -> None:
        original = getattr(owner, method)

        @wraps(original)
        def timed(*args, **kwargs):
            start = self.now()
            result = original(*args, **kwargs)
            if self.ends and (name := phase(*args) if callable(phase) else phase):
                self.phases[name] += (self.now() - start) / self.steps
            return result

        setattr(owner, method, timed)

    def after(self, owner, method: str, then) -> None:
        original = getattr(owner, method)
        setattr(owner, method, lambda *args: (original(*args), then())[0])

    @property
    def times(self) -> list[float]:
        return [end - start for start, end in pairwise(self.ends)]

    def step_ended(self) -> None:
        self.ends.append(self.now())
        if len(self.ends) > self.steps:
            raise Finished


def run_ours(model, data, prompts, settings, clock, log, _) -> None:
    from grpo import Config, Trainer
    from grpo.policy import Policy
    from grpo.update import Updater

    def on_step(_, metrics):
        log.append(metrics)
        clock.step_ended()

    trainer = Trainer(Config(model=model, prompts_per_step=prompts, **settings), data, checksum, on_step=on_step)
    clock.watch(Policy, "sample", "sample")
    clock.watch(Policy, "logprobs", lambda policy, *_: None if policy.model is trainer.model else "reference")
    clock.watch(Updater, "update", "update")
    trainer.train()


def run_trl(model, data, prompts, settings, clock, log, micro_batch) -> None:
    import datasets
    import trl

    class Callback(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            log.append(logs)
            clock.step_ended()

    config = trl.GRPOConfig(
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=prompts * settings["num_generations"] // micro_batch,
        activation_checkpointing=False,
        bf16=CUDA,
        use_cpu=not CUDA,
        disable_dropout=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    dataset = datasets.Dataset.from_list(data)
    trainer = trl.GRPOTrainer(model, reward_funcs=checksum, args=config, train_dataset=dataset, callbacks=[Callback()])
    assert not trainer.model.is_gradient_checkpointing
    clock.watch(trainer, "_generate", "sample")
    trainer.train()


def main(job: dict) -> None:
    workload, clock, log = WORKLOADS[job["workload"]], Clock(job["steps"]), []
    prompts = workload.prompts * job["scale"]
    data = rows(workload, transformers.AutoTokenizer.from_pretrained(job["model"]), prompts * (job["steps"] + 1))
    run = {"ours": run_ours, "trl": run_trl}[job["trainer"]]
    with tempfile.TemporaryDirectory() as folder:
        settings = SETTINGS | {"output_dir": folder, "max_steps": 1000, "max_completion_length": workload.new_tokens}
        try:
            run(job["model"], data, prompts, settings, clock, log, job["micro_batch"])
        except Finished:
            resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    result = {
        "times": clock.times,
        "phases": clock.phases,
        "peak_bytes": torch.cuda.max_memory_allocated() if CUDA else resident,
        "completion_tokens": sum(entry["completions/mean_length"] for entry in log[1:]) / job["steps"],
    }
    Path(job["result"]).write_text(json.dumps(result))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
