"""vLLM as the sampler, against a stand-in. `tests/real_vllm` has the real server, and `tests/parity` the correction."""

import errno
import json
import re
import subprocess
import sys
import threading
import time

import pytest
from peft import LoraConfig

from grpo import Config, GRPOConfig, GRPOTrainer, Trainer
from grpo.errors import ServerError, SetupError
from grpo.sampling.vllm import sampler, serve, sync
from grpo.sampling.vllm.client import Client
from tests import tiny
from tests.conftest import PROMPTS
from tests.grpo import sharded_script
from tests.grpo.test_processes import finish
from tests.grpo.test_sharding import assert_same_training, launch, succeed
from tests.vllm_stand_in import put_on_path, standing_in, watching_gaps, worst_gap

LORA = {"lora_r": 4, "learning_rate": 1.0}
ONE_ROW = [{"prompt": "Hi"}]  # It is read again at each step, as a prefix cache would like.


@pytest.fixture
def server(model_folder):
    with standing_in(model_folder("llama")) as server:
        yield server


@pytest.fixture
def colocated(server, tmp_path, monkeypatch):
    put_on_path(server, tmp_path, monkeypatch)
    yield server
    sampler.stop()


def test_run_after_run_each_step_samples_from_its_own_weights(server, make_trainer):
    warm_up = {"sft_dataset": [{"prompt": "a", "completion": "b"}], "sft_steps": 1, "sft_learning_rate": 0.5}
    # An adapter needs the base back that the run before it replaced.
    for out, (kind, reloads) in enumerate([(warm_up, 3), (LORA | {"load_in_4bit": True}, 1), (LORA, 1), (LORA, 0)]):
        server.calls.clear()
        trainer, gaps = watching_gaps(
            make_trainer, rows=ONE_ROW, out=str(out), temperature=0.7, **server.settings | kind
        )
        trainer.train()
        gaps.append(worst_gap(trainer, trainer.generate(["Hi"])))
        assert max(gaps) < 1e-5 and server.calls.count("completions") == 2 * 8 + 1
        assert server.calls.count("collective_rpc") == reloads and server.calls.count("pause") == 3


def test_an_adapter_samples_on_the_base_that_the_caller_has_changed(server, model_folder, tmp_path):
    merged = tiny.load(model_folder())
    merged.model.layers[0].mlp.down_proj.weight.data *= 3
    pissa = {"peft_config": LoraConfig(r=4, init_lora_weights="pissa")}
    for out, given in enumerate([{"model": merged, "peft_config": LoraConfig(r=4)}, pissa]):
        server.calls.clear()
        settings = {"max_steps": 2, "prompts_per_step": 1, "num_generations": 2, "max_completion_length": 3}
        config = Config(model=model_folder(), output_dir=tmp_path / str(out), **settings, **server.settings)
        trainer = Trainer(config, ONE_ROW, tiny.low_ids, **given)
        trainer.train()
        assert worst_gap(trainer, trainer.generate(["Hi"])) < 1e-5 and server.calls.count("collective_rpc") == 1


def test_a_model_that_the_caller_has_resized_is_not_sent(server, model_folder, tmp_path):
    model = tiny.load(model_folder())
    model.resize_token_embeddings(300, mean_resizing=False)
    config = Config(model=model_folder(), output_dir=tmp_path, max_completion_length=3, **server.settings)
    with pytest.raises(ServerError, match="whose vocab_size is 300 here"):
        Trainer(config, ONE_ROW, tiny.low_ids, model=model).train()


def test_a_server_that_goes_down_leaves_a_checkpoint_that_resumes_on_another(model_folder, make_trainer, tmp_path):
    def fail(trainer, metrics):
        first.is_down = metrics["step"] == 2

    with standing_in(model_folder()) as first, standing_in(model_folder()) as second:
        make_trainer(out="whole", max_steps=3, **first.settings).train()
        with pytest.raises(ServerError, match=r"server at http://127.0.0.1:\d+ has not answered for 0 s"):
            make_trainer(max_steps=3, on_step=fail, vllm_server_timeout=0, **first.settings).train()
        assert (tmp_path / "run/checkpoints/step-000002").is_dir()
        make_trainer(max_steps=3, **second.settings).train()
    assert second.calls.count("completions") == 8
    assert tiny.flat(tiny.load(tmp_path / "run/model")).equal(tiny.flat(tiny.load(tmp_path / "whole/model")))


def test_a_server_that_is_not_up_yet_is_awaited_aloud(server, make_trainer, capsys, monkeypatch):
    answers = iter([False, False])
    monkeypatch.setattr(Client, "is_up", lambda _: next(answers, True))
    monkeypatch.setattr(sync, "POLL", 0)
    make_trainer(max_steps=1, **server.settings).train()
    assert capsys.readouterr().err.count("Waiting up to 240 s for the vLLM server at http") == 1


