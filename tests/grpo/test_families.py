"""The table of model families in docs/models.md. `python -m tests.grpo.test_families` prints it."""

import tempfile
from pathlib import Path

import pytest
import torch

from grpo import Config, Trainer
from grpo.model.load import _paths_for_shards
from grpo.model.template import ASKED, assistant_message
from tests import families, tiny
from tests.grpo.test_templates import a_thought_is_not_the_answer, tools_work

MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 64}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
PER_LAYER = {"vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 8, "global_head_dim": 8}
FAMILIES = {  # Its architecture, its chat template, and what a tiny one needs
    "Qwen3.5": ("qwen3_5_text", "qwen3_5_think", tiny.DELTA_NET),
    "Qwen3": ("qwen3", "qwen3", {}),
    "Qwen2.5": ("qwen2", "qwen2_5", {}),
    "SmolLM2": ("llama", "smollm2", {}),
    "Llama 3.1 and 3.2": ("llama", "llama3_2", {}),
    "DeepSeek-R1-Distill": ("llama", "deepseek_r1_distill", {}),
    "Gemma 2": ("gemma2", "gemma", tiny.WINDOW),
    "Gemma 3": ("gemma3_text", "gemma3", tiny.WINDOW),
    "Gemma 4": ("gemma4_text", "gemma4_v5", tiny.WINDOW | PER_LAYER),
    "Mistral 7B": ("mistral", "mistral_v3", {}),
    "Phi-4-mini": ("phi3", "phi4_mini", {}),
    "OLMo 3 Instruct": ("olmo3", "olmo3_instruct", tiny.WINDOW),
    "OLMo 3 Think": ("olmo3", "olmo3_think", tiny.WINDOW),
    "LFM2.5": ("lfm2", "lfm2_2_5", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "GLM-4.5": ("glm4_moe", "glm4moe", EXPERTS),
    "gpt-oss": ("gpt_oss", "gptoss", tiny.WINDOW | {"num_local_experts": 2, "num_experts_per_tok": 1}),
    "Command R": ("cohere", "cohere", {}),
    "Llama 4": ("llama4_text", None, {"intermediate_size_mlp": 64, "num_local_experts": 2}),
    "Falcon-H1": ("falcon_h1", None, MAMBA),
    "Mamba": ("mamba", None, {"state_size": 4}),
}


def row(family, folder):
    model_type, template, settings = FAMILIES[family]
    model = families.save(folder / "model", template or "smollm2", model_type=model_type, **settings)
    small = {"max_steps": 1, "prompts_per_step": 1, "num_generations": 4, "max_completion_length": 3}
    config = Config(model=model, output_dir=folder / "run", lora_r=2, learning_rate=0.01, **small)
    trainer = Trainer(config, [{"prompt": "Hi"}], lambda completion_ids, **_: list(map(sum, completion_ids)))
    before = tiny.flat(trainer.model)
    trainer.train()
    lora = "No" if before.equal(tiny.flat(trainer.model)) else "Yes"
    paths = trainer.policy.paths
    # A sharded run tries a miniature in the model's place, which must come to the same.
    assert (
        _paths_for_shards(tiny.load(model), config, torch.device("cpu"), False).shared_prompts == paths.shared_prompts
    )
    fast = "Prompts and keys" if paths.shared_keys else "Prompts" if paths.shared_prompts else "None"
    tools, thinking = text_columns(trainer.policy.text) if template else ("Not tried", "Not tried")
    return f"| {family} | {fast} | {tools} | {thinking} | {lora} |"


def text_columns(text):
    is_native = tools_work(text)
    a_thought_is_not_the_answer(text)
    shown = text.template.render([ASKED, assistant_message("A.") | {"reasoning_content": "Hm."}])
    thinks = "Hm." in shown or text.template.thoughts.left_open(text.template.opening)
    return "Its own form" if is_native else "Plain JSON", "Yes" if thinks else "It has none"


@pytest.mark.parametrize("family", FAMILIES)
def test_the_manual_says_what_works(family, tmp_path):
    assert row(family, tmp_path) in (Path(__file__).parents[2] / "docs/models.md").read_text().splitlines()


if __name__ == "__main__":
    for name in FAMILIES:
        with tempfile.TemporaryDirectory() as scratch:
            print(row(name, Path(scratch)))
