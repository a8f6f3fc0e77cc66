"""Choosing a model's fast paths at start-up. Each is tried against its plain twin, and dropped if it fails."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import metadata
from importlib.util import find_spec
from typing import Any

import torch
from packaging.version import Version

from grpo_kernels.attention import can_share_keys
from grpo_kernels.lines import StaticLines
from grpo_kernels.probe import fast_path_obstacle, relative_error, trial

# What transformers runs in Qwen3.5's linear-attention layers, by the package that takes it over when installed.
_RECURRENT_KERNELS = {
    "fla": ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"),
    "causal_conv1d": ("causal_conv1d_fn", "causal_conv1d_update"),
}
_FLASH_PACKAGES = {"flash_attention_3": "flash_attn_interface", "flash_attention_2": "flash_attn"}
_AS_IMPORTED: dict[tuple[str, str], Callable[..., Any]] = {}


class Unavailable(Exception):
    """A path that the user asked for by name cannot be had."""


@dataclass
class Paths:
    attention: str
    shared_prompts: bool = False
    shared_keys: bool = False
    triton_head: bool = False
    cuda_graphs: bool = False
    recurrent_kernels: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def choose_paths(model: Any, bf16: bool, attention: str = "auto") -> Paths:
    """Leaves the model set up for them. The GPU's paths are for `bf16` alone."""
    packages = [name for name in _RECURRENT_KERNELS if bf16 and _switch_recurrent(model, name, on=False)]
    obstacle = fast_path_obstacle(model)
    paths = Paths(model.config._attn_implementation, not obstacle, not obstacle and can_share_keys(model.config))
    if obstacle:
        paths.warnings.append(f"it takes the plain path, which is exact but much slower: {obstacle}")
    elif bf16:
        _add_gpu_paths(model, paths, packages, attention)
    if attention != "auto" and (obstacle or not bf16):
        try:
            _set_attention(model, attention)
        except Exception as error:
            raise Unavailable(f"{attention} cannot be used: {error}") from error
    paths.attention = model.config._attn_implementation
    return paths


def hopper_trap(triton: str, capability: tuple[int, int]) -> bool:
    """These versions of Triton miscompile the backward pass of flash-linear-attention's delta rule on an H100."""
    return capability[0] == 9 and Version("3.4") <= Version(triton) < Version("3.7.1")


def _add_gpu_paths(model: Any, paths: Paths, packages: list[str], attention: str) -> None:
    # How far bf16 alone strays from fp32 says how far a sound kernel may.
    exact = trial(model, bf16=False)
    allowed = [3 * relative_error(*pair) + 0.01 for pair in zip(trial(model, bf16=True), exact, strict=True)]

    def works(name: str, switch_on: Callable[[], object] = lambda: None, **options: Any) -> bool:
        try:
            switch_on()
            errors = [relative_error(*pair) for pair in zip(trial(model, True, **options), exact, strict=True)]
            if all(error <= limit for error, limit in zip(errors, allowed, strict=True)):
                return True
            cause = f"it differs from its plain twin by {max(errors):.2g}"
        except Exception as error:  # Compilers, drivers and downloads each have errors of their own.
            cause = " ".join(str(error).split())[:300] or type(error).__name__
        paths.warnings.append(f"{name} is off: {cause}")
        return False

    capability = torch.cuda.get_device_capability(model.device) if model.device.type == "cuda" else (0, 0)
    for package in packages:
        if package == "fla" and hopper_trap(metadata.version("triton"), capability) and not find_spec("tilelang"):
            paths.warnings.append("fla is off: on this GPU it needs Triton 3.7.1 or later, which torch 2.13 brings")
        elif works(package, lambda: _switch_recurrent(model, package, on=True)):  # noqa: B023 (called at once)
            paths.recurrent_kernels.append(package)
        else:
            _switch_recurrent(model, package, on=False)

    # With `kernels` installed, transformers fetches a built flash-attention in place of a missing package.
    offered = [name for name, package in _FLASH_PACKAGES.items() if find_spec(package) or find_spec("kernels")]
    offered = [name for name in offered if capability[0] == 9 or (capability[0] >= 8 and name.endswith("2"))]
    for name in offered if attention == "auto" else [attention]:
        if works(name, lambda: _set_attention(model, name)):  # noqa: B023
            break
        model.config._attn_implementation = paths.attention
        if attention != "auto":
            raise Unavailable(f"{paths.warnings[-1]}. `grpo doctor` says what to install.")

    paths.triton_head = bool(find_spec("triton")) and works("the Triton head", triton=True)
    paths.cuda_graphs = paths.shared_keys and works("decoding by CUDA graphs", lines=StaticLines(graphs=True))


def _set_attention(model: Any, name: str) -> None:
    before = model.config._attn_implementation
    model.set_attn_implementation(name)
    if name != before == model.config._attn_implementation:  # transformers may only log that it cannot.
        raise ValueError("this model cannot change its attention")


def _switch_recurrent(model: Any, package: str, on: bool) -> bool:
    """Whether this model has functions that the package serves, and the package is installed."""
    module = sys.modules[type(model).__module__]
    if not find_spec(package) or not all(hasattr(module, name) for name in _RECURRENT_KERNELS[package]):
        return False
    for name in _RECURRENT_KERNELS[package]:
        function = _AS_IMPORTED.setdefault((module.__name__, name), getattr(module, name))
        setattr(module, name, function if on else inspect.unwrap(function))
    return True
