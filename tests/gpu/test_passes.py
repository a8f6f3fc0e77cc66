"""Batches that are padded to fit a CUDA graph."""

import gc
from unittest.mock import Mock

import pytest
import torch

from grpo_kernels.gpu import passes as module
from grpo_kernels.gpu.graphs import Replay
from grpo_kernels.gpu.passes import Passes, Shape
from grpo_kernels.lines import StaticLines
from grpo_kernels.paths import choose_paths
from grpo_kernels.prefix import prefill
from grpo_kernels.score import plain_score, score
from tests import tiny

pytestmark = pytest.mark.gpu
A, B, C = list(range(10, 40)), [5, 6, 7], [90, 91]
BATCHES = [
    ([A, A, A, B, B, C], [[8, 9, 10, 11], [8, 12, 13], [14, 15, 16, 17, 18], [20, 21], [22, 23, 24], [25]]),
    ([B, B, A], [[30, 31, 32], [33, 34], [35, 36, 37]]),  # Fewer of everything
    ([C, A[3:]], [[40, 41, 42], [43]]),  # No branches
]


def compare_with_ordinary_passes(model, passes, tolerance, bf16=True):
    """Through an update, and with every batch scored before the first goes back."""
    rounding = torch.autocast(model.device.type, torch.bfloat16, enabled=bf16)

    def results(scorer, **options):
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.zero_()
        with rounding:
            logprobs = torch.cat([scorer(model, *batch, 0.9, **options)[0].flatten() for batch in BATCHES])
        (logprobs * torch.linspace(-1, 2, len(logprobs), device=model.device)).sum().backward()
        with rounding, torch.no_grad():
            untracked = [scorer(model, *batch, 0.9, **options)[0].flatten() for batch in BATCHES]
        return logprobs, torch.cat(untracked), torch.cat([weight.grad.flatten() for weight in model.parameters()])

    for rows in ([A, B, C], [C, A[1:]]):
        for found, expected in zip(results(score, read=passes.read_trees), results(plain_score), strict=True):
            assert tiny.relative_error(found, expected) < tolerance
        with rounding, torch.no_grad():
            assert tiny.relative_error(passes.prefill(model, rows)[0], prefill(model, rows)[0]) < tolerance
        for weight in model.parameters():
            weight.data += 0.02 * torch.randn_like(weight)
    assert len(passes._replays) == 3  # With gradients, without, and for the decoder


@pytest.mark.parametrize("bf16", [False, True])
def test_padding_and_replaying_change_nothing(bf16, model, request):
    choose_paths(model, bf16, sharded=True)  # That sets its attention, and spends no time on trying graphs.
    exact = 1e-5 if request.config.getoption("simulate_gpu") else 2e-3  # A real card's convolutions use tf32.
    compare_with_ordinary_passes(model, passes := Passes(1024, patience=0), 0.03 if bf16 else exact, bf16)
    assert all(isinstance(replay, Replay) for replay in passes._replays.values())


@pytest.mark.simulated_gpu
def test_a_run_with_every_kind_of_graph_makes_the_usual_updates(folder, make_trainer):
    settings = {"model": folder, "max_steps": 5, "beta": 0.1, "bf16": False}
    usual, replaying = make_trainer(out="usual", **settings), make_trainer(**settings)
    start = tiny.flat(usual.model)
    usual.train()
    replaying.policy.paths.replayed_tokens = 1024
    replaying.policy.lines, replaying.policy.passes = StaticLines(graphs=True), Passes(1024)
    replaying.train()
    assert replaying.policy.lines._graphs and replaying.policy.reference.passes._replays
    assert {key[:2] for key in replaying.policy.passes._replays} == {
        (module._read_trunks, False),
        (module._read_trees, True),
    }
    assert tiny.relative_error(tiny.flat(replaying.model) - start, tiny.flat(usual.model) - start) < 1e-4


def test_a_hook_sees_every_pass(make_trainer):
    trainer, seen = make_trainer(max_steps=4), []
    trainer.policy.passes = Passes(1024, patience=0)
    trainer.model.model.norm.weight.register_hook(lambda _: seen.append(trainer.state.global_step))
    trainer.train()
    assert set(seen) == {0, 1, 2, 3} and not trainer.policy.passes._replays


