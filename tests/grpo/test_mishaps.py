"""Edited code, rewards that are down, hooks that fail, and folders that are not as they were left."""

import shutil
from pathlib import Path

import pytest
import torch

from grpo import RewardError, TrainingError, tasks
from grpo.errors import SetupError
from grpo.run import files
from grpo.run.code import code_fingerprint
from tests import tiny
from tests.conftest import PROMPTS

ADAM = {"optim": "adamw", "learning_rate": 0.01, "max_steps": 4}
REWARD = """
LIMIT = 5

def helper(ids):
    return float(sum(ids) % 7 > LIMIT)

def reward(completion_ids, **_):
    return [helper(ids) for ids in completion_ids]

def unrelated():
    return 1
"""


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(tasks, "FIRST_PAUSE", 0.001)


@pytest.fixture
def written(tmp_path):
    def load(source):
        (tmp_path / "mine.py").write_text(source)
        names = {"__name__": "mine"}
        exec(compile(source, str(tmp_path / "mine.py"), "exec"), names)
        return names["reward"]

    return load


def weights(run):
    return tiny.flat(tiny.load(run / "model"))


@pytest.mark.parametrize(
    ("old", "new", "is_an_edit"),
    [
        ("[helper(ids)", "[-helper(ids)", True),
        ("% 7", "% 11", True),
        ("LIMIT = 5", "LIMIT = 55", True),
        ("def helper", "# A comment\n\n\ndef helper", False),
        ("return 1", "return 22", False),
    ],
)
def test_what_counts_as_an_edit(old, new, is_an_edit, written):
    first = code_fingerprint(written(REWARD))
    assert (code_fingerprint(written(REWARD.replace(old, new))) != first) == is_an_edit


def test_edited_or_added_code_resumes_only_knowingly(make_trainer, written):
    make_trainer(written(REWARD), on_step=lambda *_: "enough").train()
    with pytest.raises(SetupError, match="other code for advantage_func"):
        make_trainer(written(REWARD), advantage_func=lambda rewards, _: -rewards)
    edited = written(REWARD.replace("% 7", "% 11"))
    with pytest.raises(SetupError, match=r"other code for reward\..*allow_code_change"):
        make_trainer(edited)
    assert make_trainer(edited, allow_code_change=True).state.global_step == make_trainer(edited).state.global_step == 1


class Down(Exception):
    transient = True


@pytest.mark.parametrize("raises", [False, True])
def test_after_an_outage_the_weights_are_an_unbroken_runs(raises, make_trainer, tmp_path):
    failures = []

    def reward(completion_ids, trainer_state, **_):
        if trainer_state.global_step == 2 and failures:
            failures.pop()
            if raises:
                raise Down
            return [None] * len(completion_ids)
        return tiny.low_ids(completion_ids)

    make_trainer(reward, out="whole", **ADAM).train()
    failures += range(9)
    make_trainer(reward, out="waited", **ADAM).train()
    assert not failures
    failures += range(1000)
    with pytest.raises(RewardError, match=r"gave up on a step after \d+ s.*saved at step 2"):
        make_trainer(reward, out="resumed", reward_patience=0.01, **ADAM).train()
    failures.clear()
    make_trainer(reward, out="resumed", **ADAM).train()
    for run in ("waited", "resumed"):
        assert torch.equal(weights(tmp_path / run), weights(tmp_path / "whole"))
        assert len(tiny.lines(tmp_path / run / "metrics.jsonl")) == 4


def test_prompts_that_no_reward_can_score_give_way_to_later_ones(make_trainer):
    def reward(prompts, completion_ids, **_):
        return [None] * len(prompts) if prompts[0] != "Hm" else tiny.low_ids(completion_ids)

    trainer = make_trainer(reward, prompts_per_step=1, shuffle_dataset=False)
    trainer.train()
    assert all(step["reward"] is not None for step in trainer.state.log_history)
    assert trainer.state.prompts_drawn[""] == 2 * len(PROMPTS) and "skipped" in trainer.state.warnings


