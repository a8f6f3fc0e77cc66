"""From a model in the host's memory to a sharded policy, with those of the fast paths that survive the splitting."""

import ctypes
import platform
from typing import Any

import torch

from grpo.config import Config
from grpo.errors import SetupError
from grpo.model import adapters
from grpo.model.processes import Processes
from grpo.model.sharded.policy import ShardedPolicy
from grpo.model.sharded.scoring import flat_score
from grpo.model.sharded.shards import Shards
from grpo.model.tokens import Text
from grpo_kernels.attention import can_share_keys
from grpo_kernels.gpu import recurrent
from grpo_kernels.gpu.frozen import keep_narrow
from grpo_kernels.layers import speed_up_layers
from grpo_kernels.linear import HAS_BF16
from grpo_kernels.packed import can_pack, packed_score
from grpo_kernels.paths import Paths
from grpo_kernels.probe import Probe, Scorer
from grpo_kernels.score import plain_score, score

# How far a path's log-probabilities may be from the plain ones, as a root mean square in nats
FP32_TOLERANCE, BF16_TOLERANCE = 1e-3, 0.1
M_MMAP_THRESHOLD, LARGE_BLOCK = -3, 2**17  # glibc's name for the setting, and bytes


def sharded_policy(
    model: Any, config: Config, text: Text, processes: Processes, bf16: bool, budget: int
) -> ShardedPolicy:
    device, inner = processes.accelerator.device, adapters.unwrap(model.eval())
    _set_attention(inner, config.attn_implementation)
    for package in recurrent.FUNCTIONS:  # Nothing is trusted without its trial, and theirs needs a whole model.
        recurrent.switch(inner, package, on=False)
    if bf16:
        keep_narrow(model)
    elif device.type == "cpu":
        speed_up_layers(model)
    shards, probe = Shards(model, device, bf16), Probe.in_tokens_of(text.tokenizer)

    def agrees(scorer: Scorer) -> bool:
        return all(processes.gather(_agrees(scorer, inner, probe, bf16)))

    paths = Paths(inner.config._attn_implementation, shared_prompts=agrees(score))
    paths.shared_keys = paths.shared_prompts and can_share_keys(inner.config)
    shares = can_pack(inner.config) and agrees(flat_score)
    paths.packed_rows = shares and device.type == "cpu" and agrees(packed_score)
    if not shares:
        paths.warnings.append("sharded, it takes the plain path, which is exact but reads a prompt once for each reply")
        processes.say(f"Warning: {config.model}: {paths.warnings[-1]}.")
    if config.cpu_bf16 and HAS_BF16 and device.type == "cpu":
        speed_up_layers(model, bf16=True)
        paths.bf16_products = True
    return ShardedPolicy(model, text, processes, bf16, budget, paths, None, shards=shards, shares_in_update=shares)


def give_back_freed_memory(device: torch.device) -> None:
    """Each gathered layer would leave a hole in glibc's heap, and the holes would outgrow all that sharding saves."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, LARGE_BLOCK)


def _set_attention(model: Any, name: str) -> None:
    try:
        if name != "auto":
            model.set_attn_implementation(name)
    except Exception as error:  # Each implementation's package has errors of its own.
        raise SetupError(f"attn_implementation: {name} cannot be used: {error}") from error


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