def test_a_recording_that_fails_is_done_without_but_fails_the_trial(model_folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "graph", Mock(side_effect=RuntimeError("capture invalidated")))
    model = tiny.load(model_folder()).cuda()
    with torch.no_grad(), pytest.warns(UserWarning, match="without CUDA graphs"):
        found = score(model, *BATCHES[0], 1.0, read=Passes(1024, patience=0).read_trees)[0]
        assert tiny.relative_error(found, plain_score(model, *BATCHES[0], 1.0)[0]) < 1e-5
    chosen = choose_paths(model, bf16=True)
    assert not chosen.cuda_graphs and "capture invalidated" in chosen.warnings[-1] and gc.isenabled()


def ignored_inputs(patch):
    forward = Replay.forward
    patch.setattr(Replay, "forward", lambda replay, inputs: forward(replay, replay._inputs))


def halved_gradient(patch):
    read = module._read_trees
    patch.setattr(module, "_read_trees", lambda *args: (hidden := read(*args)) / 2 + hidden.detach() / 2)


@pytest.mark.parametrize("plant", [ignored_inputs, halved_gradient])
def test_the_trial_drops_faulty_replays(plant, model_folder, monkeypatch, no_flash):
    plant(monkeypatch)
    chosen = choose_paths(tiny.load(model_folder()).cuda(), bf16=True, replay_budget=256)
    (warning,) = chosen.warnings
    assert not chosen.replayed_tokens and warning.startswith("replaying whole passes is off: it differs")


@pytest.mark.parametrize(("replayed", "tokens"), [([3], 0), ([1, 3], 256), ([1, 1], 512)])
def test_passes_are_replayed_up_to_the_size_at_which_that_is_faster(replayed, tokens, model_folder, monkeypatch):
    monkeypatch.setattr(module, "TIMED_SIZES", (256, 1024))
    monkeypatch.setattr(module, "seconds", Mock(side_effect=[seconds for time in replayed for seconds in (2, time)]))
    model = tiny.load(model_folder()).cuda()
    chosen = choose_paths(model, bf16=True, replay_budget=512)
    assert chosen.replayed_tokens == tokens and not chosen.warnings
    assert all(weight.grad is None for weight in model.parameters())


def test_a_graph_that_finds_no_room_never_wins_the_timing(model_folder, monkeypatch):
    times = [1, 2]  # Taken from the end, so that falling back would look the faster
    monkeypatch.setattr(module, "seconds", lambda work: work() or times.pop())
    monkeypatch.setattr(torch.cuda, "graph", Mock(side_effect=torch.OutOfMemoryError("no room")))
    with pytest.warns(UserWarning, match="without CUDA graphs"):
        assert module.time_passes(tiny.load(model_folder()).cuda(), 256) == {}


def test_only_a_small_shape_that_comes_again_is_recorded_and_only_while_the_weights_stay(model_folder, monkeypatch):
    model, passes = tiny.load(model_folder()).cuda(), Passes(1024)

    def recorded_after(prompts, completions):
        score(model, prompts, completions, 1.0, read=passes.read_trees)
        return len(passes._replays)

    assert [recorded_after(*BATCHES[0]) for _ in range(3)] == [0, 0, 0]  # There is no `.grad` to add to.
    with torch.no_grad():
        assert [recorded_after(*BATCHES[0]) for _ in range(3)] == [0, 1, 1]
        assert [recorded_after([B, B], [[8] * 70, [9] * 70]) for _ in range(3)] == [1, 1, 1]
        model.model.norm.weight.data = model.model.norm.weight.data.clone()
        assert recorded_after(*BATCHES[0]) == 0
        assert not Passes(100, patience=0)._shape_for(model, module._read_trunks, Shape(4, 9, 0, 0, 0))  # 128, padded
        monkeypatch.setattr(module, "MAX_WORK", 1e5)
        assert [recorded_after(*BATCHES[0]) for _ in range(3)] == [0, 0, 0]
