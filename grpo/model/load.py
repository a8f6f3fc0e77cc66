"""From a name or a folder to a policy, with its adapter and its fast paths."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

from grpo.config import Config
from grpo.errors import SetupError
from grpo.model import adapters
from grpo.model.policy import Policy
from grpo.model.processes import Processes, has_bf16_gpu
from grpo.model.sharded import splits_model
from grpo.model.sharded.policy import ShardedPolicy, confirm_paths
from grpo.model.sharded.shards import Shards, give_back_freed_memory, layers_of
from grpo.model.tokens import Tokenization, load_config, loading
from grpo_kernels.gpu.passes import Passes
from grpo_kernels.gpu.weights import Casts, keep_narrow
from grpo_kernels.linear import speed_up_layers
from grpo_kernels.lines import StaticLines
from grpo_kernels.paths import Paths, Unavailable, add_bf16_products, choose_paths, plain_paths
from grpo_kernels.prefix import checkpoint_activations
from grpo_kernels.trial import Probe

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
    bf16 = _computes_in_bf16(config, device)
    if splits_model(config):
        give_back_freed_memory(device)
        device = torch.device("cpu")  # The model waits on the host, as the device may have no room for all of it.
    with seeded(config.seed):
        model = _load_model(config, text, str(checkpoint or config.model), device, bf16)
    return policy_of(model, config, text, processes, trains)


def policy_of(model: Any, config: Config, text: Tokenization, processes: Processes, trains: bool = True) -> Policy:
    """Puts a loaded model on its fast paths. It must be in fp32, but for any frozen weights."""
    device, sharded = processes.accelerator.device, splits_model(config)
    bf16, budget = _computes_in_bf16(config, device), token_budget(config, device.type)
    _freeze(config, model)
    if device.type == "cpu" and not sharded:
        _copy_out_of_file(model)
    if bf16:
        keep_narrow(model)
    elif device.type == "cpu":
        speed_up_layers(model)
    model.eval()  # Dropout would make the policy that is trained differ from the one that sampled.

    inner, probe = adapters.unwrap(model), Probe.in_tokens_of(text.tokenizer)
    replays = trains and not config.activation_checkpointing  # Graphs keep their memory, of which there is then little.
    try:
        if sharded:
            paths = _paths_for_shards(inner, config, device, bf16)
        else:
            paths = choose_paths(inner, bf16, config.attn_implementation, probe, budget if replays else 0)
    except Unavailable as error:
        raise SetupError(f"attn_implementation: {error}") from error
    shards = Shards(model, device, bf16) if sharded else None
    if shards:
        confirm_paths(paths, inner, probe, processes, bf16)
    if config.cpu_bf16:
        add_bf16_products(paths, inner, probe)
    for warning in paths.warnings:
        processes.say(f"Warning: {config.model}: {warning}.")
    _set_checkpointing(config, model)

    if shards:
        return ShardedPolicy(model, text, processes, bf16, budget, paths, None, shards=shards)
    lines = StaticLines(graphs=True) if paths.cuda_graphs else None
    passes = Passes(paths.replayed_tokens) if paths.replayed_tokens else None
    casts = Casts() if bf16 and paths.shared_prompts else None
    return Policy(model, text, processes, bf16, budget, paths, lines, passes=passes, casts=casts)


def from_pretrained(name: str, frozen_in_bf16: bool, **options: Any) -> Any:
    """A whole model, with no adapter. `options` are those of transformers' function of this name."""
    dtype = weights_dtype(load_config(name, **options), frozen_in_bf16)
    with loading(name):
        return AutoModelForCausalLM.from_pretrained(name, **options | {"dtype": dtype, "use_kernels": False})


def weights_dtype(stored: Any, frozen_in_bf16: bool) -> torch.dtype:
    """fp32 for weights that are trained, whatever the checkpoint holds, as bf16 would round a small update away."""
    is_narrow = torch.bfloat16 in (stored.dtype, stored.get_text_config().dtype)
    return torch.bfloat16 if frozen_in_bf16 and is_narrow else torch.float32


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """A new adapter starts out the same in every process, and the caller's generators are left as they were."""
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_available() else []):
        torch.default_generator.manual_seed(seed)
        torch.cuda.manual_seed(seed)
        yield