@pytest.mark.slow
def test_two_processes_save_when_the_server_hangs_over_its_weights(server, model_folder, tmp_path):
    over = threading.Event()
    server.collective_rpc = lambda **_: server.calls.count("collective_rpc") == 2 and over.wait(60)
    case = {"model": model_folder(), "samples": True, "max_completion_length": 2, "save_steps": 9, "ddp_timeout": 6}
    try:
        outcomes = finish(*launch([case | server.settings | {"out": tmp_path, "sharding": "full"}]))
    finally:
        over.set()
    assert all(status == 1 and "did not answer /collective_rpc" in errors for errors, status in outcomes), outcomes
    assert (tmp_path / "checkpoints/step-000001").is_dir()


@pytest.mark.parametrize("maker", ["tempfile.mkdtemp", "transformers.PreTrainedModel.save_pretrained"])
def test_no_room_for_the_servers_weights_leaves_a_checkpoint(maker, server, make_trainer, tmp_path, monkeypatch):
    def fail_once(*_, **__):
        monkeypatch.undo()
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(ServerError, match=r"No space left on device.*TMPDIR"):
        make_trainer(on_step=lambda *_: monkeypatch.setattr(maker, fail_once), **server.settings).train()
    assert (tmp_path / "run/checkpoints/step-000001").is_dir()


def without_last(choice, keys):
    logprobs = choice["logprobs"]["token_logprobs"]
    short = {"token_ids": choice["token_ids"][:-1], "logprobs": {"token_logprobs": logprobs[:-1]}}
    return [choice | {key: short[key] for key in keys}]


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("spoil", lambda choices: [], "did not return one completion"),
        ("spoil", lambda choices: without_last(choices[0], ["logprobs"]), r"\d log-probabilities for \d tokens"),
        ("spoil", lambda choices: without_last(choices[0], ["logprobs", "token_ids"]), "not at a stop token"),
        ("lora_config", None, "needs --enable-lora"),
        ("server_info", None, "VLLM_SERVER_DEV_MODE"),
        ("load_lora_adapter", None, "answered /v1/load_lora_adapter with 404"),
    ],
)
def test_a_servers_faults_are_named(name, value, words, server, make_trainer):
    setattr(server, name, value)
    with pytest.raises(ServerError, match=words):
        make_trainer(**server.settings, **LORA).train()
    assert not server.paused


def test_weights_that_change_during_sampling_are_noticed(server, make_trainer):
    server.spoil = lambda choices: server.update_weight_version("another run's") or choices
    with pytest.raises(ServerError, match="server of its own"):
        make_trainer(**server.settings).train()


def test_another_model_gets_no_weights_unless_they_replace_all_of_its_own(model_folder, make_trainer, tmp_path):
    with standing_in(model_folder("qwen3")) as server:
        sibling = tiny.save_model(tmp_path / "sibling", "qwen3")
        for run in ({}, LORA | {"model": sibling}):
            with pytest.raises(ServerError, match=f"serves {model_folder('qwen3')}, and this run needs"):
                make_trainer(**server.settings, **run).train()
        server.model_config["logprobs_mode"] = "raw_logprobs"
        with pytest.raises(ServerError, match="--logprobs-mode"):
            make_trainer(**server.settings, model=sibling).train()
        assert "pause" not in server.calls
        server.model_config["logprobs_mode"] = "processed_logprobs"
        assert make_trainer(**server.settings, model=sibling).train()["step"] == 2


def test_another_model_is_found_out_before_the_warm_up(server, make_trainer, capsys):
    with pytest.raises(ServerError, match="and this run needs"):
        make_trainer(architecture="qwen3", sft_dataset=[{"prompt": "a", "completion": "b"}], **server.settings).train()
    assert "warm-up" not in capsys.readouterr().err


def test_an_episode_asks_the_server_for_each_turn(server, make_trainer):
    def add(a: int) -> int:
        """Add one."""
        return a + 1

    trainer = make_trainer(
        rows=[{"prompt": [{"role": "user", "content": "Go."}]}],
        tools=[add],
        **server.settings | {"max_completion_length": 90},
    )
    text, asked = trainer.policy.text, []

    def completions(prompt, max_tokens, **_):
        asked.append((len(prompt), max_tokens))
        turn = "Done." if len(asked) > 1 else json.dumps({"tool": "add", "arguments": {"a": 41}})
        ids = [*text.encode_bare(turn), tiny.END_OF_TURN]
        return {"choices": [{"token_ids": ids, "logprobs": {"token_logprobs": [-1.0] * len(ids)}}]}

    server.completions = completions
    (sample,) = trainer.generate([[{"role": "user", "content": "Go."}]])
    assert [turn["content"] for turn in sample.messages[1:]] == ["42", "Done."] and sample.inserted
    assert [sum(lengths) for lengths in asked] == [len(sample.prompt_ids) + 90] * 2


def test_the_references_baselines_do_not_displace_the_policy(server, make_trainer):
    make_trainer(objective="crpg", **server.settings).train()
    assert server.calls.count("completions") == 2 * 8 and server.calls.count("collective_rpc") == 2


