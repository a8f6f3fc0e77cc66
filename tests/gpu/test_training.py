"""Gradients, learning and resuming on the GPU's paths."""

import asyncio
from importlib.util import find_spec

import pytest
import torch

from grpo.model.template import Call
from grpo_kernels.lines import ForkedLines, StaticLines
from grpo_kernels.paths import choose_paths
from grpo_kernels.score import plain_score, score
from grpo_kernels.trial import BYTES, decoding
from judge import Decision
from judge.local import LocalJudge
from tests import tiny
from tests.grpo import sharded_script
from tests.grpo.test_sharding import launch, succeed, weights
from tests.kernels.test_triton import compare_with_the_twin

pytestmark = pytest.mark.gpu
ADAPTERS = {"whole": {}, "lora": {"lora_r": 16}, "qlora": {"lora_r": 16, "load_in_4bit": True}}


def test_every_installed_path_passes_its_check(model):
    paths = choose_paths(model, bf16=True, replay_budget=256)
    assert paths.triton_head and paths.cuda_graphs and paths.pass_seconds and not paths.warnings


@pytest.mark.real_gpu
def test_the_triton_head():
    compare_with_the_twin("cuda")


@pytest.mark.parametrize("rows", [BYTES.short, BYTES.long], ids=["short", "long"])
def test_every_weights_gradient_through_the_fast_paths(rows, model):
    def gradient(function, bf16, **options):
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=bf16):
            total = function(model, BYTES.prompts, rows, 1.0, **options)[0].sum()
        total.backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    choose_paths(model, bf16=False)
    expected = gradient(plain_score, bf16=False)
    assert tiny.relative_error(gradient(score, bf16=False), expected) < 2e-3  # Convolutions use tf32.
    choose_paths(model, bf16=True)
    assert tiny.relative_error(gradient(score, bf16=True, triton=True), expected) < 0.05


def test_a_captured_graph_sees_updated_weights(model):
    choose_paths(model, bf16=True)
    lines = StaticLines(graphs=True)
    for _ in range(3):
        with torch.autocast("cuda", torch.bfloat16):
            assert tiny.relative_error(decoding(model, lines), decoding(model, ForkedLines())) < 0.03
        for weight in model.parameters():
            weight.data += 0.05 * torch.randn_like(weight)
    assert lines._graphs


@pytest.mark.real_gpu  # On the simulated one, it would take minutes.
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_model_learns_on_every_fast_path_and_its_sampler_agrees_with_its_update(adapter, folder, make_trainer):
    if adapter != "whole" and not (find_spec("peft") and find_spec("bitsandbytes")):
        pytest.skip('needs the "peft" extra')
    settings = {"optim": "adamw", "learning_rate": 3e-3, "max_steps": 40, "beta": 0.01, "num_generations": 16}
    trainer = make_trainer(model=folder, activation_checkpointing=adapter == "qlora", **settings, **ADAPTERS[adapter])
    assert trainer.policy.paths.cuda_graphs and not trainer.policy.paths.warnings
    assert trainer.model.get_input_embeddings().weight.dtype == (
        torch.float32 if adapter == "whole" else torch.bfloat16
    )
    trainer.train()
    history = trainer.state.log_history
    # Chance is 0.5. An adapter leaves the random head as it is, which caps what it can reach.
    assert sum(step["reward"] for step in history[-5:]) / 5 > (0.75 if adapter == "whole" else 0.6)
    assert max(step["sampling/sampling_logp_difference/mean"] for step in history) < 0.05


@pytest.mark.parametrize("settings", [{}, {"lora_r": 4}], ids=["whole", "lora"])
def test_an_update_is_that_of_fp32_but_for_rounding(settings, folder, make_trainer):
    settings = settings | {"model": folder, "beta": 0.1, "max_steps": 3, "rollout_func": sharded_script.rollouts}
    trainers, moves = [make_trainer(out=f"bf16 {bf16}", bf16=bf16, **settings) for bf16 in (True, False)], []
    for trainer in trainers:
        start = tiny.flat(trainer.model)
        trainer.train()
        moves.append(tiny.flat(trainer.model) - start)
    assert trainers[0].policy.paths.cuda_graphs and not trainers[0].policy.paths.warnings
    assert tiny.relative_error(*moves) < 0.05


def test_the_trust_region_reads_the_updated_weights(folder, make_trainer):
    settings = {"model": folder, "rollout_func": sharded_script.rollouts, "max_steps": 2, "learning_rate": 1.0}
    trainers = [make_trainer(out=f"bf16 {bf16}", bf16=bf16, trust_region=0.002, **settings) for bf16 in (True, False)]
    found, expected = (trainer.train() for trainer in trainers)
    assert found["trust_region/kept"] < 0.8
    assert found["trust_region/shift"] == pytest.approx(expected["trust_region/shift"], rel=0.2)


def test_episodes_with_tools(folder, make_trainer):
    def look_up(order: int) -> str:
        """Finds an order."""
        return "late"

    rows = [{"prompt": [{"role": "user", "content": "Order 1?"}]}]
    trainer = make_trainer(model=folder, rows=rows, tools=[look_up], max_completion_length=80, lora_r=2, max_steps=1)
    (task,) = trainer.active_tasks
    # A random model makes no calls, so its turns are cut short by many stop tokens, and each is read as one.
    task.decoder.dialect.stop_ids = frozenset(range(0, tiny.VOCAB, 3))
    task.decoder.dialect.read = lambda text: ("", [Call("look_up", {"order": 1})])
    trainer.train()
    (step,) = trainer.state.log_history
    assert step["tools/call_frequency"] > 1 and step["sampling/sampling_logp_difference/mean"] < 0.05


def test_a_stopped_run_resumes(folder, make_trainer):
    settings = {"model": folder, "max_steps": 4, "learning_rate": 0.01, "beta": 0.01}
    settings["rollout_func"] = sharded_script.rollouts  # In bf16, a sampler could draw one token otherwise.
    whole = make_trainer(out="whole", **settings)
    start = tiny.flat(whole.model)
    whole.train()
    with pytest.raises(ZeroDivisionError):
        make_trainer(save_steps=1, on_step=lambda _, metrics: 1 / (3 - metrics["step"]) and None, **settings).train()
    resumed = make_trainer(**settings)
    assert resumed.state.global_step >= 2
    resumed.train()
    assert tiny.relative_error(tiny.flat(resumed.model) - start, tiny.flat(whole.model) - start) < 0.05


@pytest.mark.real_gpu
@pytest.mark.parametrize("sharding", ["optimizer", "full"])
def test_sharding_over_nccl_with_one_process_makes_the_usual_update(sharding, folder, tmp_path):
    case = {"model": folder, "in_bf16": True}
    ranks = launch([case | {"out": tmp_path / "split", "sharding": sharding}], count=1, on_gpu=True)
    sharded_script.run(tmp_path / "usual", **case)
    succeed(ranks)
    origin = weights(tmp_path / "usual/checkpoints/step-000001")
    found, expected = (weights(tmp_path / name / "model") - origin for name in ("split", "usual"))
    assert (tmp_path / "split/checkpoints/step-000003/optimizer").is_dir()
    assert tiny.relative_error(found, expected) < 0.1


def test_a_local_judge_answers_as_on_a_cpu(model_folder, monkeypatch):
    def answer():
        verdict = asyncio.run(LocalJudge(model_folder("t5")).ask("Help!", {"urgent": Decision(instructions="Urgent?")}))
        return verdict.answers["urgent"]

    found = answer()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert found != answer() and found == pytest.approx(answer(), abs=0.02)
