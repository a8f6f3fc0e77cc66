"""SmolLM as a GGUF file, for Ollama.

Ollama can import the safetensors itself, but does not know this family's way of splitting text. It then cuts a prompt
into other tokens than training did, and a small student's answers change. A GGUF file names the way.
"""

import json
from pathlib import Path
from typing import Any

import gguf

from grpo.model.tokens import Text


def needs_gguf(model: Any, text: Text) -> bool:
    splitting = json.loads(text.tokenizer.backend_tokenizer.to_str())["pre_tokenizer"] or {}
    steps = splitting.get("pretokenizers", [splitting])
    like_gpt2 = [step.get("type") for step in steps] in (["Digits", "ByteLevel"], ["ByteLevel"])
    return like_gpt2 and model.config.model_type == "llama" and model.config.rope_parameters["rope_type"] == "default"


def write_gguf(model: Any, text: Text, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_tokenizer(writer, text, config.vocab_size)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if ".q_proj." in name or ".k_proj." in name:
            # Rotary pairs are a head's two halves here, and neighbours there.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(str(names.get_name(name, try_suffixes=(".weight", ".bias"))), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, text: Text, size: int) -> None:
    tokenizer, kinds = text.tokenizer, gguf.TokenType
    backend = json.loads(tokenizer.backend_tokenizer.to_str())
    tokens = {id_: token for token, id_ in tokenizer.get_vocab().items()}
    added = {own["id"]: kinds.CONTROL if own["special"] else kinds.USER_DEFINED for own in backend["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if backend["pre_tokenizer"]["type"] == "Sequence" else "gpt-2")
    writer.add_token_list([tokens.get(id_, f"[PAD{id_}]") for id_ in range(size)])
    writer.add_token_types([added.get(id_, kinds.NORMAL if id_ in tokens else kinds.UNUSED) for id_ in range(size)])
    writer.add_token_merges([own if isinstance(own, str) else " ".join(own) for own in backend["model"]["merges"]])
    writer.add_eos_token_id(text.closing_id([]))
    writer.add_add_bos_token(text.encode("a")[0] == tokenizer.bos_token_id)
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
