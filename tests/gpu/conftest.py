"""`pytest -m gpu` runs these on a real card, where they have never run. CI adds `--simulate-gpu`."""

from copy import deepcopy

import pytest
import torch
import transformers

from grpo_kernels.paths import choose_paths, use_attention
from launch.cli.doctor import small_qwen
from tests import tiny

TRIED = {}


@pytest.fixture(autouse=True)
def _needs_the_right_card(request):
    simulated = request.config.getoption("simulate_gpu")
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU, or --simulate-gpu")
    if request.node.get_closest_marker("real_gpu" if simulated else "simulated_gpu"):
        pytest.skip("needs a real card" if simulated else "needs --simulate-gpu")


@pytest.fixture(params=["llama", "qwen3_5"])
def folder(request, tmp_path):
    """Saved in bf16, as published models are. On a real card Qwen3.5 has its real heads, for its real kernels."""
    if request.config.getoption("simulate_gpu"):
        return tiny.save_model(tmp_path / "model", request.param, torch.bfloat16)
    torch.manual_seed(0)
    if request.param == "qwen3_5":
        model = small_qwen(**tiny.IDS)
    else:
        sizes = tiny.SIZES | {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    model.bfloat16().save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


@pytest.fixture
def model(folder):
    return tiny.load(folder).cuda()


@pytest.fixture(autouse=True)
def _launches_in_place_of_time(request, monkeypatch):
    if request.config.getoption("simulate_gpu"):
        from tests.simulated.counts import launches

        monkeypatch.setattr("grpo_kernels.gpu.passes.seconds", launches)
        monkeypatch.setattr("grpo_kernels.gpu.passes.TIMED_SIZES", (256,))


@pytest.fixture(autouse=True)
def _a_trainer_repeats_no_trial(request, monkeypatch):
    """On the simulated card, that takes longer than most tests do. One that is about the trial calls it itself."""

    def once(model, bf16, attention, probe=None, budget=0, sharded=False):
        if sharded:
            return choose_paths(model, bf16, attention, sharded=True)
        key = (
            bf16,
            attention,
            budget,
            *((name, weight.shape, weight.dtype) for name, weight in model.named_parameters()),
        )
        if key not in TRIED:
            TRIED[key] = choose_paths(model, bf16, attention, probe, budget)
        use_attention(model, TRIED[key].attention)
        return deepcopy(TRIED[key])

    if request.config.getoption("simulate_gpu"):
        monkeypatch.setattr("grpo.model.load.choose_paths", once)


@pytest.fixture
def no_flash(monkeypatch):
    monkeypatch.setattr("grpo_kernels.gpu.flash.offered", lambda _: [])
