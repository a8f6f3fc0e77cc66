"""The start-up checks of a GPU's paths, run on a CPU, where some of those paths work and some cannot."""

import inspect
import json
import sys
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from transformers.integrations import use_kernel_func_from_hub_with_fallback
from transformers.models.qwen3_5 import modeling_qwen3_5

from grpo.model.processes import say_what_is_not_used
from grpo_kernels import attention, head
from grpo_kernels.gpu import recurrent
from grpo_kernels.gpu.recurrent import hopper_trap
from grpo_kernels.lines import StaticLines
from grpo_kernels.paths import Unavailable, choose_paths
from launch.cli import main
from tests import tiny


@pytest.mark.skipif(not find_spec("triton"), reason="Triton has Linux builds only")
@pytest.mark.parametrize("fault", [None, "gradient", "crash"])
def test_a_kernel_is_kept_only_if_it_matches_its_twin(fault, model_folder, monkeypatch):
    def gradient(*arguments):
        return head.logits_gradient(*arguments) * {None: 1, "gradient": 1.5}[fault]

    monkeypatch.setattr("grpo_kernels.gpu.triton_head.read_logits", head.read_logits)
    monkeypatch.setattr("grpo_kernels.gpu.triton_head.logits_gradient", gradient)
    chosen = choose_paths(tiny.load(model_folder("qwen3_5")), bf16=True)
    assert chosen.cuda_graphs and chosen.triton_head == (fault is None)
    assert [warning.startswith("the Triton head is off") for warning in chosen.warnings] == [True] * bool(fault)


def test_a_graph_that_replays_stale_results_is_dropped(model_folder, monkeypatch):
    step, seen = StaticLines._step, {}

    def stale(self, *size):
        return seen.setdefault(size, step(self, *size)) if self._rounded else step(self, *size)

    monkeypatch.setattr(StaticLines, "_step", stale)
    chosen = choose_paths(tiny.load(model_folder()), bf16=True)
    assert chosen.shared_prompts and not chosen.cuda_graphs and "CUDA graphs is off: it differs" in chosen.warnings[-1]


@pytest.mark.parametrize(
    ("fault", "bf16", "active", "warned"),
    [
        (None, True, True, False),
        ("forgets", True, False, True),
        ("raises", False, False, False),
        ("absent", True, False, False),
    ],
)
def test_a_linear_attention_package_is_used_only_if_it_works(fault, bf16, active, warned, model_folder, monkeypatch):
    name, calls = "torch_chunk_gated_delta_rule", []
    plain = inspect.unwrap(inspect.getclosurevars(type(getattr(modeling_qwen3_5, name)).forward).nonlocals["func"])

    def rule(query, key, value, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel):
        calls.append(fault)
        assert fault != "raises"
        state = None if fault == "forgets" else initial_state
        return plain(
            query, key, value, g, beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
        )

    monkeypatch.setitem(sys.modules, "stand_in", None if fault == "absent" else SimpleNamespace(rule=rule))
    monkeypatch.setattr(modeling_qwen3_5, name, use_kernel_func_from_hub_with_fallback("rule", "stand_in")(plain))
    monkeypatch.setattr(recurrent, "FUNCTIONS", {"stand_in": (name,)})
    monkeypatch.setattr(recurrent, "_AS_IMPORTED", {})
    model = tiny.load(model_folder("qwen3_5"))
    chosen = choose_paths(model, bf16)
    calls.clear()
    model(torch.tensor([[5, 6]]))
    assert chosen.shared_prompts and bool(chosen.recurrent_kernels) == bool(calls) == active
    assert any(warning.startswith("stand_in is off") for warning in chosen.warnings) == warned


def test_attention_that_is_wrong_only_in_bf16_is_caught(model_folder, monkeypatch):
    read = attention._read
    monkeypatch.setattr(attention, "_read", lambda *a: [part * attention.is_fused(a[0]) for part in read(*a)])
    assert not choose_paths(tiny.load(model_folder()), bf16=True).shared_prompts


def test_large_attention_scores_are_not_rounded_to_bf16():
    torch.manual_seed(0)
    query, key, value = ((torch.randn(2, 2, 9, 64) + shift).bfloat16().float() for shift in (3, 3, 0))
    with torch.autocast("cpu", torch.bfloat16):
        found, _ = attention._read(query, key, value, torch.zeros(9, 9), 1 / 8)
    assert tiny.relative_error(found, torch.nn.functional.scaled_dot_product_attention(query, key, value)) < 0.01


@pytest.mark.parametrize("bf16", [False, True])
def test_attention_that_is_asked_for_by_name_is_used_or_refused(bf16, model_folder):
    assert choose_paths(tiny.load(model_folder()), bf16, "eager").attention == "eager"
    with pytest.raises(Unavailable, match="absent"):
        choose_paths(tiny.load(model_folder()), bf16, "absent")


@pytest.mark.parametrize("offline", [False, True])
def test_flash_attention_that_cannot_be_fetched_has_failed_only_if_it_might_have_been(
    offline, model_folder, monkeypatch
):
    monkeypatch.setattr("grpo_kernels.paths._capability", lambda _: (9, 0))
    monkeypatch.setattr("transformers.PreTrainedModel.set_attn_implementation", Mock(side_effect=OSError("no network")))
    monkeypatch.setattr("grpo_kernels.paths.is_offline_mode", lambda: offline)
    chosen = choose_paths(tiny.load(model_folder()), bf16=True)
    assert chosen.attention == "sdpa" and any("no network" in warning for warning in chosen.warnings) != offline


def test_the_versions_of_triton_that_miscompile_on_hopper():
    versions = ["3.3.1", "3.4.0", "3.6.0+git1", "3.7.0", "3.7.1", "3.10.0"]
    assert [hopper_trap(version, (9, 0)) for version in versions] == [False, True, True, True, False, False]
    assert not hopper_trap("3.6.0", (8, 0))


@pytest.mark.skipif(torch.cuda.is_available(), reason="about a CPU")
def test_an_apple_gpu_is_not_passed_over_in_silence(make_trainer, monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    say_what_is_not_used.cache_clear()
    make_trainer()
    assert "This runs on the CPU: only NVIDIA's GPUs are used, and not Apple's.\n" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="about a CPU")
def test_a_run_and_the_doctor_say_which_paths_are_active(make_trainer, tmp_path, capsys):
    make_trainer().train()
    recorded = json.loads((tmp_path / "run/paths.json").read_text())
    assert recorded.items() >= {"attention": "sdpa", "shared_keys": True, "cuda_graphs": False, "bf16": False}.items()
    assert tiny.lines(tmp_path / "run/metrics.jsonl")[0]["sampling/sampling_logp_difference/mean"] < 1e-5
    assert main(["doctor"]) == 0
    assert "shared keys, static decoding on" in " ".join(capsys.readouterr().out.split())
