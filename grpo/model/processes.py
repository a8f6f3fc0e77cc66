"""This process's device, and its work as one of several under Accelerate. Alone, it has next to nothing to do here.

The model is not wrapped in DistributedDataParallel, which expects every process to run the same passes. Here each
runs however many micro-batches its groups need, or none, and the gradients are summed once a step.
"""

import atexit
import os
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, InitProcessGroupKwargs
from torch import Tensor
from tqdm import tqdm

from grpo.errors import SetupError, TrainingError
from grpo.model.sharded.shards import communicating, wait_for_all

Item = TypeVar("Item")
Result = TypeVar("Result")
ENGINES = ("FSDP", "DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG")  # Accelerate's own ways to split a model
FIRST_WITH_BF16 = (8, 0)  # Ampere. torch says that older cards have it too, and then emulates it, slowly.


class Processes:
    def __init__(self, timeout: float = 1800.0, report_to: Sequence[str] = (), folder: str | None = None) -> None:
        # The launcher's variables say what was asked for. On a CPU, Accelerate itself would pass over them in silence.
        _refuse([name for name in ENGINES if os.environ.get(f"ACCELERATE_USE_{name}", "").lower() in ("true", "1")])
        cpu, trackers = not has_gpu(), list(report_to) or None
        patience = InitProcessGroupKwargs(backend=None, timeout=timedelta(seconds=timeout))
        try:
            self.accelerator = Accelerator(cpu=cpu, kwargs_handlers=[patience], log_with=trackers, project_dir=folder)
        except ValueError as error:
            raise SetupError(f"Accelerate cannot start (check report_to): {error}") from error
        if len(self.accelerator.log_with) < len(set(report_to)):
            raise SetupError(f"report_to names a tracker that is not installed: pip install {' '.join(report_to)}")
        _refuse([name for name in ENGINES if name == self.accelerator.distributed_type.value])
        self.rank: int = self.accelerator.process_index
        self.count: int = self.accelerator.num_processes
        self.is_main = self.rank == 0
        if self.is_main:
            say_what_is_not_used()
        if self.count > 1:
            atexit.register(_leave)

    def say(self, message: str) -> None:
        if self.is_main:
            tqdm.write(message, file=sys.stderr)

    def progress(self, total: int, unit: str, done: int = 0, in_logs: bool = True) -> tqdm:
        """A bar on the main process, unless the work is over at once. In a log it moves every ten seconds."""
        terminal = sys.stderr.isatty()
        pace = {"delay": 1} if terminal else {"delay": 10, "mininterval": 10}
        hidden = not (self.is_main and (terminal or in_logs))
        return tqdm(total=total, initial=done, unit=unit, disable=hidden, leave=False, **pace)

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.count]

    def gather(self, value: Item) -> list[Item]:
        """Every process's value, on every process."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        wait_for_all()
        with communicating():
            dist.all_gather_object(values, value)
        return values

    def together(self, work: Callable[[], Result]) -> list[Result]:
        """Run `work` everywhere and gather the results. If it fails with a message anywhere, it does everywhere."""
        result, failure = None, None
        try:
            result = work()
        except (SetupError, TrainingError) as error:
            failure = error
        outcomes = self.gather((result, failure))
        for rank, (_, reported) in enumerate(outcomes):
            if reported:
                raise failure if rank == self.rank and failure else reported
        return [result for result, _ in outcomes]  # type: ignore[misc]

    def on_main(self, work: Callable[[], Result]) -> Result:
        return self.together(lambda: work() if self.is_main else None)[0]  # type: ignore[return-value]

    def map(self, work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]) -> list[Result]:
        """Each process does its share of `items`, and all get all the results, in the items' order."""
        share = self.share(items)
        shares = self.together(lambda: work(share) if share else [])
        return [shares[number % self.count][number // self.count] for number in range(len(items))]

    def sum_in_place(self, tensors: Sequence[Tensor]) -> None:
        if self.count > 1:
            wait_for_all()
            with communicating():
                for request in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                    request.wait()


def has_gpu() -> bool:
    """Raises for an NVIDIA card that this torch cannot run on."""
    if not torch.cuda.is_available():
        return False
    with warnings.catch_warnings(action="ignore"):  # torch's own account of that is a page long, and it goes on.
        major, minor = torch.cuda.get_device_capability()
    builds = torch.cuda.get_arch_list()
    if builds and not torch.version.hip and not any(_runs_on(build, major, minor) for build in builds):
        raise SetupError(
            f"torch {torch.__version__} has no code for the {torch.cuda.get_device_name()} (sm_{major}{minor}). "
            "Install a build that has, from pytorch.org, or set CUDA_VISIBLE_DEVICES= to use the CPU."
        )
    return True


def has_bf16_gpu() -> bool:
    return has_gpu() and torch.cuda.get_device_capability() >= FIRST_WITH_BF16


@cache
def say_what_is_not_used() -> None:
    if has_gpu() and not has_bf16_gpu():
        print(f"The {torch.cuda.get_device_name()} has no bf16, so it computes in fp32.", file=sys.stderr)
    elif not has_gpu() and torch.backends.mps.is_available():
        print("This runs on the CPU: only NVIDIA's GPUs are used, and not Apple's.", file=sys.stderr)


def _runs_on(build: str, major: int, minor: int) -> bool:
    """Machine code, such as sm_80, serves the later cards of its generation. PTX, such as compute_80, serves all."""
    kind, _, number = build.partition("_")
    built_for = divmod(int(number.rstrip("af")), 10)
    return built_for <= (major, minor) and (kind == "compute" or built_for[0] == major)


def _refuse(engines: Sequence[str]) -> None:
    if engines:
        raise SetupError(
            f"Accelerate is set up for {engines[0]}, whose settings would not be followed. Launch with --multi_gpu, or "
            'with distributed_type: MULTI_GPU in its file, and set train.sharding to "optimizer" or "full".'
        )


def _leave() -> None:
    """A communication thread that is still tidying up as Python exits would abort the process."""
    if dist.is_initialized():
        dist.destroy_process_group()
        time.sleep(0.2)  # Sharded tensors keep the group alive, and then nothing can wait for its threads.
