"""Batches that are padded to fit a CUDA graph. A CPU records and replays them by a stand-in."""

import gc
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from grpo_kernels.gpu import passes as module
from grpo_kernels.gpu.graphs import Replay
from grpo_kernels.gpu.passes import Passes, Shape
from grpo_kernels.lines import StaticLines
from grpo_kernels.paths import choose_paths
from grpo_kernels.prefix import prefill
from grpo_kernels.score import Trees, plain_score, score
from tests import tiny
from tests.kernels import stand_in_graphs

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


@pytest.mark.parametrize(("architecture", "bf16"), [("llama", False), ("qwen3_5", False), ("qwen3", True)])
def test_padding_and_replaying_change_nothing(architecture, bf16, model_folder, monkeypatch):
    stand_in_graphs.install(monkeypatch)
    model, passes = tiny.load(model_folder(architecture)), Passes(1024, patience=0)
    compare_with_ordinary_passes(model, passes, 0.03 if bf16 else 1e-5, bf16)
    assert stand_in_graphs.Graph.replays > 20


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_a_run_with_every_kind_of_graph_makes_the_usual_updates(architecture, make_trainer, monkeypatch):
    monkeypatch.setattr("grpo.model.load.speed_up_layers", lambda _: None)  # A GPU has none of a CPU's paths.
    settings = {"architecture": architecture, "max_steps": 5, "beta": 0.1}
    usual, replaying = make_trainer(out="usual", **settings), make_trainer(**settings)
    start = tiny.flat(usual.model)
    usual.train()
    stand_in_graphs.install(monkeypatch)
    replaying.policy.paths.packed_rows = replaying.policy.paths.joined_decoding = False
    replaying.policy.lines, replaying.policy.passes = StaticLines(graphs=True), Passes(1024)
    replaying.train()
    assert replaying.policy.lines._graphs and replaying.policy.reference.passes._replays
    assert {key[:2] for key in replaying.policy.passes._replays} == {
        (module._read_trunks, False),
        (module._read_trees, True),
    }
    assert tiny.relative_error(tiny.flat(replaying.model) - start, tiny.flat(usual.model) - start) < 1e-4


def test_a_hook_sees_every_pass(make_trainer, monkeypatch):
    stand_in_graphs.install(monkeypatch)
    trainer, seen = make_trainer(max_steps=4), []
    trainer.policy.paths.packed_rows, trainer.policy.passes = False, Passes(1024, patience=0)
    trainer.model.model.norm.weight.register_hook(lambda _: seen.append(trainer.state.global_step))
    trainer.train()
    assert set(seen) == {0, 1, 2, 3} and not stand_in_graphs.Graph.replays


def test_a_recording_that_fails_is_done_without_but_fails_the_trial(model_folder, monkeypatch):
    stand_in_graphs.install(monkeypatch)
    monkeypatch.setattr(torch.cuda, "graph", Mock(side_effect=RuntimeError("capture invalidated")))
    model = tiny.load(model_folder())
    with torch.no_grad(), pytest.warns(UserWarning, match="without CUDA graphs"):
        found = score(model, *BATCHES[0], 1.0, read=Passes(1024, patience=0).read_trees)[0]
        assert tiny.relative_error(found, plain_score(model, *BATCHES[0], 1.0)[0]) < 1e-5
    chosen = choose_paths(model, bf16=True)
    assert not chosen.cuda_graphs and "capture invalidated" in chosen.warnings[-1] and gc.isenabled()


def test_the_trial_passes_sound_replays_and_drops_one_that_ignores_its_inputs(model_folder, monkeypatch):
    stand_in_graphs.install(monkeypatch)
    assert choose_paths(tiny.load(model_folder()), bf16=True).graphed_passes
    forward = Replay.forward
    monkeypatch.setattr(Replay, "forward", lambda own, inputs: forward(own, own._inputs))
    assert not choose_paths(tiny.load(model_folder()), bf16=True).graphed_passes


def test_only_a_small_shape_that_comes_again_is_recorded_and_only_while_the_weights_stay(model_folder, monkeypatch):
    model, passes = tiny.load(model_folder()), Passes(1024)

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


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_what_is_recorded_neither_waits_for_the_device_nor_copies_from_the_host(
    architecture, model_folder, monkeypatch
):
    """On the meta device, reading a value raises."""

    class NothingFromTheHost(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if operation in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default):
                assert result.is_cpu or not any(own.is_cpu for own in args if torch.is_tensor(own))
            return result

    monkeypatch.setattr("transformers.utils.import_utils.is_cuda_stream_capturing", lambda: True)
    model, trees = tiny.load(model_folder(architecture)).to("meta"), Trees([A, B], 1, [0, 1], [[8, 9], [10]])
    inputs = module._padded(trees, Shape.of(trees).rounded(), model.device)
    with NothingFromTheHost(), monkeypatch.context() as patch:
        patch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())  # It knows no meta device.
        module._read_trees(model, *inputs).sum().backward()
    assert model.model.norm.weight.grad is not None
