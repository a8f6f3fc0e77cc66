"""Switching the packages that serve Qwen3.5's linear-attention layers on and off.

transformers binds each function to its package at import, with no switch. Its PyTorch version is still in the closure.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from packaging.version import Version

FUNCTIONS = {
    "fla": ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"),
    "causal_conv1d": ("causal_conv1d_fn", "causal_conv1d_update"),
}
_AS_IMPORTED: dict[tuple[str, str], Callable[..., Any]] = {}


def switch(model: Any, package: str, on: bool) -> bool:
    """Returns whether transformers had bound any of this model's functions to the package."""
    module, bound = sys.modules[type(model).__module__], False
    for name in FUNCTIONS[package]:
        if hasattr(module, name):
            function = _AS_IMPORTED.setdefault((module.__name__, name), getattr(module, name))
            if plain := _replaced_by_a_package(function):
                bound = True
                setattr(module, name, function if on else plain)
    return bound


def hopper_trap(triton: str, capability: tuple[int, int]) -> bool:
    """These versions of Triton miscompile the backward pass of flash-linear-attention's delta rule on an H100."""
    return capability[0] == 9 and Version("3.4") <= Version(triton) < Version("3.7.1")


def _replaced_by_a_package(function: Any) -> Callable[..., Any] | None:
    # With Hugging Face's `kernels` installed, the function is further wrapped in a module.
    held = inspect.getclosurevars(function if inspect.isfunction(function) else type(function).forward).nonlocals
    if "func" in held:
        return _replaced_by_a_package(held["func"])
    return held["torch_function"] if held.get("is_new_implementation") else None