@pytest.mark.slow
def test_two_processes_make_the_update_that_one_makes_though_idle_or_sharded(server, model_folder, tmp_path):
    usual = server.settings | {"model": model_folder(), "samples": True, "max_steps": 2, "max_completion_length": 3}
    cases = {"idle": usual | {"prompts_per_step": 1}, "sharded": usual | {"sharding": "full"}}
    server.skew = 1.5
    succeed(launch([case | {"out": tmp_path / name} for name, case in cases.items()]))
    # The steps, `generate` and `evaluate`. Unsharded, `generate` waits for nobody, and so uses our decoder.
    assert server.calls.count("completions") == (2 * 4 + 0 + 15) + (2 * 12 + 4 + 15)
    for name, case in cases.items():
        sharded_script.run(tmp_path / f"{name} alone", **case | {"sharding": "none"})
        assert_same_training(tmp_path / name, tmp_path / f"{name} alone")


def test_a_server_that_passes_over_the_weights_brings_a_warning(server, make_trainer):
    honest = make_trainer(out="honest", learning_rate=10.0, **server.settings)
    honest.train()
    server.collective_rpc = lambda **_: None
    deaf = make_trainer(seed=1, learning_rate=10.0, **server.settings)
    deaf.train()
    assert "vllm" in deaf.state.warnings and "vllm" not in honest.state.warnings


def test_a_colocated_server_sleeps_through_each_update(colocated, make_trainer, tmp_path):
    asleep, settings = [], {"use_vllm": True, "vllm_enable_sleep_mode": True, "vllm_gpu_memory_utilization": 0.5}
    make_trainer(on_step=lambda *_: asleep.append(colocated.asleep), **settings).train()
    (started,) = (tmp_path / "run/vllm.log").read_text().splitlines()
    assert asleep == [True, True] and "--gpu-memory-utilization=0.5 --enable-sleep-mode" in started


def test_a_server_ends_with_the_process_that_holds_its_input(colocated, tmp_path):
    child = serve.start(["vllm"], tmp_path / "log", 60)
    holder = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], stdout=child.process.stdin)
    child.process.stdin.close()
    time.sleep(0.1)
    was_up = Client(child.url, 5).is_up()
    holder.kill()
    assert was_up and holder.wait() and child.process.wait(60)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"vllm_mode": "colocate"}, "vLLM is not installed"),
        ({"vllm_mode": "colocate", "vllm_server_port": 8001}, 'unless vllm_mode is "server"'),
        ({"vllm_server_base_url": "localhost:8000"}, "must begin with http"),
        ({"vllm_server_host": "http://127.0.0.1"}, "give a whole address as vllm_server_base_url"),
        ({"vllm_server_base_url": "http://me:secret@127.0.0.1"}, "no password"),
        ({"vllm_importance_sampling_clip_min": 4}, "must be below"),
        ({"top_p": 0.9}, "need vllm_importance_sampling_correction=false"),
    ],
)
def test_a_mistake_is_found_before_the_run_begins(settings, words, make_trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(sampler, "_program", lambda: "")
    with pytest.raises(SetupError, match=words):
        make_trainer(**{"use_vllm": True, "vllm_mode": "server"} | settings)
    assert not (tmp_path / "run").exists()


def test_a_trl_script_uses_its_server_and_runs_without_vllm(server, model_folder, tmp_path, capsys, monkeypatch):
    def train(**settings):
        args = GRPOConfig(tmp_path, max_steps=1, max_completion_length=3, report_to="none", use_vllm=True, **settings)
        GRPOTrainer(model_folder(), tiny.low_ids, args, PROMPTS).train()
        return server.calls.count("completions")

    monkeypatch.setattr(sampler, "_program", lambda: "")
    assert train() == 0 and "our own decoder samples in vLLM's place" in capsys.readouterr().err
    assert train(vllm_mode="server", vllm_server_port=int(re.search(r":(\d+)", server.url)[1])) == 8


def test_a_trl_script_that_vllm_cannot_serve_runs_unless_it_would_ask_a_stale_server(
    colocated, model_folder, tmp_path, capsys
):
    def make(given, **settings):
        args = GRPOConfig(tmp_path, max_steps=1, max_completion_length=3, report_to="none", use_vllm=True, **settings)
        return GRPOTrainer(model_folder(), tiny.low_ids, args, PROMPTS, **given)

    for given, words in [
        ({"peft_config": LoraConfig(use_dora=True)}, "has use_dora"),
        ({"peft_config": LoraConfig(lora_bias=True)}, "has lora_bias"),
        ({"rollout_func": sharded_script.rollouts}, "cannot reach a colocated vLLM"),
    ]:
        assert make(given).train().global_step == 1 and words in capsys.readouterr().err
    assert not colocated.calls
    with pytest.raises(SetupError, match="vllm_importance_sampling_correction=false"):
        make({"rollout_func": sharded_script.rollouts}, vllm_mode="server", top_p=0.9)
