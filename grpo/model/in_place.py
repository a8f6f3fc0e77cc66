"""Training a model that the caller has loaded, or an adapter that the caller has described."""

import hashlib
from pathlib import Path
from typing import Any

import torch

from grpo.config import Config
from grpo.errors import SetupError
from grpo.model import adapters
from grpo.model.load import from_pretrained, seeded
from grpo.model.processes import has_bf16_gpu
from grpo.model.tokens import base_model_of, loading
from grpo_kernels.paths import without_hub_layers


def load(name: str, config: Config, peft_config: Any, **options: Any) -> Any:
    """A model or an adapter, with `from_pretrained`'s options."""
    base, options = base_model_of(name), {"trust_remote_code": False} | options
    is_frozen = bool(base or peft_config or config.lora_r)
    model = from_pretrained(base or name, is_frozen and config.bf16 and has_bf16_gpu(), **options)
    with loading(name):
        return adapters.load_adapter(model, name) if base else model


def adopt(model: Any, config: Config, peft_config: Any, device: torch.device) -> Any:
    """The same model, ready to train on the device, and inside a new adapter if one is asked for."""
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        given = type(model).__name__
        raise SetupError(f"model must be a causal language model from transformers or peft, not a {given}")
    if sum(map(bool, (peft_config, config.lora_r, adapters.adapter_of(model)))) > 1:
        raise SetupError("give one adapter: a peft model, or peft_config, or lora_r")
    if config.load_in_4bit:
        raise SetupError("load_in_4bit cannot be used with model or peft_config: load the model in 4 bits yourself")
    without_hub_layers(adapters.unwrap(model))  # Now, as a change of device or mode would fetch more of them.
    with seeded(config.seed):
        if peft_config:
            from peft import get_peft_model

            model = get_peft_model(model, peft_config)
        elif config.lora_r:
            model = adapters.attach(model, config, None)
    if adapters.adapter_of(model):
        _check_adapter(adapters.made_ready(model))
    elif getattr(model, "is_quantized", False):
        raise SetupError("a quantised model is frozen, so it needs an adapter to train: give peft_config")
    if not any(weight.requires_grad for weight in model.parameters()):
        raise SetupError("every weight of the model is frozen. Load an adapter with is_trainable=True.")
    # 16 bits would round a small update away. On a GPU, `keep_narrow` will see to what is frozen in bf16.
    spared = config.bf16 and has_bf16_gpu() and adapters.adapter_of(model)
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.dtype == torch.float16 or (tensor.dtype == torch.bfloat16 and not spared):
            tensor.data = tensor.data.float()
    model.config.dtype = torch.float32
    if "flash" in str(model.config._attn_implementation):  # It takes no fp32. On a GPU it is tried again, in bf16.
        adapters.unwrap(model).set_attn_implementation("sdpa")
    return model.to(device)


def restore(model: Any, folder: Path) -> None:
    """Gives the model's trained weights the values that were saved there."""
    with loading(str(folder)):
        if adapters.adapter_of(model):
            return adapters.set_weights(model, str(folder))
        # Through its class, as the names in a file are not always those in memory.
        saved = type(model).from_pretrained(folder, dtype=torch.float32, use_kernels=False, trust_remote_code=False)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.data.copy_(saved.get_parameter(name))


def fingerprint(model: Any) -> str:
    """Of which weights are trained, and a few values of each. A new adapter's random half is left out."""
    digest = hashlib.sha256()
    for name, weight in model.named_parameters():
        values = [] if "lora_A" in name else weight.data.flatten()[:8].tolist()
        digest.update(repr((name, tuple(weight.shape), weight.requires_grad, values)).encode())
    return digest.hexdigest()[:16]


def _check_adapter(model: Any) -> None:
    from peft import get_peft_model_state_dict

    if model.active_peft_config.is_prompt_learning or model.active_adapter != "default":
        raise SetupError('only an adapter that changes layers, such as LoRA, under the name "default", can be trained')
    saved = sum(weight.numel() for weight in get_peft_model_state_dict(model, save_embedding_layers=False).values())
    if sum(weight.numel() for weight in model.parameters() if weight.requires_grad) > saved:
        raise SetupError("peft would not save all the weights that are trained. List their layers in modules_to_save.")
