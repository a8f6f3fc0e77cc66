"""Choosing a model's fast paths at start-up. Each is tried against its plain twin, and dropped if it fails."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from typing import Any

import torch
from huggingface_hub import is_offline_mode

from grpo_kernels.attention import can_share_keys
from grpo_kernels.gpu import recurrent
from grpo_kernels.gpu.passes import Passes
from grpo_kernels.joined import can_join
from grpo_kernels.lines import ForkedLines, StaticLines
from grpo_kernels.packed import can_pack
from grpo_kernels.probe import BYTES, Probe, fast_path_obstacle, joining_agrees, packing_agrees, relative_error, trial
from grpo_kernels.score import plain_score, score

_FLASH_PACKAGES = {"flash_attention_3": "flash_attn_interface", "flash_attention_2": "flash_attn"}
MAX_ERROR = 0.25  # However much a model amplifies rounding, a result that is further off than this is of no use.


class Unavailable(Exception):
    """A path that the user asked for by name cannot be had."""


@dataclass
class Paths:
    attention: str
    shared_prompts: bool = False
    shared_keys: bool = False
    packed_rows: bool = False
    joined_decoding: bool = False
    bf16_products: bool = False
    triton_head: bool = False
    cuda_graphs: bool = False
    graphed_passes: bool = False
    recurrent_kernels: list[str] = field(default_factory=list)
    bounds: dict[str, float] = field(default_factory=dict)  # How far from fp32 each result of the trial could be
    warnings: list[str] = field(default_factory=list)


def choose_paths(model: Any, bf16: bool, attention: str = "auto", probe: Probe = BYTES, replays: bool = True) -> Paths:
    """Leaves the model set up for them. The GPU's paths are for `bf16` alone, and whole passes for `replays`."""
    packages = [name for name in recurrent.FUNCTIONS if recurrent.switch(model, name, on=False)]
    obstacle = fast_path_obstacle(model, probe)
    paths = Paths(model.config._attn_implementation, not obstacle, not obstacle and can_share_keys(model.config))
    if obstacle:
        paths.warnings.append(f"it takes the plain path, which is exact but much slower: {obstacle}")
    elif bf16:
        _add_gpu_paths(model, paths, packages, attention, probe, replays)
    elif model.device.type == "cpu" and can_pack(model.config):  # On a GPU, padding costs little.
        paths.packed_rows = packing_agrees(model, probe)
        paths.joined_decoding = can_join(model) and joining_agrees(model, probe)
    if attention != "auto" and not (paths.shared_prompts and bf16):
        try:
            _set_attention(model, attention)
        except Exception as error:
            raise Unavailable(f"{attention} cannot be used: {error}") from error
    paths.attention = model.config._attn_implementation
    return paths


def _add_gpu_paths(model: Any, paths: Paths, packages: list[str], attention: str, probe: Probe, replays: bool) -> None:
    # How far bf16 alone strays from fp32 says how far a sound kernel may.
    exact, rounded = (trial(model, probe, bf16, plain_score, ForkedLines()) for bf16 in (False, True))
    paths.bounds = {part: min(3 * relative_error(rounded[part], exact[part]) + 0.01, MAX_ERROR) for part in exact}

    def works(name: str, switch_on: Callable[[], object] = lambda: None, **options: Any) -> bool:
        try:
            switch_on()
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".* without CUDA graphs")  # Or it would pass by falling back.
                found = trial(model, probe, True, **options)
            errors = {part: relative_error(found[part], exact[part]) for part in exact}
            part = max(errors, key=lambda part: errors[part] / paths.bounds[part])
            if errors[part] <= paths.bounds[part]:
                return True
            cause = f"it differs from its plain twin by {errors[part]:.0%} in {part}, over {paths.bounds[part]:.0%}"
        except Exception as error:  # Compilers, drivers and downloads each have errors of their own.
            cause = " ".join(str(error).split())[:300] or type(error).__name__
        paths.warnings.append(f"{name} is off: {cause}")
        return False

    if not works("sharing prompts in bf16"):
        paths.shared_prompts = paths.shared_keys = False
        return

    capability = _capability(model.device)
    for package in packages:
        if (
            package == "fla"
            and recurrent.hopper_trap(metadata.version("triton"), capability)
            and not find_spec("tilelang")
        ):
            paths.warnings.append("fla is off: on this GPU it needs Triton 3.7.1 or later, which torch 2.13 brings")
        elif works(package, lambda: recurrent.switch(model, package, on=True)):  # noqa: B023 (called at once)
            paths.recurrent_kernels.append(package)
        else:
            recurrent.switch(model, package, on=False)

    # With `kernels` installed, transformers fetches a built flash-attention in place of a missing package.
    offered = [name for name, package in _FLASH_PACKAGES.items() if find_spec(package) or find_spec("kernels")]
    offered = [name for name in offered if capability[0] == 9 or (capability[0] >= 8 and name.endswith("2"))]
    for name in offered if attention == "auto" else [attention]:
        if works(name, lambda: _set_attention(model, name)):  # noqa: B023
            break
        model.config._attn_implementation = paths.attention
        if attention != "auto":
            raise Unavailable(f"{paths.warnings[-1]}. `grpo doctor` says what to install.")
        if is_offline_mode() and not find_spec(_FLASH_PACKAGES[name]):  # It is absent, and has not failed.
            paths.warnings.pop()

    paths.triton_head = bool(find_spec("triton")) and works("the Triton head", scorer=partial(score, triton=True))
    paths.cuda_graphs = paths.shared_keys and works("decoding by CUDA graphs", lines=StaticLines(graphs=True))
    if paths.cuda_graphs and replays:
        passes = Passes(token_budget=1024, patience=0)
        scorer = partial(score, read=passes.read_trees)
        paths.graphed_passes = works("replaying whole passes", scorer=scorer, read=passes.prefill)


def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def _set_attention(model: Any, name: str) -> None:
    before = model.config._attn_implementation
    model.set_attn_implementation(name)
    if name != before == model.config._attn_implementation:  # transformers may only log that it cannot.
        raise ValueError("this model cannot change its attention")
