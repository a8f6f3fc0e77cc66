"""`pytest -m gpu`. These have never run: CI has no GPU."""

import pytest
import torch

from grpo_kernels.lines import ForkedLines, StaticLines
from grpo_kernels.paths import choose_paths
from grpo_kernels.probe import LONG, PROMPTS, decoding
from grpo_kernels.score import plain_score, score
from launch.cli.doctor import small_qwen
from tests import tiny
from tests.kernels.test_triton import compare_with_the_twin

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]


@pytest.fixture(params=["llama", "qwen3_5"])
def model(request, model_folder):
    return (small_qwen() if request.param == "qwen3_5" else tiny.load(model_folder())).cuda()


def test_every_installed_path_passes_its_check(model):
    paths = choose_paths(model, bf16=True)
    assert paths.triton_head and paths.cuda_graphs and not paths.warnings


def test_the_triton_head():
    compare_with_the_twin("cuda")


def test_flash_attentions_gradients_through_the_forked_padded_cache(model):
    def gradient(function):
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            total = function(model, PROMPTS, LONG, 1.0)[0].sum()
        total.backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    expected = gradient(plain_score)
    if "flash" not in choose_paths(model, bf16=True).attention:
        pytest.skip("flash-attention is not active; see `grpo doctor`")
    assert tiny.relative_error(gradient(score), expected) < 0.05


def test_a_captured_graph_sees_updated_weights(model):
    lines = StaticLines(graphs=True)
    for _ in range(3):
        with torch.autocast("cuda", torch.bfloat16):
            assert tiny.relative_error(decoding(model, lines), decoding(model, ForkedLines())) < 0.03
        for weight in model.parameters():
            weight.data += 0.05 * torch.randn_like(weight)
    assert lines._graphs


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_a_model_learns_and_its_sampler_agrees_with_its_update(architecture, make_trainer):
    trainer = make_trainer(architecture=architecture, optim="adamw", learning_rate=0.01, max_steps=30, beta=0.01)
    trainer.train()
    history = trainer.state.log_history
    assert sum(step["reward"] for step in history[-5:]) / 5 > 0.75
    assert max(step["sampling/sampling_logp_difference/mean"] for step in history) < 0.05
