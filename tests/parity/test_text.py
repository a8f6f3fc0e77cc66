"""Templating, stop tokens and decoding, which fixed completions bypass."""

import datasets
import pytest
import trl

from grpo import Config
from grpo.model.load import load_text
from tests import tiny

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("prompt", ["Say hello.", CHAT], ids=["text", "chat"])
def test_prompts_stop_tokens_and_reward_text_match_trl(prompt, model_folder, tmp_path):
    seen, prompt_ids = {}, []

    def spy(completions, completion_ids, **_):
        seen.update(completions=completions, ids=completion_ids)
        return [0.0] * len(completions)

    tokenizer = tiny.tokenizer(tiny.TEMPLATE + "{{ mood }}")
    folder = tiny.save_model(tmp_path / "model")
    tokenizer.save_pretrained(folder)
    shared = {"chat_template_kwargs": {"mood": "glad"}, "max_completion_length": 200, "temperature": 5.0}
    settings = {"max_steps": 1, "use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": "none"}
    config = trl.GRPOConfig(output_dir=str(tmp_path), **shared, **settings)
    trainer = trl.GRPOTrainer(folder, spy, config, datasets.Dataset.from_list([{"prompt": prompt}]))
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: prompt_ids.append(ids[0][0].tolist()))
    trainer.train()

    text = load_text(Config(model=folder, **shared))
    assert text.encode(prompt) == prompt_ids[0]
    assert text.stop_ids(prompt) == set(trainer.eos_token_ids)
    assert any(ids[-1] in text.stop_ids(prompt) for ids in seen["ids"])
    decoded = [text.decode(ids, prompt) for ids in seen["ids"]]
    assert seen["completions"] == [
        d if isinstance(prompt, str) else [{"role": "assistant", "content": d}] for d in decoded
    ]
