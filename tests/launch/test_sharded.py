"""`grpo train` under `accelerate launch`, with the model split between two CPU processes."""

import json
import sys
from pathlib import Path

import pytest

from tests import tiny
from tests.grpo.test_processes import accelerate, finish, free_port, start
from tests.launch.conftest import write_task

FSDP = """
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
num_machines: 1
num_processes: 2
"""


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def both_ways(grpo, *arguments, settings):
    """Trains into `sharded` and `alone`, and returns each one's eval.json."""
    flags = [f"--set={setting}" for setting in (*settings, "train.sharding=full")]
    launched = accelerate("-m", "grpo", "train", *arguments, "--out=sharded", *flags)
    try:
        assert grpo("train", *arguments, "--out=alone", settings=settings)[0] == 0
    finally:
        [(errors, status)] = finish(launched)
    assert status == 0, errors
    assert json.loads(Path("sharded/paths.json").read_text())["shards"] == 2 and Path("sharded/report.html").is_file()
    return [json.loads(Path(run, "eval.json").read_text()) for run in ("sharded", "alone")]


def replies(run, when):
    return [row["text"] for row in json.loads(Path(run, f"eval-{when}.json").read_text())["rows"]]


@pytest.mark.slow
def test_a_table_gives_the_student_that_one_process_gives(grpo, model_folder):
    Path("rows.csv").write_text("text,team\n" + "".join(f"{n} {'xo'[n % 2] * 4},{'ab'[n % 2]}\n" for n in range(401)))
    settings = [f"train.model={model_folder()}", "train.max_steps=4", "train.optim=sgd", "train.learning_rate=0.1"]
    sharded, alone = both_ways(grpo, "rows.csv", "--state=text", "--question=Team?", "--label=team", settings=settings)
    origin = tiny.flat(tiny.load(model_folder()))
    for name in ("model", "best"):
        found, expected = (tiny.flat(tiny.load(Path(run, name))) - origin for run in ("sharded", "alone"))
        assert tiny.relative_error(found, expected) < 1e-4
    assert all(replies("sharded", when) == replies("alone", when) for when in ("before", "after"))
    for key in ("temperature", "raw_calibration_error"):
        assert sharded["probabilities"][key] == pytest.approx(alone["probabilities"][key], rel=1e-3)


@pytest.mark.slow
def test_a_run_that_is_stopped_examines_its_best_model_beside_the_one_in_training(grpo, model_folder, tmp_path):
    write_task(tmp_path, model_folder())
    Path("dev.jsonl").write_text(Path("test.jsonl").read_text().replace("Case", "Note"))
    settings = ["train.objective=exact", "anchor.problems=dev.jsonl", "anchor.every=1", "anchor.patience=1"]
    sharded, alone = both_ways(grpo, "task.toml", settings=[*settings, "train.learning_rate=0.01"])
    assert sharded["verdict"] == alone["verdict"] and "Stopped at step 1," in sharded["verdict"]
    assert replies("sharded", "after") == replies("alone", "after") == replies("alone", "before")
    assert tiny.flat(tiny.load("sharded/model")).equal(tiny.flat(tiny.load(model_folder())))


@pytest.mark.slow
def test_an_accelerate_file_that_asks_for_fsdp_is_refused(model_folder, tmp_path):
    write_task(tmp_path, model_folder())
    Path("fsdp.yaml").write_text(FSDP)
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--config_file=fsdp.yaml"]
    launcher += ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    [(errors, status)] = finish(start([*launcher, "-m", "grpo", "train", "task.toml", "--out=run"]))
    assert status and "grpo: Accelerate is set up for FSDP" in errors and not Path("run/checkpoints").exists()
