"""Architectures, adapters, templates and stop tokens."""

import pytest
import torch
import transformers
import trl.chat_template_utils
from peft import LoraConfig, PeftModel, get_peft_model

from grpo import Config
from grpo.errors import SetupError
from grpo.model.load import load_text
from grpo.sampling.given import pair
from problems import verifiers
from tests import families, tiny
from tests.scripted import script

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
    for kind in (transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText):
        saved = PeftModel.from_pretrained(kind.from_pretrained(model_folder("qwen3_5_vision")), tmp_path / "run/model")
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


@pytest.mark.parametrize(
    "targets", [["q_proj", "down_proj"], r".*(?:language|text).*(down_proj|embed_tokens)", "all-linear"]
)
def test_adapters_go_both_ways_between_qwen3_5s_classes(targets, make_trainer, model_folder, tmp_path):
    def whole():
        return transformers.Qwen3_5ForConditionalGeneration.from_pretrained(model_folder("qwen3_5_vision")).eval()

    torch.manual_seed(0)
    theirs = get_peft_model(
        whole(),
        LoraConfig(
            r=2,
            target_modules=targets,
            init_lora_weights=False,
            alpha_pattern={"model.language_model.layers.0.mlp.down_proj": 1},
        ),
    )
    theirs.save_pretrained(tmp_path / "adapter")
    trainer = make_trainer(model=tmp_path / "adapter", optim="adamw", learning_rate=0.05)
    assert torch.allclose(logits(trainer.model), logits(theirs), atol=1e-5)
    assert not torch.allclose(logits(theirs), logits(whole()), atol=1e-3)
    trainer.train()
    served = PeftModel.from_pretrained(whole(), tmp_path / "run/model")
    assert torch.allclose(logits(served), logits(trainer.model), atol=1e-5)
    assert not torch.allclose(logits(served), logits(theirs), atol=1e-3)


def test_an_adapter_that_lacks_weights_is_refused(make_trainer, model_folder, tmp_path):
    get_peft_model(tiny.load(model_folder()), LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    settings = tmp_path / "adapter_config.json"
    settings.write_text(settings.read_text().replace("q_proj", "k_proj"))
    with pytest.raises(SetupError, match=r"no weights for .*k_proj"):
        make_trainer(model=tmp_path)


def test_longrope_is_kept_within_the_length_at_which_a_batch_cannot_matter(make_trainer, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    lengths = {"original_max_position_embeddings": 64}
    model = families.save(tmp_path / "phi", "phi3", model_type="phi3", rope_parameters=rope | lengths, **lengths)
    make_trainer(rows=[{"prompt": "a" * 58}], model=model)
    with pytest.raises(SetupError, match=r"train_dataset\[0\].*LongRoPE"):
        make_trainer(rows=[{"prompt": "a" * 59}], model=model)


@pytest.mark.parametrize(
    ("row", "objective"),
    [
        ({"prompt": "Hi <new>"}, "grpo"),
        ({"prompt": CHAT, "completion": "<new>"}, "sft"),
        ({"prompt": CHAT, "candidates": ["<new>", "No"]}, "exact"),
        ({"prompt": CHAT, "chosen": "<new>", "rejected": "No"}, "dpo"),
    ],
)
def test_a_token_with_no_embedding_is_refused_by_name(row, objective, make_trainer, tmp_path):
    model, tokenizer = tiny.save_model(tmp_path / "model"), tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(model)
    with pytest.raises(SetupError, match=r"train_dataset\[0\].*'<new>'"):
        make_trainer(() if objective in ("sft", "dpo") else tiny.low_ids, [row], model=model, objective=objective)


def test_a_thought_that_the_template_opened_and_the_model_never_closes_is_not_paid(make_trainer, monkeypatch, tmp_path):
    script(monkeypatch, lambda _, noise: r"Maybe \boxed{12}" + "\n</think>\n\nAnswer: 12" * (noise < 0.5))
    model, reward = families.save(tmp_path / "model", "qwen3_5_think"), verifiers.maths().as_reward("answer")
    make_trainer(reward, [{"prompt": CHAT, "answer": 12}], model=model, max_completion_length=50).train()
    paid = {("</think>" in row["completion"], row["reward"]) for row in tiny.lines(tmp_path / "run/completions.jsonl")}
    assert paid == {(True, 1), (False, 0)}


def test_a_prefill_is_continued_as_written_in_pairs_too(tmp_path):
    text = families.text(tmp_path, "qwen3_5_think")
    assert text.spell(text.encode([*CHAT, {"role": "assistant", "content": "<think>\nHm "}])).endswith(
        "t\n<think>\nHm "
    )
    prompt = [*CHAT, {"role": "assistant", "content": "It is"}]
    chosen, _ = pair({"prompt": prompt, "chosen": " 18", "rejected": "?"}, "", text)
    assert chosen.prompt_ids == text.encode(prompt) and text.spell(chosen.ids) == " 18<|im_end|>"
