"""A policy's weights as a server sees them: a base model, and perhaps an adapter."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from grpo.errors import SetupError
from grpo.model.adapters import adapter_of, unwrap
from grpo.model.policy import Policy

AS_STARTED, TRAINED = "default", "trained"  # Bases. The first is what vLLM calls the weights that it starts with.
BEYOND_VLLM = """rank_pattern alpha_pattern modules_to_save trainable_token_indices use_dora bias lora_bias
    layer_replication alora_invocation_tokens""".split()  # Of a LoraConfig's settings


def base_name(policy: Policy) -> str:
    """A resumed model's own name is its checkpoint's, which will be deleted."""
    return str(unwrap(policy.model).config.name_or_path) if adapter_of(policy.model) else policy.text.base_name


def base_of(policy: Policy) -> str:
    """What the server must hold beneath any adapter."""
    if not adapter_of(policy.model):
        return TRAINED
    if _is_in_4_bits(policy):
        return policy.own_base or f"{base_name(policy)} in 4 bits"
    is_packed = getattr(policy.model, "is_quantized", False)  # In some other way, which vLLM must read for itself
    return policy.own_base if policy.own_base and not is_packed else AS_STARTED


def lora_rank(policy: Policy) -> int:
    """0 if there is no adapter."""
    if not (adapter := adapter_of(policy.model)):
        return 0
    if cause := adapter_obstacle(adapter):
        raise SetupError(f"{cause}. Turn use_vllm off.")
    return int(adapter.r)


def adapter_obstacle(peft_config: Any) -> str | None:
    if peft_config.peft_type != "LORA":
        return f"vLLM cannot sample from an adapter of type {peft_config.peft_type.value}"
    found = [name for name in BEYOND_VLLM if getattr(peft_config, name, None) not in (None, False, "none", [], {})]
    return f"vLLM cannot sample from an adapter that has {found[0]}" if found else None


def checksum(policy: Policy) -> str:
    """Of this process's trained weights. It reads them, as an optimiser's step, a restore or a hook leaves no mark."""
    parts = (weight.to_local() if hasattr(weight, "to_local") else weight for weight in policy.weights().values())
    sums = torch.stack([part.detach().float().view(torch.int32).sum(dtype=torch.int32) for part in parts])
    adapter = adapter_of(policy.model)
    scale = adapter and (getattr(adapter, "lora_alpha", None), getattr(adapter, "use_rslora", None))
    return hashlib.sha256(repr((sums.tolist(), scale)).encode()).hexdigest()[:16]


def save_base(policy: Policy, folder: Path) -> None:
    """What lies beneath the adapter. The caller may have merged another into it, or PiSSA taken this one out."""
    if _is_in_4_bits(policy):
        return _save_rounded_base(policy, folder)
    model = unwrap(policy.model)
    weights = {
        name.replace(".base_layer.", "."): weight for name, weight in model.state_dict().items() if "lora_" not in name
    }
    model.save_pretrained(folder, state_dict=weights)


def _save_rounded_base(policy: Policy, folder: Path) -> None:
    """vLLM has no 4-bit bitsandbytes layers. Given the values that they stand for, it computes the same."""
    folder.mkdir()
    for number, (name, weight) in enumerate(unwrap(policy.model).named_parameters()):
        if "lora_" not in name:
            name = name.replace(".base_layer.", ".")
            if policy.text.is_part_of_a_model and name.startswith("model.") and "language_model" not in name:
                name = name.replace("model.", "model.language_model.", 1)
            # A file each, so that only one is ever unpacked.
            values = _unpacked(weight).to("cpu", torch.bfloat16 if policy.bf16 else torch.float32)
            save_file({name: values.contiguous()}, folder / f"{number:05d}.safetensors", {"format": "pt"})


def _unpacked(weight: Tensor) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    state = getattr(weight, "quant_state", None)
    return dequantize_4bit(weight.data, state) if state else weight.data


def _is_in_4_bits(policy: Policy) -> bool:
    return getattr(policy.model, "is_loaded_in_4bit", False)
