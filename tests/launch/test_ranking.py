"""`grpo compare` on runs whose settings differ."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest

from evaluation.outcomes import Generated, outcome_of
from evaluation.result import stored
from grpo import Config
from grpo.run.folder import RunFolder
from problems import Problem

QUESTION = {"type": "decision", "instructions": "Late?"}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, right, rows=range(100), **train):
        """It is right on the rows below `right`."""
        problems = [Problem(state=f"Row {row}", question=QUESTION, label=row % 2 == 0) for row in rows]
        replies = [json.dumps({"decision": (row % 2 == 0) == (row < right)}) for row in rows]
        outcomes = [outcome_of(p, Generated(text, False), None, ()) for p, text in zip(problems, replies, strict=True)]
        (folder := RunFolder(name)).path.mkdir()
        folder.write("eval-after", stored(name, problems, outcomes, {}))
        config = asdict(Config(model="m", output_dir=name, **train))
        folder.write("config", {"train": config, "identity": {}, "judge": {"spec": "mock", "cache": f"{name}/c"}})
        folder.metrics.touch()
        return name

    return write


def test_runs_are_grouped_by_their_settings_and_ranked_on_the_rows_that_they_share(run, grpo):
    names = [run("slow", 50), run("fast", 90, learning_rate=0.1), run("fast2", 86, learning_rate=0.1, seed=2)]
    names.append(run("long", 85, range(20, 140), learning_rate=0.1, max_steps=9))
    found = json.loads(grpo("compare", *names, "--json")[1])
    assert found["n"] == 80 and found["differing"] == ["train.learning_rate", "train.max_steps"]
    assert [(group["runs"], group["score"], group["verdict"]) for group in found["groups"]] == [
        (["fast", "fast2"], pytest.approx(68 / 80), "first"),
        (["long"], 65 / 80, "within noise"),
        (["slow"], 30 / 80, "behind"),
    ]
    printed = grpo("compare", *names)[1]
    assert "87.5%, 82.5%" in printed and "train.max_steps" in printed and "train.seed" not in printed


def test_seeds_of_one_training_are_still_held_against_the_baseline(run, grpo):
    names = run("old", 50), run("a", 90, learning_rate=0.1), run("b", 88, learning_rate=0.1, seed=2, save_steps=7)
    assert json.loads(grpo("compare", *names, "--json")[1])["verdict"] == "improved"


def test_runs_that_share_no_rows_are_refused(run, grpo):
    status, _, err = grpo("compare", run("a", 50), run("b", 50, range(100, 200), learning_rate=0.1))
    assert status == 2 and "share no held-out problems" in err


def test_a_model_that_is_no_run_can_be_the_baseline(run, grpo, model_folder):
    evaluation = json.loads(Path(run("old", 50), "eval-after.json").read_text()) | {"model": str(model_folder())}
    Path("base.json").write_text(json.dumps(evaluation))
    status, out, _ = grpo("compare", "base.json", run("new", 90))
    assert status == 0 and "Improved but not replicated" in out