@pytest.mark.parametrize("iterations", [1, 2])
def test_a_failure_in_on_step_is_raised_once_all_is_saved_and_logged(iterations, make_trainer, tmp_path):
    def on_step(_, metrics):
        if metrics["step"] == 1:
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        make_trainer(on_step=on_step, num_iterations=iterations, **ADAM).train()
    again = make_trainer(on_step=on_step, num_iterations=iterations, **ADAM)
    assert again.state.global_step == iterations
    again.train()
    make_trainer(out="whole", num_iterations=iterations, **ADAM).train()
    assert [line["step"] for line in tiny.lines(tmp_path / "run/metrics.jsonl")] == [1, 2, 3, 4]
    assert torch.equal(weights(tmp_path / "run"), weights(tmp_path / "whole"))


@pytest.mark.parametrize("hook", ["prefetch", "preview"])
def test_a_failure_to_start_early_is_told(hook, make_trainer, capsys):
    async def reward(completion_ids, **_):
        return tiny.low_ids(completion_ids)

    async def broken(*_, **__):
        raise KeyError("mine")

    setattr(reward, hook, broken)
    make_trainer(reward).train()
    assert capsys.readouterr().err.count(f"reward.{hook} raised KeyError: 'mine'") == 1


def test_a_finished_run_with_no_checkpoints_is_not_trained_over(make_trainer, tmp_path):
    make_trainer().train()
    shutil.rmtree(tmp_path / "run/checkpoints")
    stamps = {path: path.stat().st_mtime_ns for path in (tmp_path / "run").rglob("*") if path.name != "config.json"}
    again = make_trainer()
    again.train()
    assert again.state.global_step == 2 and torch.equal(tiny.flat(again.model), weights(tmp_path / "run"))
    assert all(path.stat().st_mtime_ns == stamp for path, stamp in stamps.items() if path.name != ".lock")


def test_a_model_that_was_saved_before_a_crash_does_not_close_the_run(make_trainer):
    first = make_trainer(max_steps=3, on_step=lambda _, metrics: metrics["step"] == 2 and interrupt())
    with pytest.raises(KeyboardInterrupt):
        first.train()
    first.save_model()
    assert make_trainer(max_steps=3).state.global_step == 0


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_the_old_folder_outlives_a_failure_to_put_the_new_in_place(error, tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/weights").write_text("old")
    move = Path.replace

    def fail_for_the_new(self, target):
        if self.name == target.name == "model":
            raise error
        return move(self, target)

    monkeypatch.setattr(Path, "replace", fail_for_the_new)
    with pytest.raises((TrainingError, KeyboardInterrupt)), files.replacing(tmp_path / "model") as partial:
        partial.mkdir()
    files.recover(tmp_path / "model")
    assert (tmp_path / "model/weights").read_text() == "old"


def test_only_the_main_process_saves_a_model(make_trainer, tmp_path):
    trainer = make_trainer()
    trainer._processes.is_main = False
    trainer.save_model(tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


def test_advice_fits_its_cause(make_trainer, tmp_path):
    with pytest.raises(KeyError):
        make_trainer(on_step=lambda *_: {}["stop"]).train()
    with pytest.raises(SetupError, match=r"set model to .*step-000001"):
        make_trainer(seed=1)
    file = tmp_path / "run/checkpoints/step-000001/model.safetensors"
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(SetupError, match=r"damaged\. Delete that checkpoint"):
        make_trainer()
    with pytest.raises(TrainingError) as caught:
        files.write_json(file / "inside.json", {})
    assert "cannot write" in str(caught.value) and "full" not in str(caught.value)


def test_greedy_probabilities_do_not_follow_the_training_temperature(make_trainer):
    cool, warm = (make_trainer(temperature=value, out=str(value)).generate(["Hi"])[0] for value in (0.5, 1.0))
    assert cool.logprobs == warm.logprobs


def test_a_resumed_run_goes_on_in_the_same_wandb_run(make_trainer, monkeypatch):
    calls = []
    monkeypatch.setattr("accelerate.Accelerator.init_trackers", lambda _, *arguments: calls.append(arguments[2]))
    monkeypatch.setattr("accelerate.accelerator.filter_trackers", lambda names, _: names)
    monkeypatch.delenv("WANDB_RUN_ID", raising=False)
    for out in ("run", "run", "other"):
        make_trainer(out=out, report_to="wandb", on_step=lambda *_: "enough").train()
    assert calls[0] == calls[1] != calls[2] and calls[0]["wandb"]["resume"] == "allow"
