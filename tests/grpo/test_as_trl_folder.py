"""What GRPOTrainer does to output_dir, and to the settings and attributes that a script changes."""

import json
from pathlib import Path

import pytest
from peft import LoraConfig
from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from grpo import GRPOConfig, GRPOTrainer
from tests import families, tiny

ROWS = [{"prompt": [{"role": "user", "content": f"{n} + 1?"}]} for n in range(4)]
SMALL = {"max_steps": 2, "max_completion_length": 2, "num_generations": 2, "per_device_train_batch_size": 2}
EVALUATED = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "metric_for_best_model": "reward"}


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = families.save(tmp_path / "tiny", "smollm2")

    def make(reward=tiny.low_ids, out="out", given=None, **settings):
        args = GRPOConfig(out, learning_rate=0.01, **SMALL | settings)
        return GRPOTrainer(model, reward, args, ROWS, ROWS[:1], **given or {})

    return make


def peaks_at_two(completions, trainer_state, **_):
    return [n % 2 - abs(trainer_state.global_step - 2.0) for n in range(len(completions))]


def put(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(json.dumps({"was": name}))


def is_intact(name, now=None):
    return json.loads(Path(now or name).read_text()) == {"was": name}


def kept(out="out"):
    return sorted(path.name for path in Path(out).glob("checkpoint-*"))


@pytest.mark.parametrize("name", ["run/config.json", "run/model/mine", "run/notes", "checkpoint-2/notes"])
def test_a_users_folder_under_one_of_our_names_is_refused_and_left_alone(make, name):
    put(f"out/{name}")
    with pytest.raises(ValueError, match=name.partition("/")[0]):
        make().train()
    assert is_intact(f"out/{name}") and len(list(Path("out").iterdir())) == 1


def test_resuming_from_elsewhere_keeps_the_users_files_and_links(make):
    make(out="first", save_steps=1).train()
    put("out/run.partial/mine")
    Path("out/checkpoint-final").symlink_to("run/checkpoints/step-000002")
    make().train(resume_from_checkpoint="first/checkpoint-1")
    assert is_intact("out/run.partial/mine") and kept() == ["checkpoint-1", "checkpoint-2", "checkpoint-final"]


def test_what_trl_left_is_kept_and_not_taken_for_this_runs(make):
    results = ["checkpoint-2/trainer_state.json", "checkpoint-90/trainer_state.json", "all_results.json"]
    model = ["model.safetensors", "config.json", "README.md"]
    put(*(f"out/{name}" for name in (*results, *model, "notes.txt")))
    trainer = make(given={"peft_config": LoraConfig(target_modules=["q_proj"])})
    trainer.save_metrics("train", trainer.train().metrics)
    for _ in range(2):
        trainer.save_model()
        trainer.create_model_card()
    assert Path(get_last_checkpoint("out")).samefile("out/run/checkpoints/step-000002")
    assert "was" not in json.loads(Path("out/all_results.json").read_text())
    assert not Path("out/model.safetensors").exists() and Path("out/adapter_model.safetensors").exists()
    assert all(is_intact(f"out/{name}", f"out/earlier-1/{name}") for name in results)
    assert all(is_intact(f"out/{name}", f"out/earlier-2/{name}") for name in model)
    assert is_intact("out/notes.txt") and not Path("out/earlier-3").exists()


@pytest.mark.parametrize(("limit", "steps"), [(1, [2]), (2, [2, 5]), (3, [2, 4, 5])])
def test_the_best_checkpoint_is_named_and_kept(make, limit, steps):
    trainer = make(peaks_at_two, max_steps=5, save_total_limit=limit, **EVALUATED)
    trainer.train()
    assert kept() == [f"checkpoint-{step}" for step in steps]
    assert (trainer.state.best_global_step, trainer.state.best_model_checkpoint) == (2, "out/checkpoint-2")


def test_a_resumed_run_has_the_best_and_its_callbacks_states_and_a_fresh_one_has_neither(make):
    def made(out):
        settings = EVALUATED | {"max_steps": 9, "restore_callback_states_from_checkpoint": True}
        return make(peaks_at_two, out, {"callbacks": [EarlyStoppingCallback(2)]}, **settings)

    assert made("first").train().global_step == 4
    trainer = made("out")
    result = trainer.train(resume_from_checkpoint="first/checkpoint-3")
    assert result.global_step == 4 and trainer.state.best_model_checkpoint == "out/checkpoint-2"
    assert result.training_loss == tiny.lines(Path("out/run/metrics.jsonl"))[-1]["loss"]
    assert trainer.train().global_step == 4


def test_a_best_that_cannot_be_found_or_saved_is_refused(make):
    with pytest.raises(ValueError, match=r"eval_accuracy.*eval_reward"):
        make(**EVALUATED | {"metric_for_best_model": "accuracy"}).train()
    with pytest.raises(ValueError, match="save_steps must be a multiple of 2"):
        make(num_iterations=2, **EVALUATED).train()


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("epsilon_low", lambda trainer: setattr(trainer, "epsilon_low", 0.5)),
        ("compute_loss", lambda trainer: setattr(trainer, "compute_loss", print)),
        ("args.max_grad_norm", lambda trainer: setattr(trainer.args, "max_grad_norm", 0.1)),
        ("reward_weights", lambda trainer: trainer.reward_weights.mul_(2)),
        ("reward_funcs", lambda trainer: trainer.reward_funcs.append(print)),
        ("learning rate", lambda trainer: trainer.optimizer.param_groups[0].update(lr=1.0)),
        ("should_epoch_stop", lambda trainer: setattr(trainer.control, "should_epoch_stop", True)),
    ],
)
def test_a_change_that_would_do_nothing_is_refused_by_name(make, words, change):
    class Change(TrainerCallback):
        def on_step_end(self, *_, **__):
            change(trainer)

    trainer = make(given={"callbacks": [Change()]})
    with pytest.raises((AttributeError, ValueError), match=words):
        trainer.train()
    assert trainer.state.global_step == 1


