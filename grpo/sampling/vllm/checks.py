"""Whether a server can sample for a policy. It is asked before any weights go, as wrong ones would crash it."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from grpo.errors import ServerError
from grpo.model.policy import Policy
from grpo.sampling.vllm.client import Client
from grpo.sampling.vllm.weights import AS_STARTED, base_name, base_of, lora_rank

DESIGN = """model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim
    num_key_value_heads num_experts layer_types sliding_window rope_parameters tie_word_embeddings""".split()


def checked_model(client: Client, policy: Policy) -> str:
    """The name or folder that the server was started on."""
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
            designs = [own.get_text_config() for own in (policy.model.config, theirs)]
            for key in DESIGN:
                if (ours := getattr(designs[0], key, None)) != getattr(designs[1], key, None):
                    return f"{name}, whose {key} is {ours} here"
            return None
    return None if is_named else name
