"""A local judge's fast paths against their plain twins."""

import logging
import random

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from judge.inference import CPU, load_for_inference, next_logits, plain_next_logits
from tests import tiny


def requests():
    """Three texts of unlike lengths with endings of unlike lengths, a row twice, and one that shares nothing."""
    draw = random.Random(0)

    def tokens(count):
        return [draw.randrange(5, tiny.VOCAB) for _ in range(count)]

    rows = [text + tokens(ending) for text in map(tokens, (40, 31, 36)) for ending in (1, 4, 4, 7)]
    rows += [rows[1], tokens(25)]
    return draw.sample(rows, len(rows))


@pytest.mark.parametrize(
    ("architecture", "shares"), [("llama", True), ("qwen3", True), ("gpt2", False), ("qwen3_5", False), ("t5", False)]
)
def test_a_text_is_read_once_where_the_model_allows_it(architecture, shares, model_folder):
    kind = hf.AutoModelForSeq2SeqLM if architecture == "t5" else hf.AutoModelForCausalLM
    plain = kind.from_pretrained(model_folder(architecture), use_kernels=False).eval()
    fast, rows, read = load_for_inference(kind, model_folder(architecture), CPU), requests(), []
    fast.register_forward_pre_hook(lambda _, __, given: read.append(given["input_ids"].numel()), with_kwargs=True)
    with torch.inference_mode():
        alone = torch.cat([plain_next_logits(plain, [row]) for row in rows])
        assert tiny.relative_error(next_logits(fast, rows), alone) < 1e-5
    assert (sum(read) < sum(map(len, rows)) * 0.6) == shares


def test_a_t5_makes_keys_of_its_prompt_only_when_it_writes(model_folder):
    plain = hf.AutoModelForSeq2SeqLM.from_pretrained(model_folder("t5"), use_kernels=False).eval()
    fast, made = load_for_inference(hf.AutoModelForSeq2SeqLM, model_folder("t5"), CPU), []
    fast.decoder.block[0].layer[1].EncDecAttention.k.register_forward_hook(lambda *_: made.append(1))
    next_logits(fast, requests())
    assert not made
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    written = [torch.stack(model.generate(torch.tensor(requests()[:1]), **options).logits) for model in (fast, plain)]
    assert len(made) == 1 and tiny.relative_error(*written) < 1e-5


def test_a_t5_with_a_head_of_its_own_keeps_it_and_loads_without_a_warning(tmp_path, caplog, monkeypatch):
    tiny.save_model(tmp_path, "t5")
    weights = load_file(tmp_path / "model.safetensors")
    weights["lm_head.weight"] = torch.randn_like(weights["shared.weight"])
    save_file(weights, tmp_path / "model.safetensors")
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    with caplog.at_level(logging.WARNING, "transformers"):
        model = load_for_inference(hf.AutoModelForSeq2SeqLM, str(tmp_path), CPU)
    assert torch.equal(model.lm_head.weight, weights["lm_head.weight"]) and not caplog.records
