"""From a name or a folder to a policy, with its adapter and its fast paths."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM

from grpo.config import Config
from grpo.errors import SetupError
from grpo.model import adapters
from grpo.model.policy import Policy
from grpo.model.processes import Processes, has_bf16_gpu
from grpo.model.sharded import splits_model
from grpo.model.sharded.load import give_back_freed_memory, sharded_policy
from grpo.model.sharded.shards import layers_of
from grpo.model.tokens import Tokenization, loading
from grpo_kernels.cache import checkpoint_activations
from grpo_kernels.gpu.casts import Casts
from grpo_kernels.gpu.frozen import keep_narrow
from grpo_kernels.gpu.passes import Passes
from grpo_kernels.layers import speed_up_layers
from grpo_kernels.linear import HAS_BF16
from grpo_kernels.lines import StaticLines
from grpo_kernels.paths import Unavailable, choose_paths
from grpo_kernels.probe import Probe

# A CPU gains little from more than a thousand tokens at once. A GPU needs several to be kept busy.
TOKEN_BUDGETS = {"cpu": 1024, "cuda": 4096}


def token_budget(config: Config, device: str) -> int:
    return config.token_budget or TOKEN_BUDGETS[device]


def load_text(config: Config) -> Tokenization:
    return Tokenization(config.model, config.chat_template_kwargs, config.trust_remote_code)


def load_policy(
    config: Config, text: Tokenization, processes: Processes, checkpoint: Path | None = None, trains: bool = True
) -> Policy:
    device = processes.accelerator.device
    if splits_model(config):
        return _load_sharded(config, text, processes, str(checkpoint or config.model))
    with seeded(config.seed):
        model = _load_model(config, text, str(checkpoint or config.model), device, _computes_in_bf16(config, device))
    return policy_of(model, config, text, processes, trains)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """A new adapter starts out the same in every process, and the caller's generators are left as they were."""
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_available() else []):
        torch.default_generator.manual_seed(seed)
        torch.cuda.manual_seed(seed)
        yield


def policy_of(model: Any, config: Config, text: Tokenization, processes: Processes, trains: bool = True) -> Policy:
    """For a model on this process's device, in fp32 but for any frozen weights."""
    device = processes.accelerator.device
    bf16 = _computes_in_bf16(config, device)
    if device.type == "cpu":
        # Loaded weights may be views of the file, whose alignment changes how products round. Copying the others too
        # would leave their memory stranded in the heaps of the threads that loaded them.
        for weight in model.parameters():
            if not weight.untyped_storage().resizable():
                weight.data = weight.data.clone()
        speed_up_layers(model)
    elif bf16:
        keep_narrow(model)
    model.eval()  # Dropout would make the policy that is trained differ from the one that sampled.
    probe = Probe.in_tokens_of(text.tokenizer)
    budget = token_budget(config, device.type)
    replays = trains and not config.activation_checkpointing  # Graphs keep their memory, of which there is then little.
    with _about_attention():
        paths = choose_paths(adapters.unwrap(model), bf16, config.attn_implementation, probe, budget if replays else 0)
    for warning in paths.warnings:
        processes.say(f"Warning: {config.model}: {warning}.")
    if config.cpu_bf16 and HAS_BF16 and device.type == "cpu":  # Only now, as the paths' trials allow for no rounding.
        speed_up_layers(model, bf16=True)
        paths.bf16_products = True
    _set_checkpointing(config, model)
    lines = StaticLines(graphs=True) if paths.cuda_graphs else None
    passes = Passes(paths.replayed_tokens) if paths.replayed_tokens else None
    casts = Casts() if bf16 and paths.shared_prompts else None
    return Policy(model, text, processes, bf16, budget, paths, lines, passes=passes, casts=casts)


@contextmanager
def _about_attention() -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        raise SetupError(f"attn_implementation: {error}") from error


def check_model(config: Config, text: Tokenization, processes: Processes) -> None:
    """Those of `load_policy`'s checks that can be made on the model's outline, with no weights."""
    bf16, adapted = _computes_in_bf16(config, processes.accelerator.device), text.base_name != config.model
    adapters.quantization(config, adapted or config.lora_r > 0, bf16)
    attention = (
        {} if config.attn_implementation == "auto" or bf16 else {"attn_implementation": config.attn_implementation}
    )
    model = meta_model(config, text, **attention)
    _set_checkpointing(config, model)
    if config.sharding == "full":
        layers_of(model)
    check_weights(Path(text.base_name))


def meta_model(config: Config, text: Tokenization, **options: Any) -> Any:
    """The model with its adapter, on the meta device."""
    trust = {"trust_remote_code": config.trust_remote_code}
    with loading(text.base_name), torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(text.base_name, **trust), **trust, **options
        )
        if text.base_name != config.model:
            adapters.with_layers_of(model, config.model)
        elif config.lora_r:
            adapters.attach(model, config, None)
    return model


def check_weights(folder: Path) -> None:
    if folder.is_dir() and not any(folder.glob("*.bin")):
        with loading(str(folder)):
            for file in list(folder.glob("*.safetensors")) or [folder / "model.safetensors"]:
                safe_open(file, "pt")  # It reads the header, and checks the size.


def _computes_in_bf16(config: Config, device: torch.device) -> bool:
    bf16 = config.bf16 and device.type == "cuda" and has_bf16_gpu()
    if "flash" in config.attn_implementation and not bf16:
        raise SetupError(f"attn_implementation: {config.attn_implementation} needs a GPU and bf16. Leave it unset.")
    return bf16


def _set_checkpointing(config: Config, model: Any) -> None:
    if config.activation_checkpointing:
        try:
            checkpoint_activations(adapters.unwrap(model))
        except NotImplementedError as error:
            raise SetupError(f"turn activation_checkpointing off for {config.model}: {error}") from error


def _load_sharded(config: Config, text: Tokenization, processes: Processes, source: str) -> Policy:
    """By way of the host's memory, as the device may have no room for the whole model."""
    device = processes.accelerator.device
    bf16 = _computes_in_bf16(config, device)
    give_back_freed_memory(device)
    with seeded(config.seed):
        model = _load_model(config, text, source, torch.device("cpu"), bf16)
    _set_checkpointing(config, model)
    with _about_attention(), seeded(config.seed):
        return sharded_policy(model, config, text, processes, bf16, token_budget(config, device.type))


def weights_dtype(stored: Any, frozen_in_bf16: bool) -> torch.dtype:
    """fp32 for weights that are trained, whatever the checkpoint holds, as bf16 would round a small update away."""
    is_narrow = torch.bfloat16 in (stored.dtype, stored.get_text_config().dtype)
    return torch.bfloat16 if frozen_in_bf16 and is_narrow else torch.float32


def _load_model(config: Config, text: Tokenization, source: str, device: torch.device, bf16: bool) -> Any:
    adapted = config.lora_r > 0 or text.base_name != config.model
    name = text.base_name if adapted else source
    options = {"trust_remote_code": config.trust_remote_code, **adapters.quantization(config, adapted, bf16)}
    with loading(name):
        dtype = weights_dtype(
            AutoConfig.from_pretrained(name, trust_remote_code=config.trust_remote_code), adapted and bf16
        )
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=device, use_kernels=False, **options)
    if adapted:
        with loading(source):
            model = adapters.attach(model, config, source if source != text.base_name else None)
    return model
