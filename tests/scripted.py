"""A sampler that says what a test tells it to, since a tiny random model never calls a tool."""

from grpo.model.policy import Policy
from grpo_kernels.decode import Draw
from tests import tiny


def script(monkeypatch, next_turn):
    """`next_turn(context, noise)` gives a turn's text, or its ids, from the text so far and a number from 0 to 1."""

    def sample(policy, prompts, noise, sampling, on_end):
        for row, prompt in enumerate(prompts):
            turn = next_turn(policy.text.tokenizer.decode(prompt), noise[row, 0].item())
            ids = [*policy.text.encode_bare(turn), policy.text.closing_id([])] if isinstance(turn, str) else turn
            on_end(row, Draw(ids[: noise.shape[1]], [-1.0] * len(ids[: noise.shape[1]])))

    monkeypatch.setattr(Policy, "sample", sample)


def with_template(folder, template):
    tiny.save_model(folder)
    tiny.tokenizer(template).save_pretrained(folder)
    return str(folder)
