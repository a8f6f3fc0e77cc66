"""Exports of the target model. With `ollama` on the path, `pytest -m slow` also runs them there."""

import json
import shutil
from pathlib import Path

import gguf
import pytest
import torch
import transformers as hf

import launch
from benchmarks.ollama import under_ollama, under_transformers
from launch.cli import main
from launch.settings import RECIPES
from launch.student.card import prompt_format_of, read_card
from problems import read_problems
from tests import families, tiny

PROBLEMS = read_problems(RECIPES / "quickstart/test.jsonl")


def save_qwen(folder, family):
    """In its published class, with Qwen's template and way of splitting text, and with no weight left at 0 or 1."""
    prompt_format = "Which team should handle this? Options: Reply with JSON only: choice user assistant"
    tokenizer = hf.Qwen3_5Tokenizer().train_new_from_iterator(
        [prompt_format, *(problem.state for problem in PROBLEMS)], 600
    )
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = families.TEMPLATES["qwen3_5_nothink" if family == "qwen3_5" else family].read_text()
    ids = {"vocab_size": 640, "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "pad_token_id": None}
    sizes = tiny.SIZES | ids | {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "head_dim": 32}
    torch.manual_seed(0)
    if family == "qwen3":
        model = hf.Qwen3ForCausalLM(hf.Qwen3Config(**sizes))
    else:
        layers = {"layer_types": ["linear_attention"] * 3 + ["full_attention"], "mtp_num_hidden_layers": 1}
        heads = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
        text = sizes | tiny.DELTA_NET | layers | heads
        config = hf.Qwen3_5Config(text_config=text, vision_config=tiny.VISION, tie_word_embeddings=True)
        model = hf.Qwen3_5ForConditionalGeneration(config)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * (weight.dim() == 1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def exported(folder, family, steps):
    settings = {"train.model": save_qwen(folder / "base", family), "train.max_steps": steps, "reward.teacher": "labels"}
    settings |= {"train.learning_rate": 3e-3, "train.chat_template_kwargs.enable_thinking": False, "judge.spec": "mock"}
    launch.train("quickstart", settings | {"train.prompts_per_step": 16}, folder / "run")
    assert main(["export", str(folder / "run"), f"--out={folder}/student"]) == 0
    return str(folder / "student")


def test_an_export_of_qwen3_5_declares_only_what_it_holds(tmp_path):
    folder = exported(tmp_path, "qwen3_5", 1)
    assert json.loads(Path(folder, "config.json").read_text())["mtp_num_hidden_layers"] == 0
    file, model = gguf.GGUFReader(f"{folder}/model.gguf"), tiny.load(folder)
    tensors = {tensor.name: torch.tensor(tensor.data) for tensor in file.tensors}
    assert file.fields["qwen35.block_count"].contents() == 4 and len(tensors) == len(list(model.parameters()))
    assert tensors["blk.0.ssm_a"].equal(-model.model.layers[0].linear_attn.A_log[[0, 2, 1, 3]].exp())
    assert tensors["output_norm.weight"].equal(model.model.norm.weight + 1)
    assert "FROM ./model.gguf" in Path(folder, "Modelfile").read_text()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama")
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3"])
def test_ollama_gives_the_replies_that_transformers_does(family, tmp_path):
    folder = exported(tmp_path, family, 150)
    prompts = [prompt_format_of(read_card(folder)).prompt(problem) for problem in PROBLEMS]
    expected = under_transformers(folder, prompts)
    assert len({reply for reply, _ in expected}) >= 3  # The replies depend on the message.
    assert under_ollama(folder, prompts) == expected
