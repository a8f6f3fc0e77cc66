"""Training against vLLM's own server, on the CPU: `pytest -n0 -m vllm -s` installs it, and prints what it measures."""

import os
from statistics import fmean

import pytest
import torch
import transformers as hf
from peft import LoraConfig

from grpo import Config, Trainer
from grpo.errors import ServerError
from grpo.sampling.vllm import sampler, serve
from tests import tiny
from tests.grpo import sharded_script
from tests.grpo.test_sharding import assert_same_training, launch, succeed
from tests.real_vllm.install import install
from tests.vllm_stand_in import watching_gaps, worst_gap

pytestmark = pytest.mark.vllm

ENVIRONMENT = """VLLM_TARGET_DEVICE=cpu VLLM_CPU_KVCACHE_SPACE=1 VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1
    TORCH_COMPILE_DISABLE=1 VLLM_NO_USAGE_STATS=1 HF_HUB_OFFLINE=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo"""
# A batch has room for every prompt, since on a CPU vLLM crashes if it has to read a seeded one in parts.
FLAGS = "--dtype=float32 --enforce-eager -cc.custom_ops+ none --max-num-seqs=32 --max-num-batched-tokens=16384"
ROWS = [{"prompt": "This fills more than one block of the prefix cache. " * 3 + end} for end in "abcd"]
RUN = {"rows": ROWS, "max_steps": 16, "prompts_per_step": 4, "num_generations": 8, "max_completion_length": 8}
RUN |= {"optim": "adamw", "learning_rate": 0.005, "lr_scheduler_type": "constant", "temperature": 0.7, "use_vllm": True}


def save_model(folder, **sizes):
    torch.manual_seed(0)
    config = hf.Qwen3Config(**tiny.SIZES | {"hidden_size": 64, "head_dim": 32} | sizes)
    model = hf.Qwen3ForCausalLM(config)
    model.lm_head.weight.data *= 2  # An adapter leaves the head alone, and small logits would cap what it can learn.
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """A `vllm` command that runs on the CPU. It is given sleep mode's routes, but a CPU has no memory to hand back."""
    path = tmp_path_factory.mktemp("bin") / "vllm"
    words = 'for word; do shift; [ "$word" = --enable-sleep-mode ] || set -- "$@" "$word"; done'
    path.write_text(f'#!/bin/sh\n{words}\n{" ".join(ENVIRONMENT.split())} exec "{install()}" "$@" {FLAGS}\n')
    path.chmod(0o755)
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="class")
def settings(program, model):
    """One server for run after run, so each finds the last one's weights in it."""
    words = serve.command(str(program), model, 8, Config(model=model, vllm_mode="server"))
    child = serve.start(words, program.with_name("vllm.log"), 600)
    yield RUN | {"model": model, "vllm_mode": "server", "vllm_server_base_url": child.url}
    child.stop()


def learns_from_its_own_weights(make_trainer, settings):
    trainer, gaps = watching_gaps(make_trainer, **settings)
    trainer.train()
    rewards = [step["reward"] for step in trainer.state.log_history]
    gaps.append(worst_gap(trainer, trainer.generate([row["prompt"] for row in ROWS])))
    first, last = rewards[0], fmean(rewards[-3:])
    print(f"\nreward {first:.2f} to {last:.2f}, worst gap in a log-probability {max(gaps):.1e}")
    assert last > first + 0.2 and len(gaps) == 17 and 0 < max(gaps) < 1e-4


class TestServer:
    @pytest.mark.parametrize(
        "kind", [{}, {"lora_r": 8}, {"lora_r": 8, "load_in_4bit": True}], ids=["full weights", "LoRA", "QLoRA"]
    )
    def test_reward_rises_and_the_server_keeps_up(self, kind, settings, make_trainer):
        learns_from_its_own_weights(make_trainer, settings | kind)

    @pytest.mark.parametrize("kind", [{}, {"lora_r": 8}], ids=["full weights", "LoRA"])
    def test_two_sharded_processes_make_the_update_that_one_makes(self, kind, settings, tmp_path):
        case = (
            {key: value for key, value in settings.items() if "vllm" in key or key == "model"}
            | kind
            | {"samples": True}
        )
        succeed(launch([case | {"out": tmp_path / "two", "sharding": "full"}]))
        sharded_script.run(tmp_path / "one", **case)
        assert_same_training(tmp_path / "two", tmp_path / "one")
        gap = max(step["sampling/sampling_logp_difference/mean"] for step in tiny.lines(tmp_path / "two/metrics.jsonl"))
        print(f"\nsharded: worst mean gap in a log-probability {gap:.1e}")
        assert 0 < gap < 1e-4

    def test_an_adapter_brings_the_base_that_it_has_changed(self, settings, tmp_path):
        config = Config(output_dir=tmp_path, **{key: value for key, value in settings.items() if key != "rows"})
        trainer = Trainer(config, ROWS, tiny.low_ids, peft_config=LoraConfig(init_lora_weights="pissa"))
        assert worst_gap(trainer, trainer.generate(["Hi"])) < 1e-4

    def test_the_same_seed_draws_the_same(self, settings, make_trainer, tmp_path):
        for out, seed in (("a", 1), ("b", 1), ("c", 2)):
            make_trainer(**settings | {"max_steps": 2}, out=out, seed=seed).train()
        a, b, c = ((tmp_path / out / "completions.jsonl").read_text() for out in "abc")
        assert a == b != c

    def test_another_model_is_refused_and_the_server_lives(self, settings, make_trainer, tmp_path):
        with pytest.raises(ServerError, match=f"serves {settings['model']}, and this run needs"):
            make_trainer(**settings | {"model": save_model(tmp_path / "other", hidden_size=128)}).train()
        assert make_trainer(**settings, out="next").generate(["Hi"])[0].ids


def test_a_colocated_server_is_started_and_sleeps_between_steps(program, model, make_trainer, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    try:
        learns_from_its_own_weights(make_trainer, RUN | {"model": model, "lora_r": 8, "vllm_enable_sleep_mode": True})
    finally:
        sampler.stop()
    assert (tmp_path / "run/vllm.log").read_text().count("to fall asleep") == 17
