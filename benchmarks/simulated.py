"""`python -m benchmarks.simulated` runs the GPU's path on a CPU, through the simulated card of `tests/simulated`.

It trains the quickstart for a few steps and labels a table with the result. Then it counts what one step of sampled
GRPO launches and waits for. It says nothing of time.
"""

import argparse
import csv
import json
import os
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPE = Path(__file__).parent.parent / "launch/recipes/quickstart"
STEPS, TOKENS = 5, 8


def quickstart_and_predict(folder: Path) -> None:
    from launch.cli import main as grpo

    run, table, labelled = folder / "quickstart", folder / "inbox.csv", folder / "labelled.csv"
    states = [json.loads(line)["state"] for line in (RECIPE / "dev.jsonl").read_text("utf-8").splitlines()[:8]]
    with table.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["state"], *([state] for state in states)])
    shorter = ["--set=train.max_steps=4", "--set=train.token_budget=512"]
    for command in (["train", "quickstart", "--out", run, *shorter], ["predict", run, table, "--out", labelled]):
        if status := grpo(list(map(str, command))):
            raise SystemExit(status)
    print((run / "paths.json").read_text("utf-8"), labelled.read_text("utf-8"), sep="\n")


def count_a_step(folder: Path) -> None:
    from grpo import Config, Trainer
    from tests.simulated.counts import counting

    def on_step(trainer: Trainer, metrics: dict) -> None:
        if metrics["step"] >= STEPS - 1:
            way = "replayed" if trainer.policy.passes else "launched"
            launches, graphs, waits = (counts[kind].total() for kind in ("launch", "replay", "sync"))
            print(f"With whole passes {way}: {launches:,} launches, {graphs} replays of a graph and {waits} waits")
            trainer.policy.passes = None
        counts.clear()

    rows = [{"prompt": f"Write a story about {topic}."} for topic in ("a fox", "the sea", "a key", "rain")]
    sizes = {"prompts_per_step": 4, "num_generations": 8, "max_completion_length": TOKENS, "token_budget": 512}
    config = Config(model=MODEL, output_dir=folder / "counted", max_steps=STEPS, **sizes)
    trainer = Trainer(config, rows, lambda completions, **_: list(map(len, completions)), on_step=on_step)
    with counting() as counts:
        trainer.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["quickstart", "counts"])
    args = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"  # As on many a GPU machine. `grpo train quickstart` downloads the models.

    from grpo_kernels.gpu import passes
    from tests.simulated import counts, gpu, kernels

    gpu.install()
    kernels.install()
    passes.seconds = counts.launches
    with tempfile.TemporaryDirectory() as folder:
        if args.only != "counts":
            quickstart_and_predict(Path(folder))
        if args.only != "quickstart":
            count_a_step(Path(folder))


if __name__ == "__main__":
    main()
