"""Two real CPU processes against one."""

import json
import os
import socket
import subprocess
import sys

import pytest

from tests import tiny
from tests.grpo import script


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def accelerate(*arguments, machine=None, port=None):
    """Two processes under `accelerate launch`: on one machine, or as one of two machines."""
    command = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    command += ["--main_process_ip", "127.0.0.1", "--main_process_port", port or free_port()]
    if machine is not None:
        command += ["--num_machines", "2", "--machine_rank", str(machine), "--same_network"]
    return start([*command, *map(str, arguments)])


def start(command, on_gpu=False, **environment):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"} | environment
    environment |= {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def finish(*processes):
    try:
        return [(process.communicate(timeout=180)[1], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


def bare_ranks(model, out, options):
    """With no launcher above them that would stop one when the other fails."""
    meeting = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [sys.executable, script.__file__, model, out, json.dumps(options)]
    return [start(command, **meeting, RANK=str(rank), LOCAL_RANK=str(rank)) for rank in range(2)]


@pytest.mark.parametrize(
    ("machines", "options"),
    [
        # Rank 0 has two groups, and rank 1 has one, which is flat at every other step.
        ([None], {"scale_rewards": "batch", "loss_type": "bnpo", "num_iterations": 2, "steps_ahead": 1}),
        # Rank 1's groups are all flat with no KL term, and a redraw of one group leaves it idle.
        ([0, 1], {"beta": 0, "prompts_per_step": 4, "max_redraws": 1, "loss_type": "grpo"}),
        # Rank 1 has no group at all, and must still step back as far as rank 0 does.
        ([None], {"prompts_per_step": 1, "trust_region": 5e-4}),
    ],
    ids=["uneven", "two machines", "idle rank"],
)
def test_two_processes_make_the_update_that_one_makes(machines, options, model_folder, tmp_path):
    model, port = model_folder(), free_port()
    arguments = script.__file__, model, tmp_path / "two", json.dumps(options)
    launched = [accelerate(*arguments, machine=machine, port=port) for machine in machines]
    script.main(model, tmp_path / "one", dict(options))
    for errors, status in finish(*launched):
        assert status == 0, errors

    start_, one, two = (tiny.flat(tiny.load(f)) for f in (model, tmp_path / "one/model", tmp_path / "two/model"))
    assert tiny.relative_error(two - start_, one - start_) < 2e-5
    logs = [tiny.lines(tmp_path / name / "metrics.jsonl") for name in ("one", "two")]
    assert [line["learning_rate"] for line in logs[1]] == pytest.approx([0, 0.1, 0.2 / 3, 0.1 / 3])
    assert any(line.get("trust_region/kept", 1) < 1 for line in logs[1]) == ("trust_region" in options)
    for alone, together in zip(*logs, strict=True):
        assert together.pop("only_on_rank_1", None) == (None if options.get("prompts_per_step") == 1 else 7)
        assert tiny.untimed(together) == pytest.approx(tiny.untimed(alone), rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("SIGKILL", "another process died"),
        pytest.param("stall", "stopped answering", marks=pytest.mark.slow),
        ("raise", "reward raised ValueError: planted"),
    ],
)
def test_a_failure_on_one_rank_ends_the_other_with_an_error(kind, words, model_folder, tmp_path):
    options = {"fault": {"rank": 1, "kind": kind}, "ddp_timeout": 15 if kind == "stall" else 600}
    main, other = bare_ranks(model_folder(), tmp_path, options)
    try:
        [(errors, status)] = finish(main)
    finally:
        other.kill()
        other.communicate()
    assert status == 1 and words in errors
    assert (tmp_path / "checkpoints/step-000002").is_dir()


@pytest.mark.parametrize("k", [1, pytest.param(0, marks=pytest.mark.slow)], ids="{} ahead".format)
def test_a_signal_to_one_rank_saves_both_and_the_run_resumes_on_one(k, model_folder, tmp_path):
    model = model_folder()
    # The reward captures the fault, so that must be the same on resuming.
    options = {"fault": {"rank": 1, "kind": "SIGTERM"}, "steps_ahead": k}
    ranks = bare_ranks(model, tmp_path / "run", options | {"save_steps": 100})
    assert [status for _, status in finish(*ranks)] == [143, 143]
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == [f"step-{3 - k:06d}"]
    for name in ("run", "whole"):
        script.main(model, tmp_path / name, dict(options))
    start_, resumed, whole = (
        tiny.flat(tiny.load(f)) for f in (model, tmp_path / "run/model", tmp_path / "whole/model")
    )
    assert tiny.relative_error(resumed - start_, whole - start_) < 2e-5
