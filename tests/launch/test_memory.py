"""The estimate in a dry run, against what runs really hold, and the recipe that it was made for."""

import json
import platform
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

from benchmarks.models import RANDOM
from benchmarks.step import elsewhere
from grpo import Config, Trainer
from grpo.model.load import load_text, meta_model
from grpo.model.memory import Sizes, Work, estimate, total
from grpo_kernels.gpu.weights import keep_narrow
from launch.cli import main
from tests import tiny

WORK = [Work(groups=4, prompt=200, rows=8, length=300, sampled=True, held_out=100)]


def parts_of(config, device="cpu", processes=1):
    parts = estimate(meta_model(config, load_text(config)), config, WORK, device, config.beta > 0, processes)
    return {part.name: part for part in parts}


@pytest.mark.parametrize(
    "settings", [{}, {"freeze_embeddings": True}, {"lora_r": 4}, {"lora_r": 4, "load_in_4bit": True}]
)
def test_the_weights_gradients_and_moments_are_those_that_a_run_holds(settings, make_trainer):
    held = {}

    def weigh(trainer, _):
        frozen = [weight for weight in trainer.model.parameters() if not weight.requires_grad]
        frozen += [weight.quant_state.absmax for weight in frozen if hasattr(weight, "quant_state")]
        trained, states = trainer.policy.weights().values(), trainer._optimizer.state.values()
        held["frozen weights"] = sum(weight.nbytes for weight in frozen)
        held["trained weights and gradients"] = sum(weight.nbytes + weight.grad.nbytes for weight in trained)
        held["optimiser"] = sum(state["exp_avg"].nbytes + state["exp_avg_sq"].nbytes for state in states)
        reference = list(trainer.policy.reference.model.parameters())
        reference += [weight.quant_state.absmax for weight in reference if hasattr(weight, "quant_state")]
        shared = {weight.data_ptr() for weight in frozen}
        held["reference"] = sum(weight.nbytes for weight in reference if weight.data_ptr() not in shared)

    trainer = make_trainer(optim="adamw", beta=0.1, max_steps=1, on_step=weigh, **settings)
    trainer.train()
    for config in (trainer.config, replace(trainer.config, model=f"{trainer.config.output_dir}/model", lora_r=0)):
        parts = parts_of(config)
        assert {name: parts[name].size if name in parts else 0 for name in held} == held


def peak_of_a_run(config, rows):
    """Bytes. `ru_maxrss` would not do, as it begins at the peak of the process that started this one."""
    torch.set_num_threads(1)
    Trainer(config, rows, tiny.low_ids).train()
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc" or torch.cuda.is_available(), reason="fitted to glibc, on a CPU")
@pytest.mark.parametrize("lora_r", [0, pytest.param(16, marks=pytest.mark.slow)])
def test_the_estimate_is_within_15_percent_of_a_measured_peak(lora_r, tmp_path):
    layout = RANDOM["random:smollm2-135m"]()
    layout.update({"num_hidden_layers": 8, "vocab_size": tiny.VOCAB})
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(layout).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    rows = [{"prompt": letter * 300} for letter in "ab"]
    small = {"max_steps": 2, "prompts_per_step": 2, "num_generations": 8, "max_completion_length": 24}
    config = Config(model=str(tmp_path / "model"), output_dir=tmp_path / "run", lora_r=lora_r, beta=0.04, **small)
    work = Work(groups=2, prompt=300, rows=8, length=24, sampled=True)
    program, *rest = estimate(meta_model(config, load_text(config)), config, [work], "cpu", reference=True)
    assert total(rest) > program.size  # Or the constant for Python and its libraries would decide the test.
    assert total([program, *rest]) == pytest.approx(elsewhere(peak_of_a_run, config, rows), rel=0.15)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe", "gemma4_text"])
def test_frozen_weights_on_a_gpu_are_counted_as_they_would_be_held(kind, dtype):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind), dtype=dtype)
    sizes = Sizes.of(model.requires_grad_(False))
    keep_narrow(model)
    assert 4 * sizes.frozen - 2 * sizes.narrow == sum(weight.nbytes for weight in model.parameters())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_frozen_embeddings_need_less_memory_and_are_not_taken_for_an_adapter(device, model_folder):
    whole, frozen = (parts_of(Config(model=model_folder(), freeze_embeddings=on), device) for on in (False, True))
    assert total(frozen.values()) < total(whole.values())
    assert {part.remedy for part in frozen.values()} <= {part.remedy for part in whole.values()}