def test_settings_that_would_be_passed_over_are_refused(make):
    flags = "save_only_model full_determinism remove_unused_columns cast_lm_head_to_fp32 dataloader_drop_last".split()
    settings = dict.fromkeys(flags, True) | {"log_completions_hub_repo": "me/log", "hub_strategy": "checkpoint"}
    with pytest.raises(ValueError) as caught:
        make(push_to_hub=True, **settings)
    assert [name for name in settings if name not in str(caught.value)] == []


def test_tensorboard_writes_to_logging_dir(make):
    make(report_to="tensorboard", logging_dir="logs").train()
    assert list(Path("logs").glob("events*"))


def test_every_environment_of_every_kind_can_be_reached(make):
    made = []

    class Room:
        def __init__(self):
            made.append(self)

        def reset(self, **_): ...

    rows = [row | {"environment": kind} for row, kind in zip(ROWS, "abab", strict=True)]
    args = GRPOConfig("out", shuffle_dataset=False, **SMALL)
    trainer = GRPOTrainer(make().config.model, tiny.low_ids, args, rows, environment_factory={"a": Room, "b": Room})
    trainer.train()
    assert len(made) >= 4 and sorted(map(id, trainer.environments)) == sorted(map(id, made))


def test_a_rate_that_the_script_sets_on_the_optimizer_is_refused(make):
    trainer = make()
    trainer.optimizer.param_groups[0]["lr"] = 0.0
    with pytest.raises(ValueError, match="the script set the optimizer's learning rate"):
        trainer.train()


def test_eval_on_start_also_evaluates_a_resumed_run(make):
    make(save_steps=1).train()
    trainer = make(max_steps=3, eval_on_start=True)
    trainer.train(resume_from_checkpoint=True)
    assert [entry["step"] for entry in trainer.state.log_history if "eval_reward" in entry] == [2]


def test_the_completions_that_trl_logged_are_moved_aside(make):
    put("out/completions/completions_00010.parquet")
    make().train()
    assert is_intact("out/completions/completions_00010.parquet", "out/earlier-1/completions/completions_00010.parquet")


def test_a_file_that_was_put_in_a_checkpoint_outlives_it(make):
    make(save_steps=1).train()
    put("out/checkpoint-2/notes")
    make(max_steps=3, save_steps=1, save_total_limit=1).train(resume_from_checkpoint=True)
    assert kept() == ["checkpoint-3"]
    assert is_intact("out/checkpoint-2/notes", "out/run/checkpoints/kept-from-step-000002/notes")
