"""Tiny random models with a byte-level tokenizer, so that tests download nothing."""

import json

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = ["<pad>", "<s>", "</s>", "<end>", "<turn>"]
PAD, BOS, EOS, END_OF_TURN, TURN = range(5)
VOCAB = len(SPECIAL) + 256
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)

IDS = {"vocab_size": VOCAB, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
# Weights are drawn wider than usual, so that attention is sharp enough for a wrong mask or position to show.
# At 0.1 training is chaotic: within four steps, rounding alone takes TRL 1e-3 away from TRL with other micro-batches.
SIZES = IDS | {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.05,
}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "head_dim": 32,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}

ARCHITECTURES = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, tie_word_embeddings=True)),
    "qwen3": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**SIZES)),
    "qwen3_5": lambda: hf.Qwen3_5ForCausalLM(hf.Qwen3_5TextConfig(**SIZES | DELTA_NET)),
    "qwen3_5_vision": lambda: hf.Qwen3_5ForConditionalGeneration(
        hf.Qwen3_5Config(text_config=SIZES | DELTA_NET, vision_config=VISION, tie_word_embeddings=True)
    ),
    "gemma2": lambda: hf.Gemma2ForCausalLM(
        hf.Gemma2Config(**SIZES, **WINDOW, final_logit_softcapping=2.0, attn_logit_softcapping=1.0)
    ),
    "gemma3": lambda: hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(**SIZES, **WINDOW)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**IDS, n_embd=32, n_layer=2, n_head=4, initializer_range=0.1)),
    "mamba": lambda: hf.MambaForCausalLM(hf.MambaConfig(**IDS, hidden_size=32, num_hidden_layers=2, state_size=4)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(**IDS, d_model=32, d_ff=48, d_kv=8, num_layers=2, num_heads=4, decoder_start_token_id=PAD)
    ),
}


def tokenizer(template=TEMPLATE):
    vocab = {token: id_ for id_, token in enumerate(SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocab, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, model_max_length=512, **names)


def save_model(folder, architecture="llama", dtype=torch.float32):
    torch.manual_seed(0)
    model = ARCHITECTURES[architecture]()
    for name, weight in model.named_parameters():
        # A fresh DeltaNet head forgets within a token, so a state lost at a fork would barely show, and the gradient
        # of its decay is mere rounding, which Adam scales up to a full step.
        if name.endswith("linear_attn.A_log"):
            weight.data.uniform_(-3, -1)
    model.to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def save_speaker(folder, replies):
    """Whatever it is asked, it says one of these, each a single token, and stops. The first is a little likelier."""
    words = tokenizer()
    words.add_tokens(replies)
    words.save_pretrained(folder)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES | {"vocab_size": len(words), "tie_word_embeddings": False}))
    for name, weight in model.named_parameters():
        weight.data.fill_("norm" in name)
    embedding, head = model.model.embed_tokens.weight.data, model.lm_head.weight.data
    embedding[:VOCAB, 0], embedding[VOCAB:, 1] = 10, 10
    head[VOCAB:, 0], head[VOCAB, 0], head[END_OF_TURN, 1] = 3, 3.01, 3
    model.generation_config.eos_token_id = [EOS, END_OF_TURN]
    model.save_pretrained(folder)
    return str(folder)


def load(folder):
    return hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False).eval()


def flat(model):
    """All weights as one vector."""
    return torch.cat([weight.detach().flatten() for _, weight in sorted(model.named_parameters())])


def relative_error(found, expected):
    assert expected.norm() > 0
    return ((found - expected).norm() / expected.norm()).item()


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def untimed(metrics):
    return metrics | {"step_time": 0, "reward_wait": 0}


def low_ids(completion_ids, **_):
    """A reward that a tiny model can learn: the share of a completion's tokens in the vocabulary's low half."""
    return [sum(id_ < VOCAB // 2 for id_ in ids) / len(ids) for ids in completion_ids]
