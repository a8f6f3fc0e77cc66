"""A model for Ollama: a Modelfile, and for SmolLM, Qwen3 and Qwen3.5 the weights as a GGUF file.

Ollama can import some safetensors itself. But it takes neither Qwen's text models nor SmolLM's way of splitting text,
and would cut that one's prompts into other tokens than training did, which changes a small student's answers.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from grpo.model.tokens import Tokenization

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen3": gguf.MODEL_ARCH.QWEN3, "qwen3_5_text": gguf.MODEL_ARCH.QWEN35}
MARK = "a text that marks its place"


def write_for_ollama(model: Any, text: Tokenization, folder: Path) -> None:
    config, weights = model.config, "."
    is_known = config.model_type in ARCHITECTURES and config.rope_parameters["rope_type"] == "default"
    if is_known and _splitting(config, text):
        _write_gguf(model, text, folder / (weights := "./model.gguf"))
    (folder / "Modelfile").write_text(_modelfile(text, weights), encoding="utf-8")


def _modelfile(text: Tokenization, weights: str) -> str:
    tokens = [text.tokenizer.decode([id_]) for id_ in text.all_stop_ids]
    stops = [f"PARAMETER stop {json.dumps(token, ensure_ascii=False)}" for token in tokens]
    # Greedy, as in evaluation. Ollama's own default would also penalise the repeats that JSON is made of.
    sampling = ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    # Ollama's default is a few thousand tokens, and it cuts a longer prompt without a word.
    context = [f"PARAMETER num_ctx {text.context}"] if text.context else []
    template = _template(text) if text.tokenizer.chat_template else "{{ .Prompt }}"
    return "\n".join([f"FROM {weights}", f'TEMPLATE """{template}"""', *stops, *sampling, *context, ""])


def _template(text: Tokenization) -> str:
    """Ollama's templates are Go's, so this one is pieced together from what the chat template renders."""

    def pieces(*roles: str) -> list[str]:
        """What the template puts before, between and after such messages, as Go's literals."""
        rendered = text.template.render([{"role": role, "content": MARK} for role in roles], add_generation_prompt=True)
        if text.encode("a")[0] == text.tokenizer.bos_token_id:  # Ollama then adds it too.
            rendered = rendered.removeprefix(text.tokenizer.bos_token)
        return [f"{{{{ {json.dumps(piece, ensure_ascii=False)} }}}}" for piece in rendered.split(MARK)]

    opening, after_user, after_assistant, before_reply = pieces("user", "assistant", "user")
    with suppress(ValueError):  # Some templates have no system message.
        before_system, after_system, _ = pieces("system", "user")
        system = before_system + "{{ .System }}" + after_system
        opening = "{{ if .System }}" + system + "{{ else }}" + opening + "{{ end }}"
    is_last = "{{ if eq (len (slice $.Messages $i)) 1 }}"
    user = "{{ .Content }}" + is_last + before_reply + "{{ else }}" + after_user + "{{ end }}"
    assistant = "{{ .Content }}" + after_assistant
    turn = '{{ if eq .Role "user" }}' + user + '{{ else if eq .Role "assistant" }}' + assistant + "{{ end }}"
    return opening + "{{ range $i, $_ := .Messages }}" + turn + "{{ end }}"


def _write_gguf(model: Any, text: Tokenization, path: Path) -> None:
    config, architecture = model.config, ARCHITECTURES[model.config.model_type]
    writer, rope = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture]), config.rope_parameters
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(int(config.head_dim * rope.get("partial_rotary_factor", 1)))
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if architecture == gguf.MODEL_ARCH.QWEN35:
        _add_delta_net(writer, config)
    else:
        writer.add_head_count_kv(config.num_key_value_heads)
    _add_tokenizer(writer, text, config)

    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        theirs = names.get_name(name.replace("dt_bias", "dt_proj.bias"), try_suffixes=(".weight", ".bias"))
        writer.add_tensor(str(theirs), _rearranged(name, weight.detach(), config).contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_delta_net(writer: gguf.GGUFWriter, config: Any) -> None:
    attends = [kind == "full_attention" for kind in config.layer_types]
    writer.add_head_count_kv([config.num_key_value_heads * layer for layer in attends])
    writer.add_full_attention_interval(attends.index(True) + 1)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_bool("qwen35.ssm.v_head_reordered", True)
    writer.add_rope_dimension_sections([*config.rope_parameters.get("mrope_section", (11, 11, 10)), 0])
    writer.add_bool("qwen35.rope.mrope_interleaved", True)


def _rearranged(name: str, weight: Tensor, config: Any) -> Tensor:
    if config.model_type == "llama" and (".q_proj." in name or ".k_proj." in name):
        # Rotary pairs are a head's two halves here, and neighbours there.
        return weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    if ".linear_attn." in name:
        return _for_delta_net(name.partition(".linear_attn.")[2].removesuffix(".weight"), weight, config)
    is_offset = config.model_type == "qwen3_5_text" and name.endswith("norm.weight")  # It holds its scale less 1.
    return weight + 1 if is_offset else weight


def _for_delta_net(part: str, weight: Tensor, config: Any) -> Tensor:
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads

    def reordered(rows: Tensor) -> Tensor:
        """Value heads that share a key head are neighbours here, and a whole round of key heads apart there."""
        return rows.unflatten(0, (keys, values // keys, -1)).transpose(0, 1).flatten(0, 2)

    if part in ("in_proj_qkv", "conv1d"):
        rows, start = weight.flatten(1), 2 * keys * config.linear_key_head_dim
        return torch.cat([rows[:start], reordered(rows[start:])])
    if part == "out_proj":
        return reordered(weight.T).T
    return weight if part == "norm" else reordered(-weight.exp() if part == "A_log" else weight)


def _splitting(config: Any, text: Tokenization) -> str | None:
    """GGUF's name for how the tokenizer first cuts a text up."""
    splitting = json.loads(text.tokenizer.backend_tokenizer.to_str())["pre_tokenizer"] or {}
    steps = tuple(step.get("type") for step in splitting.get("pretokenizers", [splitting]))
    if config.model_type == "llama":
        return {("Digits", "ByteLevel"): "smollm", ("ByteLevel",): "gpt-2"}.get(steps)
    return {"qwen3": "qwen2", "qwen3_5_text": "qwen35"}[config.model_type] if "ByteLevel" in steps else None


def _add_tokenizer(writer: gguf.GGUFWriter, text: Tokenization, config: Any) -> None:
    tokenizer, kinds, size = text.tokenizer, gguf.TokenType, config.vocab_size
    backend = json.loads(tokenizer.backend_tokenizer.to_str())
    tokens = {id_: token for token, id_ in tokenizer.get_vocab().items()}
    added = {new["id"]: kinds.CONTROL if new["special"] else kinds.USER_DEFINED for new in backend["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(str(_splitting(config, text)))
    writer.add_token_list([tokens.get(id_, f"[PAD{id_}]") for id_ in range(size)])
    writer.add_token_types([added.get(id_, kinds.NORMAL if id_ in tokens else kinds.UNUSED) for id_ in range(size)])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in backend["model"]["merges"]])
    writer.add_eos_token_id(text.closing_id([]))
    writer.add_add_bos_token(text.encode("a")[0] == tokenizer.bos_token_id)
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
