"""`grpo train` guards its runs against collapse."""

import json
from pathlib import Path

import pytest

from launch.pipeline.development import BestMatch
from tests import tiny


def stored(run, name):
    return json.loads(Path(run, f"{name}.json").read_text())


@pytest.mark.parametrize(("given", "expected"), [([], 0.15), (["train.trust_region=0"], 0)])
def test_the_guards_are_on_unless_they_are_set(given, expected, task, grpo):
    assert grpo("train", "task.toml", "--out=run", settings=[*given, "train.max_steps=1"])[0] == 0
    config, (step,) = stored("run", "config")["train"], tiny.lines(task / "run/metrics.jsonl")
    assert config["trust_region"] == expected and config["stop_on_collapse"] and config["loss_type"] == "dapo"
    assert ("trust_region/shift" in step) == bool(expected)


@pytest.mark.parametrize(
    ("given", "expected"),
    [([], "cispo"), (["train.loss_type=grpo"], "grpo"), (["train.epsilon_high=0.28"], "dapo")],
)
def test_stale_replies_are_not_clipped_unless_the_user_asks(given, expected, task, grpo):
    settings = ["train.steps_ahead=2", "train.max_steps=1", *given]
    for _ in range(2):
        assert grpo("train", "task.toml", "--out=run", settings=settings)[0] == 0
        assert stored("run", "config")["train"]["loss_type"] == expected


@pytest.mark.parametrize(("stop", "best"), [(1, 1), (4, 3)], ids=["before any look", "after a look"])
def test_a_collapsed_run_gets_its_verdict_and_may_go_on(stop, best, task, student, grpo, monkeypatch):
    def measure(self, trainer):
        if (step := trainer.state.global_step) != 4:
            self.record["best"] = step
        self.record["stop"] = "Held." if step == stop else None  # The closing look must not bar the way on.
        return {"score": 1.0, "n": 1}

    def model():
        return {path.name: path.read_bytes() for path in Path("run/model").iterdir()}

    monkeypatch.setattr(BestMatch, "_measure", measure)
    for module in ("recorder", "symptoms"):
        monkeypatch.setattr(f"grpo.run.{module}.collapse", lambda history, *_: len(history) >= stop and "planted")
    Path("rows.csv").write_text("text,team\n" + "".join(f"Case {n},{'ab'[n % 2]}\n" for n in range(300)))
    command = "train", "rows.csv", "--state=text", "--question=?", "--label=team", "--out=run"
    settings = [f"train.model={student}/model", "train.max_steps=6", "train.objective=grpo", "train.weight_decay=1"]

    status, out, _ = grpo(*command, settings=settings)
    assert status == 0 and f"at step {stop}, the model has collapsed: planted" in out
    assert f"The run stopped at step {stop} of 6" in stored("run", "eval")["verdict"]
    assert (f"The model is that of step {best} of {stop}" in out) == (best < stop)
    stopped, scored_at = model(), Path("run/eval-after.json").stat().st_mtime_ns
    assert grpo(*command, settings=settings)[:2] == (0, out) and model() == stopped

    assert grpo(*command, settings=[*settings, "train.stop_on_collapse=false"])[0] == 0
    assert len(tiny.lines(task / "run/metrics.jsonl")) == 6 and "stopped" not in stored("run", "eval")["verdict"]
    assert Path(f"run/wrong-at-step-{stop}.csv").exists() and Path("run/wrong.csv").exists()
    assert model() != stopped and Path("run/eval-after.json").stat().st_mtime_ns > scored_at
