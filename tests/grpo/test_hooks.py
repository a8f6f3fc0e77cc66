"""What a user's rewards, rollouts and hooks may do without harming the run."""

import asyncio
import os
import signal
import sys

import pytest

from grpo import RewardError, TrainingError
from tests import tiny


def chat():
    return [{"prompt": [{"role": "user", "content": text}]} for text in "ab"]


def fixed(prompts, _, ending=(tiny.EOS,)):
    return {
        "prompt_ids": [[5]] * len(prompts),
        "completion_ids": [[50 * (n % 4) + 9, *ending] for n in range(len(prompts))],
    }


def test_each_generation_gets_its_own_copy_of_a_chat_prompt(make_trainer):
    rows, lengths = chat(), set()

    def extend(prompts):
        for turns in prompts:
            lengths.add(len(turns))
            turns.append({"role": "assistant", "content": "x"})
        return prompts

    make_trainer(
        lambda prompts, **_: [0] * len(extend(prompts)), rows, rollout_func=lambda p, t: fixed(extend(p), t)
    ).train()
    assert lengths == {1} and rows == chat()


def test_a_padded_rollout_has_ended_as_in_trl(make_trainer):
    trainer = make_trainer(rollout_func=lambda *a: fixed(*a, (tiny.EOS, tiny.PAD)), mask_truncated_completions=True)
    trainer.train()
    assert trainer.state.log_history[0]["completions/clipped_ratio"] == 0 < trainer.state.log_history[0]["grad_norm"]


@pytest.mark.parametrize("hook", ["rollout_func", "advantage_func"])
def test_a_hook_that_fails_is_named_and_loses_no_step(hook, make_trainer, tmp_path):
    def working(*arguments):
        return fixed(*arguments) if hook == "rollout_func" else arguments[0] - 0.5

    def failing(*arguments):
        return working(*arguments) if trainer.state.global_step < 2 else 1 / 0

    trainer = make_trainer(max_steps=4, **{hook: failing})
    with pytest.raises(TrainingError, match=f"{hook} raised ZeroDivisionError"):
        trainer.train()
    assert os.listdir(tmp_path / "run/checkpoints") == ["step-000002"]
    for out in ("run", "whole"):
        make_trainer(max_steps=4, out=out, allow_code_change=True, **{hook: working}).train()
    assert tiny.flat(tiny.load(tmp_path / "run/model")).equal(tiny.flat(tiny.load(tmp_path / "whole/model")))


def test_a_reward_that_exits_is_reported(make_trainer):
    async def leaves(**_):
        sys.exit(0)

    async def leaves_in_a_task(**_):
        await asyncio.gather(leaves())

    for reward in (leaves, leaves_in_a_task, lambda **_: sys.exit(0)):
        with pytest.raises(RewardError, match=r"sys\.exit\(0\)"):
            make_trainer(reward).train()


def test_a_logged_metric_cannot_replace_the_step(make_trainer, tmp_path):
    make_trainer(lambda log_metric, **columns: log_metric("step", 99) or tiny.low_ids(**columns)).train()
    assert [line["step"] for line in tiny.lines(tmp_path / "run/metrics.jsonl")] == [1, 2]


def test_a_signal_in_the_last_step_is_obeyed_once_the_model_is_saved(make_trainer, tmp_path):
    with pytest.raises(SystemExit):
        make_trainer(max_steps=1, on_step=lambda *_: os.kill(os.getpid(), signal.SIGTERM)).train()
    assert (tmp_path / "run/model/config.json").exists()


def test_two_trainers_in_one_process_cannot_share_a_folder(make_trainer, tmp_path):
    first, second = make_trainer(), make_trainer(learning_rate=0.5)
    first.train()
    with pytest.raises(ValueError, match="another run has written"):
        second.train()
    make_trainer().train()  # The folder is still the first run's.


def test_a_saved_model_stops_where_it_did_in_training(make_trainer, tmp_path):
    make_trainer(rows=chat()).train()
    assert tiny.load(tmp_path / "run/model").generation_config.eos_token_id == [tiny.EOS, tiny.END_OF_TURN]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_alpha": 4}, "set lora_r"),
        ({"lora_r": 2, "lora_target_modules": ["q_proj", "v_prj"]}, "no layer called 'v_prj'"),
        ({"per_device_train_batch_size": 8}, "set prompts_per_step"),
        ({"attn_implementation": "flash_attention_2", "bf16": False}, "needs a GPU"),
        ({"rows": [{"prompt": [{"role": "user", "text": "Hi"}]}]}, '"content"'),
        ({"sft_dataset": [{"prompt": "a", "completion": "b" * 600}]}, r"sft_dataset\[0\]"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(settings, message, make_trainer):
    with pytest.raises(ValueError, match=message):
        make_trainer(**settings)


def test_saving_into_the_runs_own_folder_as_trls_scripts_do_leaves_it_whole(make_trainer, tmp_path, capsys):
    trainer = make_trainer()
    trainer.train()
    trainer.save_model(tmp_path / "run")
    make_trainer().train()
    assert "nothing is trained" in capsys.readouterr().err
