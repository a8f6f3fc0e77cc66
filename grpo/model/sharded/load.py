"""From a model in the host's memory to a sharded policy, with those of the fast paths that survive the splitting."""

import copy
import ctypes
import platform
from contextlib import suppress
from typing import Any

import torch

from grpo.config import Config
from grpo.model import adapters
from grpo.model.processes import Processes
from grpo.model.sharded.policy import ShardedPolicy, flat_score
from grpo.model.sharded.shards import Shards
from grpo.model.tokens import Tokenization
from grpo_kernels.attention import can_share_keys
from grpo_kernels.gpu import flash, recurrent
from grpo_kernels.gpu.frozen import keep_narrow
from grpo_kernels.layers import speed_up_layers
from grpo_kernels.linear import HAS_BF16
from grpo_kernels.packed import can_pack, packed_score
from grpo_kernels.paths import Paths, choose_paths, use_attention
from grpo_kernels.probe import Probe, Scorer
from grpo_kernels.score import plain_score, score

# How far a path's log-probabilities may be from the plain ones, as a root mean square in nats
FP32_TOLERANCE, BF16_TOLERANCE = 1e-3, 0.1
M_MMAP_THRESHOLD, LARGE_BLOCK = -3, 2**17  # glibc's name for the setting, and bytes


def sharded_policy(
    model: Any, config: Config, text: Tokenization, processes: Processes, bf16: bool, budget: int
) -> ShardedPolicy:
    device, inner = processes.accelerator.device, adapters.unwrap(model.eval())
    paths = _choose_kernels(inner, config.attn_implementation, processes, bf16)
    if bf16:
        keep_narrow(model)
    elif device.type == "cpu":
        speed_up_layers(model)
    shards, probe = Shards(model, device, bf16), Probe.in_tokens_of(text.tokenizer)

    def agrees(scorer: Scorer) -> bool:
        return all(processes.gather(_agrees(scorer, inner, probe, bf16)))

    paths.shared_prompts = agrees(score)
    paths.shared_keys = paths.shared_prompts and can_share_keys(inner.config)
    has_flat_attention = paths.attention == "sdpa" or flash.is_on(inner.config)
    shares = can_pack(inner.config) and has_flat_attention and agrees(flat_score)
    paths.packed_rows = shares and device.type == "cpu" and agrees(packed_score)
    if not shares:
        paths.warnings.append("sharded, it takes the plain path, which is exact but reads a prompt once for each reply")
    for warning in paths.warnings:
        processes.say(f"Warning: {config.model}: {warning}.")
    if config.cpu_bf16 and HAS_BF16 and device.type == "cpu":
        speed_up_layers(model, bf16=True)
        paths.bf16_products = True
    return ShardedPolicy(model, text, processes, bf16, budget, paths, None, shards=shards, shares_in_update=shares)


def give_back_freed_memory(device: torch.device) -> None:
    """Each gathered layer would leave a hole in glibc's heap, and the holes would outgrow all that sharding saves."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, LARGE_BLOCK)


def _choose_kernels(model: Any, attention: str, processes: Processes, bf16: bool) -> Paths:
    """The trial needs a whole model on one device, so a miniature stands in. A kernel must pass on every process."""
    tried = Paths(model.config._attn_implementation)
    if bf16 and (miniature := _miniature(model, processes.accelerator.device)):
        tried = choose_paths(miniature, bf16, attention, graphs=False)
    elif attention != "auto":
        tried.attention = attention
    everywhere = processes.gather(tried)
    if all(paths.attention == tried.attention for paths in everywhere):
        if tried.bounds:  # It has been tried, and transformers would warn of a model that is on the host, in fp32.
            model.config._attn_implementation = tried.attention
        else:
            use_attention(model, tried.attention)
    packages = [name for name in recurrent.FUNCTIONS if all(name in paths.recurrent_kernels for paths in everywhere)]
    for package in recurrent.FUNCTIONS:
        recurrent.switch(model, package, on=package in packages)
    warnings = list(dict.fromkeys(warning for paths in everywhere for warning in paths.warnings))
    return Paths(model.config._attn_implementation, recurrent_kernels=packages, bounds=tried.bounds, warnings=warnings)


def _miniature(model: Any, device: torch.device) -> Any:
    """Random weights, for the first few layers and a small vocabulary, or None if its config cannot be cut so."""
    config = copy.deepcopy(model.config)
    text = config.get_text_config()
    kinds = getattr(text, "layer_types", None) or []
    depth = max(map(kinds.index, kinds), default=0) + 1  # One layer of each kind, at least
    with suppress(AttributeError, ValueError), device:
        text.update({"num_hidden_layers": depth, "vocab_size": 256, "pad_token_id": None})
        text.update({"layer_types": kinds[:depth]} if kinds else {})
        return type(model)(config).float().eval()
    return None


@torch.no_grad()
def _agrees(scorer: Scorer, model: Any, probe: Probe, bf16: bool) -> bool:
    rows = probe.prompts, [completion[:16] for completion in probe.long]  # Of like length, as padding counts as right
    with torch.autocast(model.device.type, torch.bfloat16, enabled=bf16):
        expected, _ = plain_score(model, *rows, 1.0)
        try:
            found, _ = scorer(model, *rows, 1.0)
        except Exception:  # An architecture that we have never seen can fail in any way.
            return False
    return bool((found - expected).square().mean().sqrt() <= (BF16_TOLERANCE if bf16 else FP32_TOLERANCE))
