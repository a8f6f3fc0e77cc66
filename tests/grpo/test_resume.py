import json
import multiprocessing
import os
import random
import resource
import signal
import time

import pytest
import torch
from safetensors.torch import load_file

from grpo import RewardError, TrainingError
from grpo.errors import SetupError
from tests import tiny
from tests.conftest import PROMPTS
from tests.grpo import script

# Every part of a run's state is in play: Adam's moments, the shuffle, redraws, the reference and Python's generator.
EVERYTHING = {"optim": "adamw", "learning_rate": 0.01, "shuffle_dataset": True, "noisy": True, "max_redraws": 1}
EVERYTHING |= {"trust_region": 0.001}
WITHOUT_FAULT = {"allow_code_change": True}  # The reward captures the fault that is planted in it.


def outcome(run):
    weights = load_file(next((run / "model").glob("*.safetensors")))
    metrics = [tiny.untimed(line) for line in tiny.lines(run / "metrics.jsonl")]
    return (
        {name: weight.numpy().tobytes() for name, weight in weights.items()},
        metrics,
        tiny.lines(run / "completions.jsonl"),
    )


@pytest.fixture(scope="module")
def spawn():
    """Starts the script in a new process, without paying for the imports each time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["grpo.trainer", "transformers.models.llama.modeling_llama"])

    def start(*arguments):
        process = context.Process(target=script.main, args=arguments)
        process.start()
        return process

    return start


def status(process):
    process.join(180)
    process.kill()
    return process.exitcode


@pytest.mark.parametrize("kills", [6, pytest.param(20, marks=pytest.mark.slow)])
def test_a_run_killed_again_and_again_ends_bit_for_bit_the_same(kills, spawn, model_folder, tmp_path):
    options, run, rng = (
        EVERYTHING | {"max_steps": 8 * kills, "num_iterations": 2},
        tmp_path / "killed",
        random.Random(0),
    )
    assert status(spawn(model_folder(), tmp_path / "whole", options)) == 0

    def last_written():
        return max((path.stat().st_mtime_ns for path in run.glob("metrics.jsonl")), default=0)

    killed_while_saving = 0
    for number in range(kills):
        process, before = spawn(model_folder(), run, options), last_written()
        while process.is_alive() and last_written() == before:
            time.sleep(0.001)
        time.sleep(rng.random() * 0.1)
        while number % 2 and process.is_alive() and not any(run.glob("checkpoints/*.partial")):
            pass
        process.kill()
        assert status(process) == -signal.SIGKILL
        killed_while_saving += any(run.glob("checkpoints/*.partial"))
    assert killed_while_saving
    assert status(spawn(model_folder(), run, options)) == 0
    assert outcome(run) == outcome(tmp_path / "whole")
    assert len(list((run / "checkpoints").iterdir())) == 2


@pytest.mark.parametrize(
    ("name", "architecture", "adapter"),
    [("SIGTERM", "llama", {}), ("SIGINT", "qwen3_5_vision", {}), ("SIGTERM", "qwen3_5_vision", {"lora_r": 2})],
)
def test_a_signal_saves_and_the_same_command_resumes(name, architecture, adapter, model_folder, tmp_path):
    model, options = model_folder(architecture), EVERYTHING | adapter | {"max_steps": 5, "save_steps": 100}
    with pytest.raises(SystemExit if name == "SIGTERM" else KeyboardInterrupt):
        script.main(model, tmp_path / "run", options | {"fault": {"rank": 0, "kind": name}})
    assert os.listdir(tmp_path / "run/checkpoints") == ["step-000003"] and not (tmp_path / "run/model").exists()
    for folder in ("run", "whole"):
        script.main(model, tmp_path / folder, options | WITHOUT_FAULT)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_a_reward_that_raises_loses_no_finished_step(model_folder, tmp_path):
    with pytest.raises(RewardError):
        script.main(model_folder(), tmp_path / "run", {"fault": {"rank": 0, "kind": "raise"}, "save_steps": 100})
    assert os.listdir(tmp_path / "run/checkpoints") == ["step-000002"]
    for folder in ("run", "whole"):
        script.main(model_folder(), tmp_path / folder, dict(WITHOUT_FAULT))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_a_full_disk_leaves_the_last_checkpoint_good(make_trainer, tmp_path):
    limits, settings = resource.getrlimit(resource.RLIMIT_FSIZE), {"max_steps": 4, "save_steps": 1, "optim": "adamw"}

    def fill_disk(trainer, _):
        if trainer.state.global_step == 3:  # From here on, writes fail part of the way through a checkpoint.
            resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, limits[1]))

    try:
        with pytest.raises(TrainingError, match=r"cannot write .*step-000003"):
            make_trainer(on_step=fill_disk, save_total_limit=1, **settings).train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path / "run/checkpoints") == ["step-000002"]
    for folder in ("run", "whole"):
        make_trainer(out=folder, **settings).train()
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_a_finished_run_is_left_as_it_is(make_trainer, tmp_path):
    make_trainer().train()
    first = outcome(tmp_path / "run")
    again = make_trainer(token_budget=99)
    again.train()
    assert outcome(tmp_path / "run") == first
    assert torch.equal(tiny.flat(again.model), tiny.flat(tiny.load(tmp_path / "run/checkpoints/step-000002")))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"seed": 1}, "seed was 42, now 1"),
        ({"rows": PROMPTS[1:]}, "train_dataset changed"),
        ({"rewards": lambda **_: []}, "reward_funcs changed"),
    ],
)
def test_a_different_run_is_never_overwritten(make_trainer, tmp_path, change, words):
    make_trainer().train()
    before = (tmp_path / "run/config.json").read_text()
    with pytest.raises(SetupError, match=words):
        make_trainer(**change)
    assert (tmp_path / "run/config.json").read_text() == before


def test_a_failed_start_does_not_spoil_the_folder_but_a_models_folder_is_refused(make_trainer, tmp_path):
    with pytest.raises(SetupError):
        make_trainer(model="./misspelt")
    make_trainer().train()
    with pytest.raises(SetupError, match="not written by typed-grpo"):
        make_trainer(out="run/model")


def test_two_processes_cannot_train_in_one_folder(make_trainer, spawn, model_folder, tmp_path):
    other = spawn(model_folder(), tmp_path / "run", {"fault": {"rank": 0, "kind": "stall"}})
    try:
        while other.is_alive() and not (tmp_path / "run/metrics.jsonl").exists():
            time.sleep(0.01)
        with pytest.raises(SetupError, match="another process is training"):
            make_trainer()
    finally:
        other.kill()


def test_a_checkpoint_from_a_newer_version_is_refused(make_trainer, tmp_path):
    make_trainer().train()
    path = tmp_path / "run/checkpoints/step-000002/state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(SetupError, match="newer typed-grpo"):
        make_trainer()
