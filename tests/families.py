"""Every chat template that TRL ships, each with a small tokenizer that has its tokens."""

import re
from pathlib import Path

import torch
import transformers as hf
import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from grpo.model.tokens import Tokenization
from tests import tiny

TEMPLATES = {path.stem: path for path in sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))}
KINDS = "bytes", "pieces"
_SPECIAL = (
    r"<\|[\w\"]+\|>|<\|\w+>|<\w+\|>|<\uff5c(?!DSML)[^\uff5c]+\uff5c>|<\w+_of_(?:turn|utterance)>|\[/?[A-Z_]{4,}\]"
)
_ORDINARY = r"</?(?:think|tool_call|tool_response|function_calls)>"
_BUILT_BY_THE_TEMPLATE = {"phi4_mini": ["<|user|>", "<|system|>", "<|tool|>"]}


def tokenizer(name, kind="bytes"):
    source = TEMPLATES[name].read_text()
    core = _sentencepiece() if kind == "pieces" else _byte_level()
    built = [token for family, tokens in _BUILT_BY_THE_TEMPLATE.items() if name.startswith(family) for token in tokens]
    core.add_special_tokens(["<bos>", "<eos>", *sorted(set(re.findall(_SPECIAL, source))), *built])
    core.add_tokens(sorted(set(re.findall(_ORDINARY, source))))
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<bos>", eos_token="<eos>", chat_template=source)


def save(folder, name, kind="bytes", weights=True, model_type="llama", **settings):
    made = tokenizer(name, kind)
    ids = {"vocab_size": len(made), "eos_token_id": made.eos_token_id, "bos_token_id": None, "pad_token_id": None}
    config = hf.AutoConfig.for_model(model_type, **tiny.SIZES | ids | {"max_position_embeddings": 8192} | settings)
    torch.manual_seed(0)
    (hf.AutoModelForCausalLM.from_config(config) if weights else config).save_pretrained(folder)
    made.save_pretrained(folder)
    return str(folder)


def text(folder, name, kind="bytes", **options):
    return Tokenization(save(folder, name, kind, weights=False), options)


def _byte_level():
    core = Tokenizer(models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return core


def _sentencepiece():
    """As Llama 2's: a text begins with a space, which decoding takes off again."""
    pieces = ["<unk>", "\u2581", *map(chr, range(33, 127)), *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("\u2581", letter) for letter in "ABCI"]
    pieces += map("".join, merges)
    vocab = {piece: number for number, piece in enumerate(pieces)}
    core = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    core.decoder = decoders.Sequence(list(steps))
    return core