def test_a_dry_run_passes_a_model_that_it_cannot_size(model_folder, sums, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Sizes, "of", lambda model: model.config.no_such_size)
    settings = ["--set", f"train.model={model_folder()}", "--set", "train.max_completion_length=8"]
    assert main(["train", "gsm8k", "--dry-run", "--out", str(tmp_path / "run"), *sums, *settings]) == 0
    assert "no estimate of memory" in capsys.readouterr().out


@pytest.fixture
def large(tmp_path):
    """All that a dry run reads of Qwen3-14B, with a tokenizer that makes prompts four times as long."""
    config = RANDOM["random:qwen3-14b"]()
    config.dtype = torch.bfloat16
    config.save_pretrained(tmp_path / "large")
    tokenizer = tiny.tokenizer()
    tokenizer.model_max_length = config.max_position_embeddings
    tokenizer.save_pretrained(tmp_path / "large")
    save_file({"stand-in": torch.zeros(1)}, tmp_path / "large/model.safetensors")
    return str(tmp_path / "large")


@pytest.fixture
def sums(tmp_path):
    """The settings that put these rows in the place of the hub's."""
    for name, numbers in (("train", range(8)), ("eval", range(8, 12))):
        rows = [{"question": f"{n} + 1?", "answer": str(n + 1), "completion": f"Answer: {n + 1}"} for n in numbers]
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [word for name in ("train", "eval") for word in ("--set", f"problems.{name}={tmp_path / name}.jsonl")]


def test_the_14b_recipe_is_estimated_to_fit_and_not_without_its_settings(large, sums, tmp_path, capsys):
    def on_a_gpu(*settings):
        overrides = [word for item in (f"model={large}", *settings) for word in ("--set", f"train.{item}")]
        assert main(["train", "qlora-14b", "--dry-run", "--out", str(tmp_path / "run"), *sums, *overrides]) == 0
        size, largest = re.search(r"on a GPU, an estimate: (\S+) GB.*\n(.*)", capsys.readouterr().out).groups()
        return float(size), largest

    assert 12 < on_a_gpu("beta=0.02")[0] < 20
    size, largest = on_a_gpu("load_in_4bit=false")
    assert size > 30 and "frozen weights" in largest and "set load_in_4bit" in largest
    size, largest = on_a_gpu("activation_checkpointing=false", "token_budget=4096")
    assert size > 20 and "activations" in largest and "lower token_budget" in largest
    assert not (tmp_path / "run").exists()


def test_the_trust_regions_copy_counts_where_it_outweighs_the_activations(large):
    plain, bounded = (parts_of(Config(model=large, token_budget=512, trust_region=bound)) for bound in (0, 0.2))
    assert bounded["the weights before a step"].size == bounded["trained weights and gradients"].size / 2
    assert "activations" not in bounded and total(bounded.values()) > total(plain.values())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "remedy",
    [{"token_budget": 512}, {"activation_checkpointing": True}, {"lora_r": 2}, {"beta": 0.0}, {"sharding": "full"}],
    ids=lambda remedy: next(iter(remedy)),
)
def test_each_remedy_is_named_and_lowers_the_estimate(remedy, device, large):
    config = Config(model=large, beta=0.1, token_budget=4096)
    before, after = (parts_of(each, device, 2).values() for each in (config, replace(config, **remedy)))
    assert total(after) < total(before) and any(next(iter(remedy)) in part.remedy for part in before)


def test_the_14b_recipes_stages_on_a_tiny_model(model_folder, sums, tmp_path, monkeypatch):
    def command(*words, model, settings=()):
        small = (f"model={model}", "max_steps=2", "warmup_steps=0", "prompts_per_step=2", "max_completion_length=12")
        overrides = [f"train.{item}" for item in small] + list(settings)
        assert main([*words, *sums, *(word for item in overrides for word in ("--set", item))]) == 0

    monkeypatch.chdir(tmp_path)
    # A random model answers nothing rightly, but sometimes keeps to one word.
    gate = "reward.verifiers.1.words=1"
    command("train", "qlora-14b", "--out", "sft", model=model_folder("qwen3"), settings=["train.objective=sft"])
    command("problems", "pairs", "qlora-14b", "--out", "pairs.jsonl", model="sft", settings=[gate])
    command(
        "train",
        "qlora-14b",
        "--out",
        "dpo",
        model="sft",
        settings=["train.objective=dpo", "problems.pairs=pairs.jsonl"],
    )
    command("train", "qlora-14b", "--out", "grpo", model="dpo", settings=[gate, "train.beta=0.02"])
    adapters = {(tmp_path / stage / "model/adapter_model.safetensors").read_bytes() for stage in ("sft", "dpo", "grpo")}
    assert len(adapters) == 3 and "violated" in tiny.lines(tmp_path / "grpo/metrics.jsonl")[0]
