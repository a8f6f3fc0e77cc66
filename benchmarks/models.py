"""Models to time: random weights at a real model's size, which need no network, and any model after its warm-up."""

from importlib.resources import files
from pathlib import Path

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks.clock import CUDA
from benchmarks.workloads import PROBLEMS, Workload, checksum, requests, tools
from grpo import Config, Trainer
from problems import student_prompt
from problems.prompt import PromptFormat, format_rows

EPISODES = str(Path(__file__).resolve().with_name("episodes.jsonl"))  # Demonstrations of the workload's own tools
COMMON = {"tie_word_embeddings": True, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
RANDOM = {
    "random:smollm2-135m": lambda: hf.LlamaConfig(
        **COMMON,
        vocab_size=49_152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
    ),
    "random:qwen3.5-0.8b": lambda: hf.Qwen3_5TextConfig(
        **COMMON,
        vocab_size=248_320,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
    ),
    "random:qwen3-14b": lambda: hf.Qwen3Config(
        **COMMON | {"tie_word_embeddings": False},
        vocab_size=151_936,
        hidden_size=5120,
        intermediate_size=17_408,
        num_hidden_layers=40,
        num_attention_heads=40,
        num_key_value_heads=8,
        head_dim=128,
    ),
    "random:qwen3.5-tiny": lambda: hf.Qwen3_5TextConfig(
        **COMMON,
        vocab_size=4096,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        linear_num_key_heads=1,
        linear_num_value_heads=1,
        layer_types=["linear_attention", "full_attention"],
    ),
}
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def save_random(name: str, folder: str) -> None:
    """With a tokenizer learnt from the quickstart's text, so that prompts have about their usual length."""
    hf.set_seed(0)
    with torch.device("cuda" if CUDA else "cpu"):
        model = hf.AutoModelForCausalLM.from_config(RANDOM[name](), dtype=torch.bfloat16)  # As models are published
    model.save_pretrained(folder, max_shard_size="4GB")
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"special_tokens": ["<pad>", "<end>", "<turn>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    texts = [student_prompt(problem)[0]["content"] for problem in PROBLEMS]
    core.train_from_iterator(texts, trainers.BpeTrainer(**options, show_progress=False))
    names = {"pad_token": "<pad>", "eos_token": "<end>", "chat_template": TEMPLATE}
    hf.PreTrainedTokenizerFast(tokenizer_object=core, **names).save_pretrained(folder)


def save_warmed_up(model: str, folder: str, workload: Workload, from_scratch: bool) -> None:
    """Taught the form of a typed reply or of an episode. Random weights need longer to learn it."""
    tokenizer = hf.AutoTokenizer.from_pretrained(model)
    if workload.taught == "calls":
        rows, settings = requests(EPISODES), {"sft_steps": 14, "sft_learning_rate": 1e-4, "prompts_per_step": 2}
        if "tool_call" not in tokenizer.chat_template:  # TRL needs a template whose calls it can read.
            tokenizer.chat_template = (files("trl") / "chat_templates" / "qwen2_5.jinja").read_text(encoding="utf-8")
    else:
        rows, settings = format_rows(PROBLEMS, 42, PromptFormat()), {}
    settings |= {"sft_steps": 60, "sft_learning_rate": 3e-4} if from_scratch else {}
    config = Config(model=model, output_dir=f"{folder}-run", max_completion_length=workload.new_tokens, **settings)
    trainer = Trainer(config, rows, checksum, tools=tools(workload), sft_dataset=rows, processing_class=tokenizer)
    trainer.warm_up()
    trainer.save_model(folder)
