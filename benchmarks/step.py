"""`python -m benchmarks.step` times whole training steps, ours and TRL's in turn. Run nothing else meanwhile."""

import argparse
import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from benchmarks.workloads import SETTINGS, WORKLOADS


def run(job: dict) -> dict | None:
    """None if the process failed, as it does when it runs out of memory."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, "-m", "benchmarks.contenders", json.dumps(job | {"result": str(result)})]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            print(f"  A process failed with status {process.returncode}:\n{process.stderr[-1000:]}", file=sys.stderr)
            return None
        return json.loads(result.read_text())


def measure(title: str, job: dict) -> dict | None:
    if result := run(job):
        times, phases = (
            result["times"],
            ", ".join(f"{name} {seconds:.2f}" for name, seconds in result["phases"].items()),
        )
        spread = f"{min(times):.2f} to {max(times):.2f} over {len(times)}"
        print(
            f"  {title}: {median(times):.2f} s a step ({spread}; {phases}), "
            f"peak {result['peak_bytes'] / 1e9:.1f} GB, {result['completion_tokens']:.1f} tokens a completion",
            flush=True,
        )
    return result and result | {"median": median(result["times"])}


def trl_at_its_best(title: str, job: dict, also: list[int] | None) -> dict | None:
    """Starts with one group to a micro-batch, then doubles or halves it for as long as that is faster."""
    start = SETTINGS["num_generations"]
    rows = start * WORKLOADS[job["workload"]].prompts * job["scale"]
    best = measure(f"{title}, micro-batches of {start}", job | {"micro_batch": start})
    for factor in (2, 0.5):
        size, first = int(start * factor), best
        while size and rows % size == 0 and (also is None or size in also):
            trial = job | {"micro_batch": size, "give_up_at": best and best["median"]}
            result = measure(f"{title}, micro-batches of {size}", trial)
            if result and (not best or result["median"] < best["median"]):
                best = result
            elif best or factor > 1:
                break
            size = int(size * factor)
        if best is not first:
            break
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", default=list(WORKLOADS), help=f"of {', '.join(WORKLOADS)} (default: all)"
    )
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name or folder; or with no network, random:smollm2-135m or random:qwen3.5-0.8b",
    )
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that is not timed")
    parser.add_argument("--scale", type=int, default=1, help="multiply the number of prompts in a step")
    parser.add_argument("--also", type=int, nargs="*", metavar="N", help="limit TRL's micro-batch sizes to 8 and these")
    parser.add_argument("--only-ours", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")
    if min(args.steps, args.scale) < 1:
        parser.error("--steps and --scale must be at least 1")
    rivals = {} if args.only_ours else {"TRL": False} | ({"TRL with vLLM": True} if find_spec("vllm") else {})
    with tempfile.TemporaryDirectory() as folder:
        models = run({"model": args.model, "folder": folder, "warm_up": "typed" in args.workloads}) or sys.exit(1)
        for name in args.workloads:
            print(f"{name}: {WORKLOADS[name]}, {args.model}", flush=True)
            model = models["warm" if name == "typed" else "plain"]
            job = {"workload": name, "model": model, "scale": args.scale, "steps": args.steps}
            ours = measure("typed-grpo", job) or sys.exit(1)
            share = ours["operations"] * len(ours["times"]) / sum(ours["times"]) / ours["matmul_rate"]
            print(f"  => {share:.0%} of this machine's {ours['matmul_rate'] / 1e9:.0f} GFLOP/s in matrix products")
            for title, vllm in rivals.items():
                if theirs := trl_at_its_best(title, job | {"vllm": vllm, "attention": ours["attention"]}, args.also):
                    speed, memory = theirs["median"] / ours["median"], ours["peak_bytes"] / theirs["peak_bytes"]
                    print(f"  => {speed:.1f} times as fast as {title}, in {memory:.0%} of its memory", flush=True)


if __name__ == "__main__":
    main()
