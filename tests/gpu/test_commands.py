"""The command line from end to end."""

import csv
import json
from pathlib import Path

import pytest

from launch.cli import main

pytestmark = pytest.mark.gpu


def test_exact_groups_from_a_local_judge_and_then_predict(folder, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("messages.csv").write_text("text\n" + "".join(f"Case {number}\n" for number in range(40)))
    task = ["--state", "text", "--question", "Team?", "--options", "a", "b", "--judge", f"local:{model_folder('t5')}"]
    settings = [f"model={folder}", "max_steps=3", "prompts_per_step=2", "max_completion_length=20"]
    assert main(["train", "messages.csv", *task, "--out", "run", *(f"--set=train.{item}" for item in settings)]) == 0
    recorded = json.loads(Path("run/paths.json").read_text())
    assert recorded["bf16"] and recorded["cuda_graphs"] and not recorded["warnings"]
    assert sum(recorded["update_passes"].values()) >= 3

    assert main(["predict", "run", "messages.csv", "--out", "labelled.csv"]) == 0
    rows = list(csv.DictReader(Path("labelled.csv").read_text("utf-8-sig").splitlines()))
    assert len(rows) == 40 and all(row["answer"] in "ab" and 0.5 <= float(row["probability"]) <= 1 for row in rows)
