"""flash-attention against its plain twin, and that it is what really runs."""

import json
from functools import partial

import pytest
import torch

from grpo import Config
from grpo.errors import SetupError
from grpo.model.load import _paths_for_shards
from grpo_kernels.gpu import flash
from grpo_kernels.lines import ForkedLines
from grpo_kernels.packed import can_pack, packed_score
from grpo_kernels.paths import choose_paths, use_attention
from grpo_kernels.prefix import checkpoint_activations
from grpo_kernels.score import padded_score, plain_score, score
from grpo_kernels.trial import decoding
from launch.pipeline.report import write_report
from tests import tiny
from tests.grpo import sharded_script
from tests.kernels.test_twins import OPENING, TREES

pytestmark = [pytest.mark.gpu, pytest.mark.simulated_gpu]
PACKAGES = {"flash_attention_2": "flash_attn", "flash_attention_3": "flash_attn_interface"}


@pytest.fixture
def stand_ins():
    from tests.simulated import kernels

    kernels.calls.clear()
    return kernels


def value_and_gradient(scorer, model, rows, bf16):
    model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, enabled=bf16):
        logprobs, _ = scorer(model, *rows, 0.7)
    (logprobs * torch.linspace(-1, 2, logprobs.numel(), device="cuda").view_as(logprobs)).sum().backward()
    return logprobs.detach(), torch.cat([weight.grad.flatten() for weight in model.parameters()])


@pytest.mark.parametrize("name", PACKAGES)
def test_every_way_of_scoring_calls_it_and_equals_row_by_row(name, model, stand_ins):
    cases = [*TREES.values(), ([OPENING[:5]] * 2, [OPENING * 3, [7, 8]])]
    expected = [value_and_gradient(plain_score, model, rows, bf16=False) for rows in cases]
    use_attention(model, name)
    if name.endswith("2"):
        checkpoint_activations(model)
    for scorer in (score, packed_score if can_pack(model.config) else partial(padded_score, usual_head=True)):
        for rows, twin in zip(cases, expected, strict=True):
            stand_ins.calls.clear()
            logprobs, gradient = value_and_gradient(scorer, model, rows, bf16=True)
            assert tiny.relative_error(logprobs, twin[0]) < 0.003 and tiny.relative_error(gradient, twin[1]) < 0.04
            assert set(stand_ins.calls) == {(PACKAGES[name], True)}


def test_a_prompts_keys_are_not_kept_for_each_row(model_folder):
    model = tiny.load(model_folder()).cuda()
    use_attention(model, "flash_attention_2")

    def kept(prompt, rows):
        sizes = []
        saving = torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t)
        with saving, torch.autocast("cuda", torch.bfloat16):
            score(model, [prompt] * rows, [[50 + row, 6, 7] for row in range(rows)], 1.0)
        return sum(sizes)

    assert kept(OPENING * 4, 16) - kept(OPENING * 4, 4) == kept(OPENING, 16) - kept(OPENING, 4)


def test_a_run_counts_the_passes_that_it_served_and_graphs_hold_it_too(folder, make_trainer, tmp_path):
    trainer = make_trainer(model=folder, max_steps=4, rows=[{"prompt": "Say hello."}, {"prompt": "Hm"}])
    trainer.train()
    recorded = json.loads((tmp_path / "run/paths.json").read_text())
    assert recorded["update_passes"] == {"flash_attention_3": 4} and recorded["replayed_passes"] == 3
    (replay,) = [replay for (_, learns, _), replay in trainer.policy.passes._replays.items() if learns]
    operations = " ".join(
        str(op) for graph in (replay._forward_graph, replay._backward_graph) for op, *_ in graph.calls
    )
    assert "simulated.flash_backward" in operations and "scaled_dot_product" not in operations
    page = write_report(tmp_path / "run").read_text().replace("<wbr>", "")
    assert "4 with flash_attention_3; 3 of them as CUDA graphs" in page


def test_a_model_with_sliding_windows_calls_it_through_transformers(make_trainer, stand_ins):
    trainer = make_trainer(architecture="gemma3", max_steps=1)
    stand_ins.calls.clear()
    trainer.train()
    assert trainer.policy.update_passes == {"flash_attention_3": 1} and stand_ins.calls["flash_attn_interface", True]


def test_a_build_with_no_backward_pass_is_caught_and_the_next_is_taken(model, stand_ins, monkeypatch):
    attend = stand_ins.attend

    def planted(package, *arguments):
        return (
            attend(package, *arguments).detach() if package == "flash_attn_interface" else attend(package, *arguments)
        )

    monkeypatch.setattr(stand_ins, "attend", planted)
    paths = choose_paths(model, bf16=True, sharded=True)
    (warning,) = paths.warnings
    assert paths.attention == "flash_attention_2" and "flash_attention_3 is off" in warning and "gradient" in warning


def test_heads_that_are_too_large_keep_sdpa_unless_it_was_asked_for(tmp_path, make_trainer, monkeypatch):
    monkeypatch.setitem(tiny.SIZES, "head_dim", 264)
    folder = tiny.save_model(tmp_path / "wide", "qwen3")
    paths = choose_paths(tiny.load(folder).cuda(), bf16=True, sharded=True)
    assert paths.attention == "sdpa" and ["head size" in warning for warning in paths.warnings] == [True, True]
    with pytest.raises(SetupError, match="head size"):
        make_trainer(model=folder, attn_implementation="flash_attention_2")


def test_each_card_is_offered_the_builds_that_it_can_run():
    assert flash.offered((7, 5)) == []
    assert flash.offered((8, 0)) == flash.offered((12, 0)) == ["flash_attention_2", "kernels-community/flash-attn2"]
    assert flash.offered((9, 0))[:2] == ["flash_attention_3", "flash_attention_2"]


def test_a_fully_sharded_update_calls_it_and_is_that_of_fp32(folder, make_trainer, stand_ins, monkeypatch):
    from tests.simulated.one_rank import join_group

    settings = {"model": folder, "max_steps": 1, "rollout_func": sharded_script.rollouts}
    expected = make_trainer(out="usual", bf16=False, **settings).train()
    join_group(monkeypatch)
    try:
        trainer = make_trainer(sharding="full", **settings)
        stand_ins.calls.clear()
        found = trainer.train()
    finally:
        torch.distributed.destroy_process_group()
    assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.02)
    assert trainer.policy.update_passes == {"flash_attention_3": 1} and stand_ins.calls["flash_attn_interface", True]


def test_one_token_at_a_time_is_read_by_version_2(model):
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
        expected = decoding(model, ForkedLines())
        use_attention(model, "flash_attention_2")
        assert tiny.relative_error(decoding(model, ForkedLines()), expected) < 0.02


def test_a_model_that_is_to_be_sharded_gets_the_kernels_that_its_miniature_passed(folder, monkeypatch):
    model, switched = tiny.load(folder), {}
    monkeypatch.setattr("grpo_kernels.paths._fla_would_miscompile", lambda _: False)
    monkeypatch.setattr(
        "grpo_kernels.gpu.recurrent.switch", lambda _, package, on: switched.update({package: on}) or package == "fla"
    )
    paths = _paths_for_shards(model, Config(model=folder), torch.device("cuda", 0), bf16=True)
    assert model.config._attn_implementation == paths.attention == "flash_attention_3"
    assert paths.packed_rows == can_pack(model.config) and not any("is off" in warning for warning in paths.warnings)
    assert paths.recurrent_kernels == ["fla"] and switched == {"fla": True, "causal_conv1d": False}
