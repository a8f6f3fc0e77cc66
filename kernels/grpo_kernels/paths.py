"""Choosing a model's fast paths at start-up. Each is tried against its plain twin, and dropped if it fails."""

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
from grpo_kernels.gpu.passes import Passes, replaying_wins, time_passes
from grpo_kernels.joined import JoinedLines, can_join
from grpo_kernels.linear import gains_from_bf16, speed_up_layers
from grpo_kernels.lines import StaticLines, lines_for
from grpo_kernels.packed import can_pack, packed_score
from grpo_kernels.score import score
from grpo_kernels.trial import BYTES, Bf16Trial, Probe, fp32_fault, rounding_fault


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

    def accepts(self, name: str, fault: str | None) -> bool:
        """Whether a path has passed its trial. If it has not, the warnings say why."""
        if fault:
            self.warnings.append(f"{name} is off: {fault}")
        return not fault


def choose_paths(
    model: Any, bf16: bool, attention: str = "auto", probe: Probe = BYTES, replay_budget: int = 0, sharded: bool = False
) -> Paths:
    """Leaves the model set up for them. The GPU's paths are for `bf16` alone.

    Whole passes are replayed only as far as that is faster, and never past `replay_budget` tokens. With `sharded`, only
    those paths are tried that a model can take once it is split among processes.
    """
    without_hub_layers(model)
    packages = [name for name in recurrent.FUNCTIONS if recurrent.switch(model, name, on=False)]
    paths, on_cpu = Paths(model.config._attn_implementation), model.device.type == "cpu"
    if fault := fp32_fault(model, probe, score, lines_for(model)):
        paths.warnings.append(f"it takes the plain path, which is exact but much slower: {fault}")
    elif bf16:
        trial = Bf16Trial(model, probe)
        paths.bounds, paths.shared_prompts = trial.bounds, paths.accepts("sharing prompts in bf16", trial.fault())
        if paths.shared_prompts:
            _add_recurrent_kernels(paths, model, trial, packages)
            _add_attention(paths, model, trial, attention)
            if sharded:
                packs = can_pack(model.config)
                paths.packed_rows = packs and paths.accepts("packing", trial.fault(scorer=packed_score))
            else:
                _add_triton_head(paths, trial)
                _add_graphs(paths, model, trial, replay_budget)
    else:
        paths.shared_prompts = True
        if can_pack(model.config) and (on_cpu or sharded):  # On a GPU, padding costs little.
            paths.packed_rows = paths.accepts("packing", fp32_fault(model, probe, packed_score))
        if on_cpu and not sharded and can_join(model):
            paths.joined_decoding = paths.accepts("joined decoding", fp32_fault(model, probe, lines=JoinedLines()))
    if attention != "auto" and not (paths.shared_prompts and bf16):
        use_attention(model, attention)
    paths.attention = model.config._attn_implementation
    paths.shared_keys = paths.shared_prompts and can_share_keys(model.config)
    return paths


def add_bf16_products(paths: Paths, model: Any, probe: Probe) -> None:
    """For a CPU that has the instructions. It comes after the other paths, whose trials allow for no rounding."""
    if not gains_from_bf16(model):
        return
    lines = JoinedLines(bf16=True) if paths.joined_decoding else None
    fault = rounding_fault(model, probe, partial(speed_up_layers, model, bf16=True), lines)
    paths.bf16_products = paths.accepts("cpu_bf16", fault)
    speed_up_layers(model, paths.bf16_products)


def plain_paths(model: Any, attention: str) -> Paths:
    """For a model that cannot be given a trial."""
    for package in recurrent.FUNCTIONS:
        recurrent.switch(model, package, on=False)
    if attention != "auto":
        use_attention(model, attention)
    return Paths(model.config._attn_implementation)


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


def _add_recurrent_kernels(paths: Paths, model: Any, trial: Bf16Trial, packages: list[str]) -> None:
    for package in packages:
        if package == "fla" and _fla_would_miscompile(model.device):
            paths.warnings.append("fla is off: on this GPU it needs tilelang, or the Triton of torch 2.13 or later")
        elif paths.accepts(package, trial.fault(partial(recurrent.switch, model, package, on=True))):
            paths.recurrent_kernels.append(package)
        else:
            recurrent.switch(model, package, on=False)


def _add_attention(paths: Paths, model: Any, trial: Bf16Trial, attention: str) -> None:
    for name in flash.offered(_capability(model.device)) if attention == "auto" else [attention]:
        if paths.accepts(name, trial.fault(partial(use_attention, model, name))):
            return
        model.config._attn_implementation = paths.attention
        if attention != "auto":
            raise Unavailable(f"{paths.warnings[-1]}. `grpo doctor` says what to install.")
        if is_offline_mode() and "/" in name and not _has_been_fetched(name):
            paths.warnings.pop()  # It is absent, and has not failed.


def _add_triton_head(paths: Paths, trial: Bf16Trial) -> None:
    if find_spec("triton"):
        paths.triton_head = paths.accepts("the Triton head", trial.fault(scorer=partial(score, triton=True)))


def _add_graphs(paths: Paths, model: Any, trial: Bf16Trial, replay_budget: int) -> None:
    if can_share_keys(model.config):
        paths.cuda_graphs = paths.accepts("decoding by CUDA graphs", trial.fault(lines=StaticLines(graphs=True)))
    is_recordable = model.config._attn_implementation == "sdpa" or flash.is_on(model.config)
    if not (paths.cuda_graphs and replay_budget and is_recordable and can_record(model)):
        return
    passes = Passes(token_budget=1024, patience=0)
    fault = trial.fault(scorer=partial(score, read=passes.read_trees), read=passes.prefill)
    del passes  # Its graphs hold memory that the timing needs.
    if paths.accepts("replaying whole passes", fault):
        paths.pass_seconds = time_passes(model, replay_budget)
        won = [size for size, timing in paths.pass_seconds.items() if replaying_wins(timing)]
        paths.replayed_tokens = max(won, default=0)


def _has_been_fetched(repository: str) -> bool:
    return any(Path(constants.HF_HUB_CACHE).glob(f"*--{repository.replace('/', '--')}"))


def _fla_would_miscompile(device: torch.device) -> bool:
    return recurrent.hopper_trap(metadata.version("triton"), _capability(device)) and not find_spec("tilelang")


def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
