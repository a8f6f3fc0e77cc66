"""Loading on a GPU: never with the Hub's layers, and in the precision that the card has."""

import pytest
import torch
import transformers

from grpo import Config, Trainer
from grpo.errors import SetupError
from grpo.model import processes
from grpo_kernels.paths import choose_paths
from judge.inference import load_for_inference
from tests import tiny
from tests.conftest import PROMPTS

pytestmark = [pytest.mark.gpu, pytest.mark.simulated_gpu]


@pytest.fixture
def card(monkeypatch):
    def become(name, capability):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
        processes.say_what_is_not_used.cache_clear()

    return become


@pytest.fixture
def hub_silu_without_backward(monkeypatch):
    """The Hub offers one layer, and every model that is loaded in transformers' default way takes it."""
    import kernels

    class Silu(torch.nn.Module):
        def forward(self, inputs):
            return torch.nn.functional.silu(inputs).detach()

    class Repository:
        def load(self):
            return Silu

    monkeypatch.setattr("transformers.integrations.hub_kernels.register_kernel_mapping_transformers", lambda: None)
    with kernels.use_kernel_mapping({"SiLU": {"cuda": Repository()}}, inherit_mapping=False):
        yield


def gate_learns(model):
    model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        model(torch.tensor([[5, 6]], device="cuda")).logits.sum().backward()
    return model.model.layers[0].mlp.gate_proj.weight.grad is not None


@pytest.mark.parametrize("way", ["by name", "loaded", "the trial"])
def test_a_hub_layer_with_no_backward_pass_never_reaches_training(
    way, model_folder, hub_silu_without_backward, tmp_path
):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder(), device_map="cuda")
    assert not gate_learns(model)
    if way == "the trial":
        choose_paths(model, bf16=True, sharded=True)
    else:
        config = Config(model=model_folder(), output_dir=tmp_path, max_completion_length=4)
        model = Trainer(config, PROMPTS, tiny.low_ids, model=model if way == "loaded" else None).model
    assert gate_learns(model)


def test_a_card_without_bf16_computes_in_fp32_and_says_so_once(card, folder, make_trainer, capsys):
    card("Tesla T4", (7, 5))
    trainer = make_trainer(model=folder, lora_r=2)
    trainer.train()
    make_trainer(out="again")
    assert capsys.readouterr().err.count("The Tesla T4 has no bf16, so it computes in fp32.") == 1
    assert {weight.dtype for weight in trainer.model.parameters()} == {
        torch.float32
    } and trainer.model.device.index == 0
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/mean"] < 1e-5
    assert load_for_inference(transformers.AutoModelForCausalLM, folder, torch.device("cuda", 0)).dtype == torch.float32


def test_a_card_that_torch_has_no_code_for_is_refused_before_anything_is_written(card, make_trainer, tmp_path):
    card("Tesla V100", (7, 0))
    with pytest.raises(SetupError, match=r"no code for the Tesla V100 \(sm_70\).*CUDA_VISIBLE_DEVICES"):
        make_trainer()
    assert not (tmp_path / "run").exists()
    card("L4", (8, 9))  # It runs the code for sm_86.
    assert processes.has_bf16_gpu()
