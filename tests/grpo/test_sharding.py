"""Sharded runs on real CPU processes, against one process that shards nothing."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from grpo import Config, Trainer
from grpo.errors import SetupError
from grpo.model import load
from grpo.model.sharded import shards
from grpo.records import Sample
from tests import tiny
from tests.grpo import sharded_script
from tests.grpo.test_processes import finish, free_port, start
from tests.vllm_stand_in import standing_in

# On a GPU, Accelerate makes a group of one process too. On a CPU it does not.
ONE_RANK = """
import json, sys, torch
from tests.grpo.sharded_script import run
torch.distributed.init_process_group("gloo", rank=0, world_size=1)
run(**json.loads(sys.argv[1]), sharding="full")
"""


def launch(cases, count=2, on_gpu=False):
    """With no launcher above them that would stop one when another fails."""
    meeting = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [sys.executable, sharded_script.__file__, json.dumps(cases, default=str)]
    return [start(command, on_gpu, **meeting, RANK=str(rank), LOCAL_RANK=str(rank)) for rank in range(count)]


def succeed(ranks):
    """Returns what the main process said."""
    outcomes = finish(*ranks)
    assert not any(status for _, status in outcomes), "\n".join(errors for errors, _ in outcomes)
    return outcomes[0][0]


def weights(folder):
    (file,) = folder.glob("*.safetensors")
    return torch.cat([weight.flatten() for _, weight in sorted(load_file(file).items())])


def seen(run, rank=0):
    return json.loads((run / f"seen-{rank}.json").read_text())


def assert_same_training(run, expected, tolerance=1e-4):
    """The error is relative to the updates since the first checkpoint, though it has gathered over all."""
    origin = weights(min(expected.glob("checkpoints/*")))
    assert tiny.relative_error(weights(run / "model") - origin, weights(expected / "model") - origin) < tolerance
    for line, other in zip(*(tiny.lines(folder / "metrics.jsonl") for folder in (run, expected)), strict=True):
        assert tiny.untimed(line) == pytest.approx(tiny.untimed(other), rel=tolerance, abs=tolerance / 10)


def compare(cases, folder, count=2):
    """Runs each case on several processes, and on this one unsharded. Returns what the former said."""
    ranks = launch([case | {"out": folder / name} for name, case in cases.items()], count)
    try:
        for name, case in cases.items():
            sharded_script.run(folder / f"{name}, alone", **case | {"sharding": "none"})
    finally:
        said = succeed(ranks)
    return said


def assert_same_run(folder, name):
    run, alone = folder / name, folder / f"{name}, alone"
    assert_same_training(run, alone)
    assert weights(run / "copy").equal(weights(run / "model"))
    assert seen(run)["reply"] == seen(run, 1)["reply"] == seen(alone)["reply"]
    assert seen(run)["loss"] == pytest.approx(seen(alone)["loss"], rel=1e-3, abs=1e-6)


def cut_short(run, to):
    """A copy that has only the first checkpoint."""
    shutil.copytree(run, to, ignore=shutil.ignore_patterns("step-000002", "step-000003", "model", "copy"))
    return to


# Rank 0 has two groups and rank 1 has one, in other numbers of micro-batches.
CASES = {
    "optimizer": {"sharding": "optimizer", "samples": True, "trust_region": 1e-4},
    "full": {"sharding": "full", "trust_region": 1e-4},
    "idle rank": {"sharding": "full", "prompts_per_step": 1, "objective": "exact", "architecture": "qwen3_5"},
    # One process is ready to learn while the other still reads with the reference. Rank 1 has no row of lora_A.
    "adapter": {"sharding": "full", "objective": "dpo", "lora_r": 1, "activation_checkpointing": True},
}


def with_models(cases, model_folder):
    def with_model(architecture="llama", **case):
        return case | {"model": model_folder(architecture)}

    return {name: with_model(**case) for name, case in cases.items()}


def test_two_processes_make_one_processs_update_from_half_the_state_and_resume_on_one(model_folder, tmp_path):
    cases = with_models(CASES, model_folder)
    said = compare(cases, tmp_path)
    assert said.count("takes the plain path") == 1 and f"{model_folder('qwen3_5')}: sharded, it takes" in said
    for name in cases:
        assert_same_run(tmp_path, name)
    assert tiny.load(tmp_path / "full/model").config.architectures == ["LlamaForCausalLM"]

    for name, split in (("optimizer", ["state"]), ("full", ["state", "weights"])):
        run, alone = tmp_path / name, tmp_path / f"{name}, alone"
        assert min(step["trust_region/kept"] for step in tiny.lines(run / "metrics.jsonl")) < 0.8
        for part in split:
            assert [seen(run, rank)[part] for rank in (0, 1)] == pytest.approx([seen(alone)[part] / 2] * 2, rel=0.01)
        assert (run / "checkpoints/step-000001/optimizer/.metadata").is_file()
        sharded_script.run(cut_short(run, tmp_path / f"{name}, resumed"), **cases[name])
        assert_same_training(tmp_path / f"{name}, resumed", alone)

    damaged = cut_short(tmp_path / "full", tmp_path / "damaged")
    (damaged / "checkpoints/step-000001/optimizer/__1_0.distcp").write_bytes(b"")
    with pytest.raises(SetupError, match=r"optimizer is damaged\. Delete .*step-000001"):
        sharded_script.run(damaged, **cases["full"])


MORE_CASES = {
    "dpo": {"objective": "dpo", "architecture": "qwen3"},
    "sgd, no reference": {"optim": "sgd", "beta": 0, "max_grad_norm": 0, "max_redraws": 1},
    "dealt": {"updates_per_generation": 2, "max_steps": 4, "entropy_coef": 0.01},
    "reused": {"num_iterations": 2, "max_steps": 4, "activation_checkpointing": True},
    "recurrent adapter": {"lora_r": 2, "activation_checkpointing": True, "architecture": "qwen3_5_vision"},
    "softcap": {"architecture": "gemma2"},
    "gpt2": {"architecture": "gpt2"},
    "no cache": {"architecture": "mamba", "objective": "exact"},
}


@pytest.mark.slow
@pytest.mark.parametrize(("sharding", "count"), [("optimizer", 2), ("full", 2), ("full", 3)])
def test_other_objectives_and_models(sharding, count, model_folder, tmp_path):
    cases = with_models({name: case | {"sharding": sharding} for name, case in MORE_CASES.items()}, model_folder)
    compare(cases, tmp_path, count)
    for name in cases:
        assert_same_run(tmp_path, name)


@pytest.mark.slow
def test_under_a_gpus_autocast_the_update_is_within_bf16s_rounding(model_folder, tmp_path):
    narrow = tiny.save_model(tmp_path / "narrow", "qwen3", torch.bfloat16)
    cases = {
        "whole": {"model": model_folder()},
        "recurrent": {"model": model_folder("qwen3_5"), "activation_checkpointing": True},
        "frozen in bf16": {"model": narrow, "lora_r": 4},
    }
    shared = {"sharding": "full", "in_bf16": True, "optim": "sgd"}
    said = succeed(launch([case | shared | {"out": tmp_path / name} for name, case in cases.items()]))
    assert said.count("takes the plain path") == 1
    for name, case in cases.items():
        run, exact = tmp_path / name, tmp_path / "exact" / name
        sharded_script.run(exact, **case, optim="sgd")
        found, expected = (weights(out / "model") - weights(out / "checkpoints/step-000001") for out in (run, exact))
        assert 1e-4 < tiny.relative_error(found, expected) < 0.03, name


def test_standing_in_for_the_reference_leaves_no_cast_weight_behind(make_trainer, monkeypatch, request):
    torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=torch.distributed.HashStore())
    request.addfinalizer(torch.distributed.destroy_process_group)
    monkeypatch.setattr(shards, "_models", [])
    monkeypatch.setattr(load, "_computes_in_bf16", lambda *_: True)
    monkeypatch.setattr(load, "give_back_freed_memory", lambda _: None)  # It would slow the tests that follow.
    policy = make_trainer(architecture="mamba", sharding="full", rollout_func=sharded_script.rollouts).policy
    reference, samples = policy.frozen_copy(), [Sample([5, 6], [7, 8], [True] * 2, "", False)]
    with torch.no_grad():
        for weight in policy.weights().values():
            weight *= 2
        undisturbed, _ = policy.logprobs(samples, 1.0)
        others = [shards.Request(shards.Job.READ, copy=reference.copy)]
        monkeypatch.setattr(shards, "_most_urgent", lambda request: others.pop() if others else request)
        assert policy.logprobs(samples, 1.0)[0].equal(undisturbed) and not others


def test_a_path_that_only_the_real_weights_show_to_be_wrong_is_turned_off(make_trainer, monkeypatch, request):
    torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=torch.distributed.HashStore())
    request.addfinalizer(torch.distributed.destroy_process_group)
    monkeypatch.setattr(shards, "_models", [])
    monkeypatch.setattr(load, "give_back_freed_memory", lambda _: None)
    settings = {"sharding": "full", "rollout_func": sharded_script.rollouts}
    assert make_trainer(**settings).policy.paths.packed_rows
    load_model = load._load_model

    def cap(_, __, output):
        output.logits.clamp_(max=0.0)

    def capped(*arguments):
        model = load_model(*arguments)
        model.register_forward_hook(cap)
        return model

    monkeypatch.setattr(load, "_load_model", capped)
    paths = make_trainer(out="capped", **settings).policy.paths
    assert not (paths.packed_rows or paths.shared_prompts or paths.shared_keys)


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"lora_r": 4, "prompts_per_step": 1}], ids=["whole", "adapter, idle rank"])
def test_a_vllm_server_is_given_the_whole_of_a_sharded_model(more, model_folder, tmp_path):
    with standing_in(model_folder()) as server:
        case = {"model": model_folder(), "samples": True, "max_completion_length": 4} | server.settings | more
        succeed(launch([case | {"out": tmp_path / "two", "sharding": "full"}]))
        assert server.calls.count("completions") >= 12
        sharded_script.run(tmp_path / "one", **case)
    assert_same_training(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
def test_one_process_under_a_launcher_goes_through_fsdp(model_folder, tmp_path):
    command = [sys.executable, "-c", ONE_RANK, json.dumps({"model": model_folder(), "out": str(tmp_path / "one")})]
    succeed([start(command, MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())])
    sharded_script.run(tmp_path / "alone", model=model_folder())
    assert json.loads((tmp_path / "one/paths.json").read_text())["shards"] == 1
    assert_same_training(tmp_path / "one", tmp_path / "alone")


@pytest.mark.slow
@pytest.mark.parametrize(("sharding", "victim"), [("optimizer", 1), ("full", 1), ("full", 0)])
def test_a_kill_while_saving_leaves_a_checkpoint_that_resumes_in_any_way(sharding, victim, model_folder, tmp_path):
    case, killed = {"model": model_folder(), "sharding": sharding}, tmp_path / "killed"
    errors, status = finish(*launch([case | {"out": killed, "fault": {"rank": victim, "kind": "kill"}}]))[1 - victim]
    assert status == 1 and "another process died" in errors
    assert sorted(path.name for path in (killed / "checkpoints").iterdir()) == ["optimizer.partial", "step-000001"]

    whole, other = tmp_path / "whole", {"sharding": "optimizer" if sharding == "full" else "full"}
    sharded_script.run(whole, **case | {"sharding": "none"})
    runs = {name: cut_short(killed, tmp_path / name) for name in ("same", "other", "unsharded", "three")}
    runs["from unsharded"] = cut_short(whole, tmp_path / "from unsharded")
    changes = {"same": {}, "other": other, "unsharded": {"sharding": "none"}, "from unsharded": {}}
    unbroken = case | {"out": tmp_path / "unbroken"}
    succeed(launch([*(case | {"out": runs[name]} | change for name, change in changes.items()), unbroken]))
    succeed(launch([case | {"out": runs["three"]}], count=3))
    for run in runs.values():
        assert_same_training(run, whole)
        assert not list(run.glob("checkpoints/*.partial"))
    assert weights(runs["same"] / "model").equal(weights(tmp_path / "unbroken/model"))


@pytest.mark.slow
def test_a_full_disk_on_one_process_is_told_by_both(model_folder, tmp_path):
    case = {"model": model_folder(), "sharding": "full", "out": tmp_path, "fault": {"rank": 1, "kind": "disk"}}
    for errors, status in finish(*launch([case])):
        assert status == 1 and "No space left on device. What was there before is intact" in errors
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000001"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"sharding": "full"}, "this run would gather the whole model for each token"),
        ({"sharding": "full", "lora_r": 2, "load_in_4bit": True}, "cannot split 4-bit weights"),
        ({"sharding": "optimizer", "optim": "adamw_8bit"}, "cannot split the state of adamw_8bit"),
    ],
)
def test_what_cannot_be_sharded_is_refused_before_anything_is_written(settings, words, make_trainer, tmp_path):
    with pytest.raises(SetupError, match=words):
        make_trainer(**settings)
    assert not (tmp_path / "run").exists()


def test_a_loaded_model_is_not_split_under_its_owner(model_folder, tmp_path):
    config = Config(model=model_folder(), output_dir=tmp_path, sharding="full", objective="dpo")
    with pytest.raises(SetupError, match="loads the model itself"):
        Trainer(config, sharded_script.ROWS, model=tiny.load(model_folder()))


@pytest.mark.parametrize("engine", ["FSDP", "DEEPSPEED"])
def test_accelerates_own_sharding_is_refused(engine, make_trainer, monkeypatch):
    monkeypatch.setenv(f"ACCELERATE_USE_{engine}", "true")
    with pytest.raises(SetupError, match=f"set up for {engine}.*train.sharding"):
        make_trainer()
