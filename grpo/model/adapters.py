"""LoRA and QLoRA, through peft and bitsandbytes, which are imported only when asked for."""

import os
from importlib.util import find_spec
from typing import Any

import torch

from grpo.config import Config
from grpo.errors import SetupError


def quantization(config: Config, adapted: bool, bf16: bool) -> dict[str, Any]:
    """What to add to `from_pretrained`. Called first, so it also finds a missing package before weights load."""
    if (config.lora_alpha or config.lora_target_modules) and not adapted:
        raise SetupError("lora_alpha and lora_target_modules do nothing without an adapter: set lora_r")
    if config.load_in_4bit and not adapted:
        raise SetupError("load_in_4bit freezes the model, so it needs an adapter to train: set lora_r")
    for package, needed in (("peft", adapted), ("bitsandbytes", config.load_in_4bit)):
        if needed and not find_spec(package):
            raise SetupError(f'this run needs {package}: install the "peft" extra, or run `pip install {package}`')
    if not config.load_in_4bit:
        return {}
    from transformers import BitsAndBytesConfig

    dtype = torch.bfloat16 if bf16 else torch.float32
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    return {"quantization_config": four_bits}


def attach(model: Any, config: Config, saved: str | None) -> Any:
    """`model` with the saved adapter, or with a new one."""
    from peft import LoraConfig, PeftModel, get_peft_model

    if saved:
        model = PeftModel.from_pretrained(model, saved, is_trainable=True)
        found = model.active_peft_config
        for key, has in (("lora_r", found.r), ("lora_alpha", found.lora_alpha)):
            asked = getattr(config, key)
            if asked and asked != has:
                raise SetupError(f"{key} is {asked}, but the adapter in {saved} has {has}. Leave {key} unset.")
    else:
        # peft's per-architecture defaults name only attention projections, and so miss Qwen3.5's DeltaNet layers.
        targets = list(config.lora_target_modules) if config.lora_target_modules else "all-linear"
        names = [f".{name}" for name, _ in model.named_modules()]
        for target in config.lora_target_modules or ():
            if not any(name.endswith(f".{target}") for name in names):
                raise SetupError(f"lora_target_modules: {config.model} has no layer called {target!r}")
        alpha = config.lora_alpha or 2 * config.lora_r
        lora = LoraConfig(r=config.lora_r, lora_alpha=alpha, target_modules=targets, task_type="CAUSAL_LM")
        try:
            model = get_peft_model(model, lora)
        except ValueError as error:
            raise SetupError(f"lora_target_modules: {error}") from error
    if os.path.isdir(base := model.active_peft_config.base_model_name_or_path):
        model.active_peft_config.base_model_name_or_path = os.path.abspath(base)  # So that it loads from anywhere
    for module in model.modules():
        # On some CPUs, bitsandbytes would repack the weights for a kernel that has no backward pass.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    if hasattr(model.get_output_embeddings(), "lora_A"):
        raise SetupError("an adapter on the output head is not supported: leave it out of lora_target_modules")
    return model


def unwrap(model: Any) -> Any:
    """The transformers model, with any adapter's layers still in it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model
