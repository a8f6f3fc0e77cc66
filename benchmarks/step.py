"""`python -m benchmarks.step` times whole training steps, ours and TRL's in turn. Run nothing else meanwhile."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.workloads import SETTINGS, WORKLOADS


def measure(trainer: str, workload: str, args: argparse.Namespace, steps: int, micro_batch: int = 0) -> dict | None:
    """None if the process failed, as it does when it runs out of memory."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        job = {"trainer": trainer, "workload": workload, "model": args.model, "scale": args.scale}
        job |= {"steps": steps, "micro_batch": micro_batch, "result": str(result)}
        command = [sys.executable, "-m", "benchmarks.contenders", json.dumps(job)]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            print(f"  {trainer} failed with status {process.returncode}:\n{process.stderr[-1000:]}", file=sys.stderr)
            return None
        return json.loads(result.read_text())


def best_micro_batch(workload: str, args: argparse.Namespace) -> int:
    rows = WORKLOADS[workload].prompts * args.scale * SETTINGS["num_generations"]
    sizes = [size for size in args.micro_batches if rows % size == 0]
    if len(sizes) == 1:
        return sizes[0]
    times = {}
    for size in sizes:
        if result := measure("trl", workload, args, 1, size):
            times[size] = result["times"][0]
            print(f"  TRL trial, micro-batches of {size}: {times[size]:.1f} s", flush=True)
    if not times:
        sys.exit(f"TRL ran with none of the micro-batch sizes that divide {rows}")
    return min(times, key=times.get)


def report(title: str, result: dict | None) -> float:
    if result is None:
        sys.exit(1)
    times = result["times"]
    phases = ", ".join(f"{name} {seconds:.1f}" for name, seconds in result["phases"].items())
    print(
        f"  {title}: {median(times):.2f} s a step ({min(times):.2f} to {max(times):.2f}; {phases}), "
        f"peak {result['peak_bytes'] / 1e9:.1f} GB, {result['completion_tokens']:.1f} tokens a completion",
        flush=True,
    )
    return median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", default=["short"], help=f"any of {', '.join(WORKLOADS)} (default: short)"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that is not timed")
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[4, 8, 16, 32], help="the sizes TRL may try")
    parser.add_argument("--scale", type=int, default=1, help="multiply the number of prompts in a step")
    parser.add_argument("--only-ours", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")
    for workload in args.workloads:
        print(f"{workload}: {WORKLOADS[workload]}, {args.model}", flush=True)
        ours = report("typed-grpo", measure("ours", workload, args, args.steps))
        if not args.only_ours:
            size = best_micro_batch(workload, args)
            theirs = report(f"TRL, micro-batches of {size}", measure("trl", workload, args, args.steps, size))
            print(f"  {theirs / ours:.1f} times as fast", flush=True)


if __name__ == "__main__":
    main()
