"""LoRA and QLoRA, through peft and bitsandbytes, which are imported only when asked for."""

import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from grpo.config import Config
from grpo.errors import SetupError

_NESTED = "language_model"  # Where a model that also sees keeps the layers that we train
_ADAPTED_LAYER = re.compile(r"base_model\.model\.(?:model\.)?(.*)\.lora_(?:embedding_)?A")  # In a saved weight's name
_FOR_IMAGES = re.compile(r"\.(?:visual|vision_\w+|audio_\w+|multi_modal_projector)\.")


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
    from peft import LoraConfig, get_peft_model

    if saved:
        model = load_adapter(model, saved)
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
        lora.exclude_modules = None if config.lora_target_modules else _unadaptable(model) or None
        try:
            model = get_peft_model(model, lora)
        except ValueError as error:
            raise SetupError(f"lora_target_modules: {error}") from error
    return made_ready(model)


def made_ready(model: Any) -> Any:
    """A peft model, checked and fit to train."""
    if os.path.isdir(base := model.active_peft_config.base_model_name_or_path or ""):
        model.active_peft_config.base_model_name_or_path = os.path.abspath(base)  # So that it loads from anywhere
    if isinstance(targets := getattr(model.active_peft_config, "target_modules", None), set):
        # Without that, they also name the layers of a class that holds this one.
        model.active_peft_config.target_modules = {re.sub(r"^model\.(?=layers)", "", name) for name in targets}
    for module in model.modules():
        # On some CPUs, bitsandbytes would repack the weights for a kernel that has no backward pass.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    if hasattr(model.get_output_embeddings(), "lora_A"):
        raise SetupError("an adapter on the output head is not supported: leave it out of lora_target_modules")
    return model


def _unadaptable(model: Any) -> set[str]:
    """A router returns more than a linear layer does, and a Mamba mixer reads these weights itself."""
    found = set()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and "Router" in type(module).__name__:
            found.add(name)
        if re.search("Mamba|FalconH1Mixer", type(module).__name__):
            found |= {f"{name}.{layer}" for layer in ("out_proj", "dt_proj") if hasattr(module, layer)}
    return found


def load_adapter(model: Any, folder: str) -> Any:
    """Whichever class it was made on. peft would pass over weights under other names, and leave the bare model."""
    model = with_layers_of(model, folder)
    set_weights(model, folder)
    return model


def with_layers_of(model: Any, folder: str) -> Any:
    """`model` with that adapter's layers, but not yet its weights."""
    from peft import PeftConfig, get_peft_model

    config = PeftConfig.from_pretrained(folder)
    config.inference_mode, config.base_model_name_or_path = False, None  # peft fills that in again.
    is_text_alone = not any(_NESTED in name for name, _ in model.named_modules())
    if is_text_alone and isinstance(config.target_modules, str | set) and _is_nested(folder):
        layers = map(_ADAPTED_LAYER.match, _saved_weights(folder))
        config.target_modules = {layer[1] for layer in layers if layer and not _FOR_IMAGES.search(layer[0])}
        for by_layer in ("rank_pattern", "alpha_pattern"):
            pairs = getattr(config, by_layer, {}).items()
            setattr(config, by_layer, {re.sub(rf"^.*{_NESTED}\\?\.", "", name): value for name, value in pairs})
    return get_peft_model(model, config)


def set_weights(model: Any, folder: str) -> None:
    from peft import get_peft_model_state_dict, set_peft_model_state_dict

    active, saved = {"adapter_name": model.active_adapter}, _saved_weights(folder)
    needed = get_peft_model_state_dict(model, save_embedding_layers=False, **active)
    if missing := [name for name in needed if _text_name(name) not in saved]:
        raise SetupError(f"the adapter in {folder} has no weights for {missing[0]}, so it was made on another model")
    names = {_text_name(name): name for name in (*model.state_dict(), *needed)}
    if spare := [name for name in saved if "lora_" in name and name not in names and not _FOR_IMAGES.search(name)]:
        raise SetupError(f"the adapter in {folder} has {spare[0]}, for a layer that its base model lacks")
    try:
        set_peft_model_state_dict(model, {names.get(name, name): weight for name, weight in saved.items()}, **active)
    except RuntimeError as error:
        raise SetupError(f"the adapter in {folder} has other shapes than its base model") from error


def _is_nested(folder: str) -> bool:
    """Whether it was made on a model that has more than text. Ours have every weight under both names."""
    from peft import load_peft_weights

    names = load_peft_weights(folder, device="cpu").keys()
    return any(_text_name(name) not in names for name in names)


def _saved_weights(folder: str) -> dict[str, torch.Tensor]:
    from peft import load_peft_weights

    return {_text_name(name): weight for name, weight in load_peft_weights(folder, device="cpu").items()}


def add_nested_names(file: Path) -> None:
    """We train the text part of Qwen3.5, say. Its published class has the same layers under longer names."""
    weights = load_file(file)
    if not any(_NESTED in name for name in weights):
        nested = {name.replace(".model.model.", f".model.model.{_NESTED}."): value for name, value in weights.items()}
        save_file({name: weight.clone() for name, weight in nested.items()} | weights, file, {"format": "pt"})


def _text_name(name: str) -> str:
    return name.replace(f".{_NESTED}.", ".")


def adapter_of(model: Any) -> Any:
    """Its peft config, or None if it has no adapter."""
    return getattr(model, "active_peft_config", None)


def unwrap(model: Any) -> Any:
    """The transformers model, with any adapter's layers still in it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model
