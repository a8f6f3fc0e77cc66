"""`python -m benchmarks.profile` says where one of our training steps goes, operation by operation."""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from torch.autograd import DeviceType
from torch.profiler import profile

from benchmarks.clock import CUDA, Finished
from benchmarks.contenders import run_job
from benchmarks.step import prepare
from benchmarks.workloads import WORKLOADS

STEPS_BEFORE = 6  # In which kernels are compiled and graphs captured
SHOWN = 20


def profile_a_step(job: dict) -> None:
    profiler, seconds = profile(), []

    def report(step: dict) -> None:
        seconds.append(step["seconds"])
        if len(seconds) == STEPS_BEFORE:
            profiler.start()
        elif len(seconds) > STEPS_BEFORE:
            profiler.stop()
            raise Finished

    run_job(job | {"steps": STEPS_BEFORE}, report)
    describe(profiler.key_averages(), median(seconds[1:-1]))


def describe(events: list, step: float) -> None:
    """A GPU that is seldom busy is waiting for Python to launch its kernels."""
    if CUDA:
        times = [(event.self_device_time_total, event) for event in events if event.device_type == DeviceType.CUDA]
    else:
        times = [(event.self_cpu_time_total, event) for event in events]
    times = [(microseconds / 1e6, event) for microseconds, event in times if not event.is_user_annotation]
    busy, count = sum(seconds for seconds, _ in times), sum(event.count for _, event in times)
    print(f"A step takes {step:.3f} s. Its {count:,} {'GPU kernels' if CUDA else 'operations'} take {busy:.3f} s:")
    for seconds, event in sorted(times, key=lambda pair: -pair[0])[:SHOWN]:
        print(f"  {seconds / busy:4.0%} {event.count:>6}  {event.key[:140]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workload", choices=WORKLOADS)
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="as for benchmarks.step")
    add("--scale", type=int, default=1, help="multiply the number of prompts in a step")
    add("--models", type=Path, metavar="FOLDER", help="keep warmed-up models here for the next time")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = prepare(args.model, args.workload, args.models or Path(folder))
        profile_a_step({"workload": args.workload, "model": model, "scale": args.scale, "bf16": False})


if __name__ == "__main__":
    main()