def check_model(config: Config, text: Tokenization, processes: Processes) -> None:
    """Those of `load_policy`'s checks that can be made with no weights."""
    bf16 = _computes_in_bf16(config, processes.accelerator.device)
    adapters.quantization(config, _has_adapter(config, text), bf16)
    is_named = config.attn_implementation != "auto" and not bf16  # A GPU's attention is checked by running it.
    model = meta_model(config, text, attn_implementation=config.attn_implementation if is_named else None)
    _set_checkpointing(config, model)
    if config.sharding == "full":
        layers_of(model)
    check_weights(Path(text.base_name))


def meta_model(config: Config, text: Tokenization, **options: Any) -> Any:
    """The model with its adapter, on the meta device."""
    options["trust_remote_code"] = config.trust_remote_code
    with loading(text.base_name), torch.device("meta"):
        model = AutoModelForCausalLM.from_config(load_config(text.base_name, **options), **options)
        if text.base_name != config.model:
            adapters.with_layers_of(model, config.model)
        elif config.lora_r:
            adapters.attach(model, config, None)
    _freeze(config, model)
    return model


def check_weights(folder: Path) -> None:
    if folder.is_dir() and not any(folder.glob("*.bin")):
        with loading(str(folder)):
            for file in list(folder.glob("*.safetensors")) or [folder / "model.safetensors"]:
                safe_open(file, "pt")  # It reads the header, and checks the size.


def _load_model(config: Config, text: Tokenization, source: str, device: torch.device, bf16: bool) -> Any:
    """`source` is `config.model` or a checkpoint. Where either is an adapter, its base is loaded first."""
    adapted = _has_adapter(config, text)
    options = {"trust_remote_code": config.trust_remote_code, **adapters.quantization(config, adapted, bf16)}
    model = from_pretrained(text.base_name if adapted else source, adapted and bf16, device_map=device, **options)
    if not adapted:
        return model
    with loading(source):
        return adapters.attach(model, config, source if source != text.base_name else None)


def _has_adapter(config: Config, text: Tokenization) -> bool:
    return config.lora_r > 0 or text.base_name != config.model


def _computes_in_bf16(config: Config, device: torch.device) -> bool:
    bf16 = config.bf16 and device.type == "cuda" and has_bf16_gpu()
    if "flash" in config.attn_implementation and not bf16:
        raise SetupError(f"attn_implementation: {config.attn_implementation} needs a GPU and bf16. Leave it unset.")
    return bf16


def _freeze(config: Config, model: Any) -> None:
    if config.freeze_embeddings:
        model.get_input_embeddings().requires_grad_(False)
        model.get_output_embeddings().requires_grad_(False)


def _set_checkpointing(config: Config, model: Any) -> None:
    if config.activation_checkpointing:
        try:
            checkpoint_activations(adapters.unwrap(model))
        except NotImplementedError as error:
            raise SetupError(f"turn activation_checkpointing off for {config.model}: {error}") from error


def _copy_out_of_file(model: Any) -> None:
    """Loaded weights may be views of the file, whose alignment changes how a CPU's products round."""
    for weight in model.parameters():
        # Copying the others too would leave their memory stranded in the heaps of the threads that loaded them.
        if not weight.untyped_storage().resizable():
            weight.data = weight.data.clone()


def _paths_for_shards(model: Any, config: Config, device: torch.device, bf16: bool) -> Paths:
    """The trial needs a whole model on one device, so a miniature of the same architecture stands in."""
    with seeded(config.seed):
        miniature = _miniature(model, device)
    if not miniature:
        return plain_paths(model, config.attn_implementation)
    paths = choose_paths(miniature, bf16, config.attn_implementation, sharded=True)
    # Directly, as transformers would warn of flash-attention in a model that is on the host, in fp32.
    model.config._attn_implementation = paths.attention
    return paths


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
