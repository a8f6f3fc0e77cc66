"""How often the host waits for the device, and how much it launches."""

import pytest
import torch

from grpo_kernels.decode import GPU_STRIDE, Sampling, decode, plain_decode
from grpo_kernels.lines import StaticLines
from tests import tiny
from tests.simulated.counts import counting

pytestmark = [pytest.mark.gpu, pytest.mark.simulated_gpu]
NEVER_ENDS = Sampling(frozenset())


def noise_for(rows, length):
    return torch.rand(rows, length, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def waits_in(counts, file):
    return sum(number for site, number in counts["sync"].items() if site.startswith(file))


@pytest.mark.parametrize(("alike", "most"), [(True, 16), (False, 1 + 16 // GPU_STRIDE)], ids=["alike", "apart"])
def test_decoding_waits_once_a_token_at_most_and_less_once_rows_have_parted(alike, most, folder, make_trainer):
    policy, noise = make_trainer(model=folder).policy, noise_for(1, 16).repeat(4, 1) if alike else noise_for(4, 16)
    for _ in range(3):  # Graphs are recorded in the first two.
        with counting() as counts:
            policy.sample([[5, 6, 7]] * 4, noise, NEVER_ENDS, None)
    assert 0 < counts["sync"].total() <= most, counts["sync"]


def test_what_is_written_past_a_stop_is_dropped(model):
    prompts, sampling, ended = [[5, 6, 7]] * 4 + [[8]] * 2, Sampling(frozenset(range(0, tiny.VOCAB, 7))), []
    noise = noise_for(6, 11)
    found = decode(model, prompts, noise, sampling, lambda row, _: ended.append(row), StaticLines(graphs=True))
    expected = plain_decode(model, prompts, noise, sampling)
    assert [draw.ids for draw in found] == [draw.ids for draw in expected] and sorted(ended) == list(range(6))
    assert len({len(draw.ids) % GPU_STRIDE for draw in found}) > 2
    for ours, twin in zip(found, expected, strict=True):
        assert ours.logprobs == pytest.approx(twin.logprobs, abs=1e-4)


def test_logits_that_are_not_finite_are_an_error_and_never_a_token_outside_the_vocabulary(model):
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(FloatingPointError):
        decode(model, [[5], [6]], noise_for(2, 6), NEVER_ENDS)


@pytest.mark.parametrize("replays", [True, False], ids=["replayed", "launched"])
def test_a_step_of_8_tokens_waits_at_most_30_times_and_casts_the_decoders_weights_once(
    replays, folder, make_trainer, monkeypatch
):
    steps, casts, copy = [], [], torch._foreach_copy_

    def on_step(*_):
        steps.append({kind: sites.copy() for kind, sites in counts.items()})
        counts.clear()

    settings = {"max_steps": 5, "max_completion_length": 8, "beta": 0.1, "shuffle_dataset": False, "on_step": on_step}
    trainer = make_trainer(model=folder, rows=[{"prompt": "Say hello."}, {"prompt": "Hm"}], **settings)
    trainer.policy.passes = trainer.policy.passes if replays else None
    monkeypatch.setattr(torch, "_foreach_copy_", lambda *args: casts.append(trainer.state.global_step) or copy(*args))
    with counting() as counts:
        trainer.train()
    assert steps[-1]["sync"].total() <= 30 and 0 < waits_in(steps[-1], "decode.py") <= 8, steps[-1]["sync"]
    assert casts == [0, 1, 2, 3, 4]
    linear_weights = {layer.weight.shape for layer in trainer.model.modules() if isinstance(layer, torch.nn.Linear)}
    for graph, _ in trainer.policy.lines._graphs.values():
        assert not [op for op, args, *_ in graph.calls if "_to_copy" in str(op) and args[0].shape in linear_weights]


def test_a_replayed_pass_has_under_a_tenth_of_the_launches(folder, make_trainer):
    launches = make_trainer(model=folder).policy.paths.pass_seconds[256]
    assert launches["replayed"] < launches["launched"] / 10


def test_outside_a_step_the_decoder_sees_every_change_to_the_weights(folder, make_trainer):
    trainer = make_trainer(model=folder)
    trainer.train()
    before = trainer.generate(["Hm"])[0].logprobs
    trainer.model.model.layers[0].mlp.down_proj.weight.data *= 30
    assert trainer.generate(["Hm"])[0].logprobs != before
    assert {weight.dtype for weight in trainer.model.parameters()} == {torch.float32}
