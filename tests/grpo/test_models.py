"""Architectures, adapters, templates and stop tokens."""

import pytest
import torch
import transformers
import trl.chat_template_utils
from peft import PeftModel

from grpo import Config
from grpo.errors import SetupError
from grpo.model.load import load_text
from tests import tiny

CHAT = [{"role": "user", "content": "Hi"}]
IDS = torch.tensor([[5, 60, 70, 80, 90]])


def logits(model):
    return model(input_ids=IDS).logits.detach()


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_vision", "gemma2", "gemma3", "gpt2", "mamba"])
def test_a_trained_model_reloads_whole_with_the_same_logits(make_trainer, architecture, tmp_path, capsys):
    trainer = make_trainer(architecture=architecture, beta=0.1)
    start = logits(trainer.model)
    trainer.train()
    assert ("takes the plain path" in capsys.readouterr().err) == (architecture == "mamba")
    saved, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model", output_loading_info=True)
    assert not any(report.values())
    assert torch.allclose(logits(saved.eval()), logits(trainer.model), atol=1e-5)
    assert not torch.allclose(logits(saved), start, atol=1e-3)


def test_qwen3_5s_real_class_gives_us_its_language_model(make_trainer, model_folder):
    whole = transformers.Qwen3_5ForConditionalGeneration.from_pretrained(model_folder("qwen3_5_vision")).eval()
    assert torch.allclose(logits(make_trainer(architecture="qwen3_5_vision").model), logits(whole), atol=1e-5)


def test_default_adapters_reach_the_delta_net_layers_and_nothing_else_moves(make_trainer, model_folder, tmp_path):
    trainer = make_trainer(architecture="qwen3_5_vision", lora_r=4, beta=0.1, activation_checkpointing=True)
    before = {name: weight.clone() for name, weight in trainer.model.named_parameters()}
    trainer.train()
    moved = [name for name, weight in trainer.model.named_parameters() if not torch.equal(weight, before[name])]
    assert all("lora_" in name for name in moved)
    for layer in ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj", "q_proj", "down_proj"):
        assert any(f".{layer}.lora_B" in name for name in moved), layer
    assert trainer.state.log_history[1]["kl"] > 0
    saved = PeftModel.from_pretrained(tiny.load(model_folder("qwen3_5_vision")), tmp_path / "run/model")
    assert torch.allclose(logits(saved), logits(trainer.model), atol=1e-5)


def test_continuing_from_an_adapter_takes_it_as_the_reference(make_trainer, model_folder, tmp_path):
    first = make_trainer(lora_r=4, learning_rate=1.0)
    first.train()
    second = make_trainer(out="second", model=tmp_path / "run/model", beta=0.1)
    assert torch.allclose(logits(second.model), logits(first.model), atol=1e-5)
    assert not torch.allclose(logits(second.model), logits(tiny.load(model_folder())), atol=1e-2)
    second.train()
    first_kl, second_kl = (step["kl"] for step in second.state.log_history)
    assert first_kl < 1e-8 < second_kl


def test_qlora_learns_on_the_fast_path(make_trainer, capsys):
    settings = {"optim": "adamw", "learning_rate": 0.02, "max_steps": 25, "num_generations": 32, "beta": 0.001}
    trainer = make_trainer(architecture="qwen3_5", lora_r=8, load_in_4bit=True, **settings)
    assert any(type(weight).__name__ == "Params4bit" for weight in trainer.model.parameters())

    def low_share():
        return logits(trainer.model).softmax(-1)[..., : tiny.VOCAB // 2].sum(-1).mean()

    before = low_share()
    trainer.train()
    assert low_share() > before + 0.03
    assert "plain path" not in capsys.readouterr().err


def test_an_adapter_on_the_output_head_is_refused(make_trainer):
    with pytest.raises(SetupError, match="output head"):
        make_trainer(architecture="qwen3", lora_r=2, lora_target_modules=["lm_head"])


@pytest.mark.parametrize("prompt", ["Hi", "<s>Hi", CHAT], ids=["text", "text with its own", "chat"])
def test_a_prompt_has_exactly_one_bos(model_folder, prompt):
    ids = load_text(Config(model=model_folder())).encode(prompt)
    assert ids[0] == tiny.BOS and ids.count(tiny.BOS) == 1


@pytest.fixture
def qwen(tmp_path):
    """A tiny checkpoint of Qwen3.5's real class, with the real chat template as TRL ships it."""
    folder = tiny.save_model(tmp_path / "qwen", "qwen3_5_vision")
    tokenizer = tiny.tokenizer(trl.chat_template_utils.qwen3_5_nothink_chat_template)
    # The vocabulary must keep its size, so two special tokens take Qwen's names.
    tokenizer.save_pretrained(folder)
    for path in (tmp_path / "qwen").glob("tokenizer*.json"):
        path.write_text(path.read_text().replace("<end>", "<|im_end|>").replace("<turn>", "<|im_start|>"))
    transformers.GenerationConfig(eos_token_id=[200, 201], do_sample=True, top_k=1).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("thinking", "ending"), [(True, "<think>\n"), (False, "<think>\n\n</think>\n\n")])
def test_the_thinking_switch_reaches_the_template(qwen, thinking, ending):
    text = load_text(Config(model=qwen, chat_template_kwargs={"enable_thinking": thinking}))
    assert text.tokenizer.decode(text.encode(CHAT)).endswith(f"<|im_start|>assistant\n{ending}")


def test_every_stop_token_ends_a_completion_and_nothing_else_is_inherited(make_trainer, qwen):
    samples = []
    settings = {"max_steps": 1, "prompts_per_step": 1, "num_generations": 64, "max_completion_length": 100}

    def spy(rewards, groups):
        samples.extend(groups[0].samples)
        return torch.zeros_like(rewards)

    make_trainer(rows=[{"prompt": CHAT}], model=qwen, advantage_func=spy, temperature=5.0, **settings).train()
    stops = {tiny.EOS, tiny.END_OF_TURN, 200, 201}
    assert {sample.ids[-1] for sample in samples if not sample.truncated} == stops
    assert not any(stops & set(sample.ids[:-1]) for sample in samples)
    assert {len(sample.ids) for sample in samples if sample.truncated} == {100}
    assert len({sample.ids[0] for sample in samples}) > 10  # The checkpoint's top_k of 1 is ignored.
