"""Giving a server the policy's weights, through a folder that both can see.

The server keeps a label of what it holds: "BASE|CHECKSUMS", with a checksum from each process. So nothing is
remembered here, and a resumed run, a restarted server and one that another run has used all need no special care.
"""

import hashlib
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, logging

from grpo.errors import ServerError, SetupError
from grpo.model.adapters import adapter_of, unwrap
from grpo.model.policy import Policy
from grpo.model.processes import Processes
from grpo.sampling.vllm.client import BRIEF, POLL, Client

AS_STARTED, TRAINED = "default", "trained"  # Bases. The first is what vLLM calls the weights that it starts with.
BEYOND_VLLM = """rank_pattern alpha_pattern modules_to_save trainable_token_indices use_dora bias lora_bias
    layer_replication alora_invocation_tokens""".split()  # Of a LoraConfig's settings
ADAPTER = "policy"  # Its name on the server
DESIGN = """model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim
    num_key_value_heads num_experts layer_types sliding_window rope_parameters tie_word_embeddings""".split()


def label_on(client: Client) -> str:
    return str(client.get("/weight_info")["weight_version"])


def wait_for(client: Client, processes: Processes, seconds: float) -> None:
    """Every process must make the call. They hear of each try, so none waits for another beyond `ddp_timeout`."""
    end = time.monotonic() + seconds

    def is_up() -> bool:
        if not (answers := client.is_up()) and time.monotonic() > end:
            raise client.fault(f"has not answered for {seconds:g} s (vllm_server_timeout)")
        return answers

    if not processes.on_main(is_up):
        processes.say(f"Waiting up to {seconds:g} s for the vLLM server at {client.url}.")
        while not processes.on_main(is_up):
            time.sleep(POLL)


def sync(client: Client, policy: Policy, patience: float) -> None:
    """Every process must make the call."""
    on_main = policy.processes.on_main
    label = f"{base_of(policy)}|{','.join(policy.processes.gather(checksum(policy)))}"
    wait_for(client, policy.processes, patience)
    if on_main(lambda: _holds(client, label)):
        return
    started_on = on_main(lambda: checked_model(client, policy))
    folder = Path(on_main(_writing()(lambda: tempfile.mkdtemp(prefix="grpo-vllm-"))))
    try:
        on_main(_writing()(lambda: policy.save(folder / "policy")))
        on_main(lambda: _load(client, policy, folder, started_on, label))
    finally:
        if policy.processes.is_main:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _writing() -> Iterator[None]:
    """A full disk is an error after which the run is saved."""
    was_on = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()  # transformers would draw one at every step.
    try:
        yield
    except (OSError, SafetensorError) as error:
        advice = "Set TMPDIR to a folder with room for them, and run the same command again to resume."
        raise ServerError(f"cannot write the weights for vLLM: {error}. {advice}") from error
    finally:
        if was_on:
            logging.enable_progress_bar()


def _holds(client: Client, label: str) -> bool:
    with suppress(ServerError):  # `checked_model` says why.
        return label_on(client) == label
    return False


def _load(client: Client, policy: Policy, folder: Path, started_on: str, label: str) -> None:
    base, held = base_of(policy), label_on(client).rsplit("|", 1)[0]
    client.post("/update_weight_version", new_version="loading")  # In case this is cut short
    client.post("/pause?mode=wait&clear_cache=true")
    try:
        if base == TRAINED:
            _reload(client, folder / "policy")
        else:
            if base != held and base == AS_STARTED:
                _reload(client, started_on)
            elif base != held:
                _save_base(policy, folder / "base")
                _reload(client, folder / "base")
            _replace_adapter(client, folder / "policy")
    except ServerError:
        with suppress(ServerError):  # If it has died or hangs, the first error says more.
            Client(client.url, min(client.timeout / 10, BRIEF)).post("/resume")
        raise
    client.post("/resume")
    client.post("/update_weight_version", new_version=label)


def _reload(client: Client, source: Path | str) -> None:
    client.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(source)})


def _replace_adapter(client: Client, folder: Path) -> None:
    """One that was replaced by `load_inplace` would be read from its folder again later, when that is gone."""
    if any(model["id"] == ADAPTER for model in client.get("/v1/models")["data"]):
        client.post("/v1/unload_lora_adapter", lora_name=ADAPTER)
    client.post("/v1/load_lora_adapter", lora_name=ADAPTER, lora_path=str(folder))


def checked_model(client: Client, policy: Policy) -> str:
    """The name or folder that the server was started on. It is checked first, as wrong weights would crash it."""
    try:
        settings = client.get("/server_info?config_format=json")["vllm_config"]
    except ServerError:
        raise client.fault("has no route /server_info: it needs VLLM_SERVER_DEV_MODE=1") from None
    model, adapters = settings["model_config"], settings["lora_config"] or {}
    if needed := _needed_instead(model, policy):
        raise client.fault(f"serves {model['model']}, and this run needs {needed}")
    if model["logprobs_mode"] != "processed_logprobs":
        raise client.fault("leaves temperature out of its probabilities: it needs --logprobs-mode processed_logprobs")
    if adapters.get("max_lora_rank", 0) < lora_rank(policy):
        raise client.fault(f"needs --enable-lora, and a --max-lora-rank of at least {lora_rank(policy)}")
    return str(model["model"])


def _needed_instead(model: Mapping[str, Any], policy: Policy) -> str | None:
    name = base_name(policy)
    is_named = Path(name).resolve() in {Path(model[key]).resolve() for key in ("model", "served_model_name")}
    if base_of(policy) != AS_STARTED:
        # Every weight will be replaced, so the design is all that counts. A run's later stages rely on that. The name
        # is no proof of it, as the caller may have resized the model.
        with suppress(OSError, ValueError):
            theirs = AutoConfig.from_pretrained(model["model"], trust_remote_code=False, local_files_only=is_named)
            designs = [config.get_text_config() for config in (policy.model.config, theirs)]
            for key in DESIGN:
                if (ours := getattr(designs[0], key, None)) != getattr(designs[1], key, None):
                    return f"{name}, whose {key} is {ours} here"
            return None
    return None if is_named else name


# The weights as a server sees them: a base model, and perhaps an adapter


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


@_writing()
def _save_base(policy: Policy, folder: Path) -> None:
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
