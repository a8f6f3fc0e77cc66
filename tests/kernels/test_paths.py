"""The start-up checks of a GPU's paths, run on a CPU, where some of those paths work and some cannot."""

import json
from importlib.util import find_spec

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from grpo_kernels import head, paths
from grpo_kernels.lines import StaticLines
from grpo_kernels.paths import Unavailable, choose_paths, hopper_trap
from launch.cli import main
from tests import tiny


@pytest.mark.skipif(not find_spec("triton"), reason="Triton has Linux builds only")
@pytest.mark.parametrize("fault", [None, "gradient", "crash"])
def test_a_kernel_is_kept_only_if_it_matches_its_twin(fault, model_folder, monkeypatch):
    def gradient(*arguments):
        return head.logits_gradient(*arguments) * {None: 1, "gradient": 1.5}[fault]

    monkeypatch.setattr("grpo_kernels.triton_head.read_logits", head.read_logits)
    monkeypatch.setattr("grpo_kernels.triton_head.logits_gradient", gradient)
    chosen = choose_paths(tiny.load(model_folder("qwen3_5")), bf16=True)
    assert chosen.cuda_graphs and chosen.triton_head == (fault is None)
    assert [warning.startswith("the Triton head is off") for warning in chosen.warnings] == [True] * bool(fault)


def test_a_graph_that_replays_stale_results_is_dropped(model_folder, monkeypatch):
    step, seen = StaticLines._step, {}
    monkeypatch.setattr(StaticLines, "_step", lambda self, *size: seen.setdefault((self, size), step(self, *size)))
    chosen = choose_paths(tiny.load(model_folder()), bf16=True)
    assert chosen.shared_prompts and not chosen.cuda_graphs and "CUDA graphs is off: it differs" in chosen.warnings[-1]


@pytest.mark.parametrize("sound", [True, False])
def test_a_faulty_linear_attention_package_is_replaced_by_pytorch(sound, model_folder, monkeypatch):
    plain = modeling_qwen3_5.torch_chunk_gated_delta_rule

    def packaged(*arguments, initial_state, **options):
        detached = initial_state if sound or initial_state is None else initial_state.detach() * 0
        return plain(*arguments, initial_state=detached, **options)

    packaged.__wrapped__ = plain
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", packaged)
    monkeypatch.setattr(paths, "_RECURRENT_KERNELS", {"json": ("torch_chunk_gated_delta_rule",)})
    monkeypatch.setattr(paths, "_AS_IMPORTED", {})
    assert choose_paths(tiny.load(model_folder("qwen3_5")), bf16=True).recurrent_kernels == ["json"] * sound
    assert (modeling_qwen3_5.torch_chunk_gated_delta_rule is packaged) == sound


@pytest.mark.parametrize("bf16", [False, True])
def test_attention_that_is_asked_for_by_name_is_used_or_refused(bf16, model_folder):
    assert choose_paths(tiny.load(model_folder()), bf16, "eager").attention == "eager"
    with pytest.raises(Unavailable, match="absent"):
        choose_paths(tiny.load(model_folder()), bf16, "absent")


def test_the_versions_of_triton_that_miscompile_on_hopper():
    versions = ["3.3.1", "3.4.0", "3.6.0+git1", "3.7.0", "3.7.1", "3.10.0"]
    assert [hopper_trap(version, (9, 0)) for version in versions] == [False, True, True, True, False, False]
    assert not hopper_trap("3.6.0", (8, 0))


@pytest.mark.skipif(torch.cuda.is_available(), reason="about a CPU")
def test_a_run_and_the_doctor_say_which_paths_are_active(make_trainer, tmp_path, capsys):
    make_trainer().train()
    recorded = json.loads((tmp_path / "run/paths.json").read_text())
    assert recorded.items() >= {"attention": "sdpa", "shared_keys": True, "cuda_graphs": False, "bf16": False}.items()
    assert tiny.lines(tmp_path / "run/metrics.jsonl")[0]["sampling/sampling_logp_difference/mean"] < 1e-5
    assert main(["doctor"]) == 0
    assert "shared keys, static decoding on" in " ".join(capsys.readouterr().out.split())
