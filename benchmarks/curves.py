"""`python -m benchmarks.curves` trains one small task to its end under TRL and under ours, and plots the rewards.

Only the import differs. Each trainer uses its own sampler, so their curves should agree up to chance.
"""

import argparse
import importlib
import tempfile
import time
from pathlib import Path
from statistics import fmean

from benchmarks.clock import CUDA
from benchmarks.step import elsewhere
from benchmarks.workloads import PROBLEMS

TRAINERS = {"grpo": ("typed-grpo", "C0"), "trl": ("TRL", "C1")}  # By package: its name and colour in the plot
SEEDS = 42, 1, 2
SETTINGS = {
    "max_steps": 20,
    "learning_rate": 1e-5,
    "num_generations": 8,
    "per_device_train_batch_size": 16,
    "max_completion_length": 8,
    "activation_checkpointing": False,
    "bf16": CUDA,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def apologises(completions, **_) -> list[float]:
    return [float(any(word in reply[0]["content"].lower() for word in ("sorry", "apolog"))) for reply in completions]


def run(package: str, model: str, seed: int) -> list[tuple[float, float]]:
    """For each step, the minutes since training began, and the mean reward."""
    import datasets
    import transformers

    library, points = importlib.import_module(package), []

    class Callback(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.start = time.perf_counter()

        def on_log(self, *_, logs, **__):
            if "reward" in logs:
                points.append(((time.perf_counter() - self.start) / 60, logs["reward"]))

    rows = datasets.Dataset.from_list(
        [{"prompt": [{"role": "user", "content": problem.state}]} for problem in PROBLEMS]
    )
    with tempfile.TemporaryDirectory() as folder:
        config = library.GRPOConfig(folder, seed=seed, use_cpu=not CUDA, **SETTINGS)
        library.GRPOTrainer(model, apologises, config, rows, callbacks=[Callback()]).train()
    return points


def plot(runs: dict[str, list[list[tuple[float, float]]]], path: Path) -> None:
    """Each seed faintly, and their mean."""
    import matplotlib
    import numpy as np
    from matplotlib.figure import Figure

    from evaluation.render.report import STYLE

    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(7.5, 2.8), layout="constrained")
        by_step, by_time = figure.subplots(1, 2, sharey=True)
        for package, seeds in runs.items():
            (name, colour), (minutes, rewards) = TRAINERS[package], np.array(seeds).T  # Both [steps, seeds]
            steps = np.indices(rewards.shape)[0] + 1
            for axes, along in ((by_step, steps), (by_time, minutes)):
                axes.plot(along, rewards, color=colour, linewidth=0.7, alpha=0.3)
                axes.plot(along.mean(1), rewards.mean(1), color=colour, label=name)
        by_step.set(xlabel="step", ylabel="reward", xticks=range(0, len(steps) + 1, 5))
        by_time.set(xlabel="minutes")
        by_time.legend(loc="lower right")
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("curves.svg"))
    args, runs = parser.parse_args(), {package: [] for package in TRAINERS}
    for seed in SEEDS:
        for package, (name, _) in TRAINERS.items():
            runs[package].append(points := elsewhere(run, package, args.model, seed))
            means = [fmean(reward for _, reward in points[start : start + 5]) for start in range(0, len(points), 5)]
            rewards = ", ".join(f"{mean:.2f}" for mean in means)
            print(f"=> {name}, seed {seed}: {points[-1][0]:.2f} minutes; reward by five steps: {rewards}", flush=True)
    plot(runs, args.out)


if __name__ == "__main__":
    main()
