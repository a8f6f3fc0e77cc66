"""`python -m benchmarks.step` times whole training steps, ours and TRL's in turn. Run nothing else meanwhile."""

import argparse
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

from benchmarks.duel import Failed, check_out, duel
from benchmarks.workloads import SETTINGS, WORKLOADS


def mean(steps: list[dict], key: str) -> float:
    return fmean(step.get(key, 0) for step in steps)


def describe(title: str, steps: list[dict]) -> None:
    times = [step["seconds"] for step in steps]
    phases = "".join(f"; {key} {mean(steps, key):.2f}" for key in ("sample", "reference") if mean(steps, key))
    print(
        f"  {title}: {fmean(times):.2f} s a step ({min(times):.2f} to {max(times):.2f}{phases}), "
        f"peak {steps[-1]['peak'] / 1e9:.2f} GB, {mean(steps, 'tokens'):.1f} tokens a completion",
        flush=True,
    )


def against(title: str, ours: dict, theirs: dict) -> float | None:
    """How many times as fast we are, or None if a process failed."""
    try:
        mine, other = duel([ours, ours | theirs], ours["steps"], ours["untimed"])
    except Failed as error:
        print(f"  Against {title}, {error}", file=sys.stderr)
        return None
    describe("typed-grpo", mine)
    describe(title, other)
    return mean(other, "seconds") / mean(mine, "seconds")


def against_trls_best(title: str, ours: dict, theirs: dict, start: int, also: list[int] | None) -> float | None:
    """Doubles or halves TRL's micro-batch for as long as that makes it faster."""
    rows = SETTINGS["num_generations"] * WORKLOADS[ours["workload"]].prompts * ours["scale"]

    def lead_at(size: int) -> float | None:
        return against(f"{title}, micro-batches of {size}", ours, theirs | {"micro_batch": size})

    least = lead_at(start)
    for factor in (2, 0.5):
        size, first = int(start * factor), least
        while size and rows % size == 0 and (also is None or size in also):
            lead = lead_at(size)
            if lead and (not least or lead < least):
                least = lead
            elif least or factor > 1:
                break
            size = int(size * factor)
        if least != first:
            break
    return least


def beside_ourselves(ours: dict, earlier: Path | None, commit: str | None) -> str:
    """Prints our shares of what the machine can do, and any lead on that commit. Returns the attention that we used."""
    jobs = [ours, ours | {"code": str(earlier)}] if earlier else [ours]
    # Two commits differ by less than the machine's speed does from one step to the next.
    steps, *others = duel([job | {"short_turns": bool(earlier)} for job in jobs], ours["steps"], ours["untimed"])
    describe("typed-grpo", steps)
    rate, bandwidth = elsewhere(limits)
    products = mean(steps, "operations") / mean(steps, "seconds") / rate
    reading = mean(steps, "bytes_decoded") / (mean(steps, "sample") - mean(steps, "prefill")) / bandwidth
    print(f"  => {products:.0%} of this machine's {rate / 1e9:.0f} GFLOP/s in matrix products")
    print(f"  => in decoding, {reading:.0%} of its {bandwidth / 1e9:.0f} GB/s from memory", flush=True)
    for other in others:
        describe(commit, other)
        print(f"  => {mean(other, 'seconds') / mean(steps, 'seconds'):.2f} times as fast as {commit}", flush=True)
    return steps[0]["attention"]


def elsewhere(function, *arguments):
    """In a process that then gives its memory back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()


def limits() -> tuple[float, float]:
    from benchmarks.clock import matmul_rate, memory_bandwidth

    return matmul_rate(), memory_bandwidth()


def prepare(model: str, name: str, folder: Path) -> str:
    from benchmarks.models import RANDOM, save_random, save_warmed_up

    workload, random = WORKLOADS[name], model in RANDOM
    folder /= model.replace("/", "-").replace(":", "-")
    if random and not (folder / "random").exists():
        save_random(model, str(folder / "random"))
    model = str(folder / "random") if random else model
    if workload.taught and not (folder / name).exists():
        save_warmed_up(model, str(folder / name), workload, random)
    return str(folder / name) if workload.taught else model


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", default=list(WORKLOADS), help=f"of {', '.join(WORKLOADS)} (default: all)")
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name or folder; or with no network, one such as random:qwen3.5-0.8b, from benchmarks/models.py",
    )
    add("--steps", type=int, default=3, help="timed steps")
    add("--untimed", type=int, default=1, metavar="N", help="first steps, in which a GPU records its graphs")
    add("--scale", type=int, default=1, help="multiply the number of prompts in a step")
    add("--micro-batch", type=int, default=8, metavar="N", help="TRL's first micro-batch size to try")
    add("--also", type=int, nargs="*", metavar="N", help="the only other sizes to try")
    add("--only-ours", action="store_true", help="leave TRL out")
    add("--beside", metavar="COMMIT", help="also time this commit of ours")
    add("--bf16", action="store_true", help="on a CPU, compute in bf16 on every side")
    add("--models", type=Path, metavar="FOLDER", help="keep warmed-up models here for the next time")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")
    if min(args.steps, args.untimed, args.scale, args.micro_batch) < 1:
        parser.error("--steps, --untimed, --scale and --micro-batch must be at least 1")
    return args


def main() -> int:
    args, failed = parse_arguments(), False
    rivals = {"TRL": False} if find_spec("trl") and not args.only_ours else {}
    rivals |= {"TRL with vLLM": True} if rivals and find_spec("vllm") else {}
    with tempfile.TemporaryDirectory() as folder:
        earlier = args.beside and check_out(args.beside, Path(folder, "code"))
        for name in args.workloads:
            print(f"{name}: {WORKLOADS[name]}, {args.model}", flush=True)
            model = elsewhere(prepare, args.model, name, args.models or Path(folder))
            ours = {"workload": name, "model": model, "scale": args.scale, "steps": args.steps, "bf16": args.bf16}
            ours["untimed"] = args.untimed
            attention = beside_ourselves(ours, earlier, args.beside)
            for title, vllm in rivals.items():
                theirs = {"vllm": vllm, "attention": attention}
                if lead := against_trls_best(title, ours, theirs, args.micro_batch, args.also):
                    print(f"  => {lead:.1f} times as fast as {title}", flush=True)
                failed |= not lead
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
