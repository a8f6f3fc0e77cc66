"""Which device a run takes, and in what precision it computes there."""

import sys
import warnings
from functools import cache

import torch

from grpo.errors import SetupError

FIRST_WITH_BF16 = (8, 0)  # Ampere. torch says that older cards have it too, and then emulates it, slowly.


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
