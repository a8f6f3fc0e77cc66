"""Joined projections, and a cache that lasts from turn to turn, against the plain decoder."""

import pytest
import torch
import transformers

from grpo_kernels.decode import Sampling, decode, plain_decode
from grpo_kernels.joined import JoinedLines, can_join
from grpo_kernels.lines import ForkedLines
from grpo_kernels.paths import choose_paths
from grpo_kernels.prefix import PrefixCache
from grpo_kernels.trial import decoding
from tests import tiny

OPENING = list(range(10, 50))
SAMPLING = Sampling(frozenset(range(0, tiny.VOCAB, 7)))
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
JOINABLE = {
    "llama": transformers.LlamaConfig(**tiny.SIZES),
    "llama with biases": transformers.LlamaConfig(**tiny.SIZES, attention_bias=True, mlp_bias=True),
    "qwen2": transformers.Qwen2Config(**tiny.SIZES, rope_parameters=YARN),
    "qwen3": transformers.Qwen3Config(**tiny.SIZES),
}
on_x86 = pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs oneDNN")


def joinable(name):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(JOINABLE[name]).eval()
    for weight in model.parameters():  # Biases start at 0 and norms at 1, which would hide their omission.
        weight.data += 0.1 * torch.randn_like(weight) * (weight.dim() == 1)
    return model


def assert_as_plain(model, prompts, **fast):
    noise = torch.rand(len(prompts), 6, dtype=torch.float64, generator=torch.Generator().manual_seed(len(prompts[0])))
    found, plain = decode(model, prompts, noise, SAMPLING, **fast), plain_decode(model, prompts, noise, SAMPLING)
    assert [draw.ids for draw in found] == [draw.ids for draw in plain]
    for ours, twin in zip(found, plain, strict=True):
        assert ours.logprobs == pytest.approx(twin.logprobs, abs=1e-5)
    return found


@on_x86
@pytest.mark.parametrize("name", JOINABLE)
def test_joined_decoding_equals_decoding_afresh(name):
    model = joinable(name)
    assert choose_paths(model, bf16=False).joined_decoding
    assert_as_plain(model, [OPENING] * 3 + [[5, 6]] * 2, memory=JoinedLines())


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="needs bf16 instructions")
def test_joined_decoding_in_bf16_is_near():
    model = joinable("qwen2")
    with torch.no_grad():
        rounded, exact = decoding(model, JoinedLines(bf16=True)), decoding(model, ForkedLines())
    assert 1e-6 < tiny.relative_error(rounded, exact) < 0.02


@on_x86
def test_only_layers_that_do_what_they_seem_to_are_joined(make_trainer, model_folder):
    assert not make_trainer(lora_r=2).policy.paths.joined_decoding
    assert not can_join(tiny.load(model_folder("qwen3_5"))) and not can_join(joinable("llama").requires_grad_(False))
    patched = joinable("llama")
    patched.model.layers[0].mlp.forward = lambda inputs: inputs
    assert can_join(patched) and not choose_paths(patched, bf16=False).joined_decoding


@on_x86
def test_a_hook_that_is_added_later_is_sampled_with(make_trainer):
    trainer = make_trainer()
    trainer.model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: 9 * output)
    trainer.train()
    assert all(step["sampling/sampling_logp_difference/mean"] < 1e-5 for step in trainer.state.log_history)


@on_x86
def test_each_step_samples_from_its_own_weights_and_a_hook_still_sees_gradients(make_trainer, monkeypatch):
    seen, copies = [], []
    monkeypatch.setattr("grpo.model.policy.JoinedLines", lambda bf16: copies.append(bf16) or JoinedLines(bf16))

    def on_step(trainer, _):
        seen.append(all(weight.grad is not None for weight in trainer.model.parameters()))

    joined, plain = make_trainer(max_steps=3, on_step=on_step), make_trainer(max_steps=3, out="plain")
    assert joined.policy.paths.joined_decoding
    plain.policy.paths.joined_decoding = False
    joined.train(), plain.train()
    joined.generate(["Outside a step, the weights are not copied."])
    assert len(copies) == 3
    assert tiny.relative_error(tiny.flat(joined.model), tiny.flat(plain.model)) < 1e-6 and seen == [True] * 3
    assert all(step["sampling/sampling_logp_difference/mean"] < 1e-5 for step in joined.state.log_history)


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2", "qwen3_5", "gemma2"])
def test_turns_that_recall_their_context_equal_turns_read_afresh(architecture, model_folder):
    model, recall = tiny.load(model_folder(architecture)), PrefixCache()
    contexts = [OPENING] * 2 + [[*OPENING, 5, 6]] * 2
    for _ in range(3):
        draws = assert_as_plain(model, contexts, recall=recall)
        results = [[60 + row] * (row % 3) for row in range(4)]
        contexts = [[*old, *draw.ids, *more] for old, draw, more in zip(contexts, draws, results, strict=True)]
    assert_as_plain(model, [[7, 8, 9], contexts[0]], recall=recall)  # One goes on from nothing that was read.


def test_a_turn_reads_only_what_is_new_until_padding_has_piled_up(model_folder):
    model, recall, widths = tiny.load(model_folder()), PrefixCache(), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: widths.append(inputs[0].shape[1]))
    first, second = [5, *OPENING], [6, *OPENING]
    with torch.no_grad():
        for more in ((0, 0), (3, 2), (90, 1), (1, 90)):
            first, second = first + [7] * more[0], second + [7] * more[1]
            recall(model, [first, second])
    assert widths == [41, 3, 90, len(first)]
