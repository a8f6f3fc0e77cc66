"""Choosing a model's fast paths at start-up. Each is tried against its plain twin, and dropped if it fails."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants, is_offline_mode

from grpo_kernels.attention import can_share_keys
from grpo_kernels.gpu import flash, recurrent
from grpo_kernels.gpu.graphs import can_record
from grpo_kernels.gpu.passes import Passes
from grpo_kernels.gpu.timing import replaying_wins, time_passes
from grpo_kernels.joined import can_join
from grpo_kernels.lines import ForkedLines, StaticLines
from grpo_kernels.packed import can_pack
from grpo_kernels.probe import BYTES, Probe, fast_path_obstacle, joining_agrees, packing_agrees, relative_error, trial
from grpo_kernels.score import plain_score, score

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
    replayed_tokens: int = 0  # Whole passes of up to this many are CUDA graphs.
    recurrent_kernels: list[str] = field(default_factory=list)
    bounds: dict[str, float] = field(default_factory=dict)  # How far from fp32 each result of the trial could be
    pass_seconds: dict[int, dict[str, float]] = field(default_factory=dict)  # See `time_passes`.
    warnings: list[str] = field(default_factory=list)


def choose_paths(
    model: Any, bf16: bool, attention: str = "auto", probe: Probe = BYTES, replay_budget: int = 0, graphs: bool = True
) -> Paths:
    """Leaves the model set up for them. The GPU's paths are for `bf16` alone.

    Whole passes are replayed only as far as that is faster, and never past `replay_budget` tokens.
    """
    without_hub_layers(model)
    packages = [name for name in recurrent.FUNCTIONS if recurrent.switch(model, name, on=False)]
    obstacle = fast_path_obstacle(model, probe)
    paths = Paths(model.config._attn_implementation, not obstacle, not obstacle and can_share_keys(model.config))
    if obstacle:
        paths.warnings.append(f"it takes the plain path, which is exact but much slower: {obstacle}")
    elif bf16 and (tried := _Trial(model, probe, paths)).passes("sharing prompts in bf16"):
        _add_recurrent_kernels(tried, packages)
        _add_attention(tried, attention)
        with_triton = partial(score, triton=True)
        paths.triton_head = bool(find_spec("triton")) and tried.passes("the Triton head", scorer=with_triton)
        if graphs and paths.shared_keys:
            _add_graphs(tried, replay_budget)
    elif bf16:
        paths.shared_prompts = paths.shared_keys = False
    elif model.device.type == "cpu" and can_pack(model.config):  # On a GPU, padding costs little.
        paths.packed_rows = packing_agrees(model, probe)
        paths.joined_decoding = can_join(model) and joining_agrees(model, probe)
    if attention != "auto" and not (paths.shared_prompts and bf16):
        use_attention(model, attention)
    paths.attention = model.config._attn_implementation
    return paths


def without_hub_layers(model: Any) -> None:
    """Undoes transformers' default of swapping layers for the Hub's kernels, which no plain twin would be free of.

    Some have no backward pass, and some cannot mix fp32 with bf16.
    """
    if getattr(model, "use_kernels", False):
        model.reset_kernels()


def use_attention(model: Any, name: str) -> None:
    before = model.config._attn_implementation
    try:
        model.set_attn_implementation(name)
    except Exception as error:  # Each implementation's package has errors of its own.
        raise Unavailable(f"{name} cannot be used: {error}") from error
    if name != before == model.config._attn_implementation:  # transformers may only log that it cannot.
        raise Unavailable(f"{name} cannot be used: this model cannot change its attention")


class _Trial:
    """Holds paths in bf16 to the plain one in fp32, and notes in `paths` why any of them fails."""

    def __init__(self, model: Any, probe: Probe, paths: Paths) -> None:
        self.model, self.paths, self._probe = model, paths, probe
        # How far bf16 alone strays from fp32 says how far a sound kernel may.
        self._exact, rounded = (trial(model, probe, bf16, plain_score, ForkedLines()) for bf16 in (False, True))
        paths.bounds = {part: min(3 * error + 0.01, MAX_ERROR) for part, error in self._errors(rounded).items()}

    def passes(self, name: str, switch_on: Callable[[], object] = lambda: None, **options: Any) -> bool:
        bounds = self.paths.bounds
        try:
            switch_on()
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".* without CUDA graphs")  # Or it would pass by falling back.
                errors = self._errors(trial(self.model, self._probe, True, casts=True, **options))
            part = max(errors, key=lambda part: errors[part] / bounds[part])
            if errors[part] <= bounds[part]:
                return True
            cause = f"it differs from its plain twin by {errors[part]:.0%} in {part}, over {bounds[part]:.0%}"
        except Exception as error:  # Compilers, drivers and downloads each have errors of their own.
            cause = " ".join(str(error).split())[:300] or type(error).__name__
        self.paths.warnings.append(f"{name} is off: {cause}")
        return False

    def _errors(self, found: dict[str, torch.Tensor]) -> dict[str, float]:
        return {part: relative_error(found[part], exact) for part, exact in self._exact.items()}


def _add_recurrent_kernels(tried: _Trial, packages: list[str]) -> None:
    model, paths = tried.model, tried.paths
    for package in packages:
        if package == "fla" and _fla_would_miscompile(model.device):
            paths.warnings.append("fla is off: on this GPU it needs tilelang, or the Triton of torch 2.13 or later")
        elif tried.passes(package, partial(recurrent.switch, model, package, on=True)):
            paths.recurrent_kernels.append(package)
        else:
            recurrent.switch(model, package, on=False)


def _add_attention(tried: _Trial, attention: str) -> None:
    model, paths = tried.model, tried.paths
    for name in flash.offered(_capability(model.device)) if attention == "auto" else [attention]:
        if tried.passes(name, partial(use_attention, model, name)):
            return
        model.config._attn_implementation = paths.attention
        if attention != "auto":
            raise Unavailable(f"{paths.warnings[-1]}. `grpo doctor` says what to install.")
        if is_offline_mode() and "/" in name and not _has_been_fetched(name):
            paths.warnings.pop()  # It is absent, and has not failed.


def _add_graphs(tried: _Trial, replay_budget: int) -> None:
    model, paths = tried.model, tried.paths
    paths.cuda_graphs = tried.passes("decoding by CUDA graphs", lines=StaticLines(graphs=True))
    is_recordable = model.config._attn_implementation == "sdpa" or flash.is_on(model.config)
    if not (paths.cuda_graphs and replay_budget and is_recordable and can_record(model)):
        return
    passes = Passes(token_budget=1024, patience=0)
    if tried.passes("replaying whole passes", scorer=partial(score, read=passes.read_trees), read=passes.prefill):
        del passes
        paths.pass_seconds = time_passes(model, replay_budget)
        won = [size for size, timing in paths.pass_seconds.items() if replaying_wins(timing)]
        paths.replayed_tokens = max(won, default=0)


def _has_been_fetched(repository: str) -> bool:
    return any(Path(constants.HF_HUB_CACHE).glob(f"*--{repository.replace('/', '--')}"))


def _fla_would_miscompile(device: torch.device) -> bool:
    return recurrent.hopper_trap(metadata.version("triton"), _capability(device)) and not find_spec("tilelang")


def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
