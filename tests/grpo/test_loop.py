import asyncio
import math
import time
from dataclasses import replace
from functools import partial

import datasets
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from grpo import Config, RewardError, TrainingError
from grpo.errors import SetupError
from grpo.model.batching import pack
from grpo.records import Batch
from grpo.trainer import group_advantages, grpo_loss
from tests import tiny
from tests.conftest import PROMPTS


def trained(trainer):
    """The change in the weights."""
    start = tiny.flat(trainer.model)
    trainer.train()
    return tiny.flat(trainer.model) - start


def test_the_reward_rises(make_trainer):
    trainer = make_trainer(optim="adamw", learning_rate=0.02, max_steps=25, num_generations=8)
    trainer.train()
    rewards = [step["reward"] for step in trainer.state.log_history]
    assert sum(rewards[:3]) / 3 < 0.7 and sum(rewards[-3:]) / 3 > 0.95


def test_the_folder_holds_settings_logs_and_a_loadable_model(make_trainer, tmp_path):
    trainer = make_trainer(rows=datasets.Dataset.from_list(PROMPTS), max_steps=-1, num_train_epochs=1.5)
    trainer.train()
    run = tmp_path / "run"
    assert [step["step"] for step in tiny.lines(run / "metrics.jsonl")] == [1, 2, 3]
    completions = tiny.lines(run / "completions.jsonl")
    assert len(completions) == 3 * 2 * 4 and completions[0]["rewards"] == {"low_ids": completions[0]["reward"]}
    assert torch.equal(tiny.flat(tiny.load(run / "model")), tiny.flat(trainer.model))


def test_advantages_match_worked_values():
    rewards = torch.tensor([[1, 0, 0, 0], [1, math.nan, 0, 0], [1, math.nan, math.nan, math.nan]])
    expected = torch.tensor([[1.4997, -0.4999, -0.4999, -0.4999], [1.1545, 0, -0.57725, -0.57725], [0, 0, 0, 0]])
    assert torch.allclose(group_advantages(rewards, "group"), expected, atol=1e-4)


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo", "bnpo", "cispo"])
def test_the_token_budget_leaves_the_update_unchanged(make_trainer, loss_type):
    settings = {"loss_type": loss_type, "beta": 0.1, "prompts_per_step": 4, "max_completion_length": 40}
    whole, apart = (trained(make_trainer(out=str(n), token_budget=n, **settings)) for n in (10_000, 1))
    assert tiny.relative_error(apart, whole) < 2e-5


def test_packing_keeps_to_the_budget_and_loses_nothing():
    shapes = [(10, 2, 5), (90, 8, 30), (12, 2, 4), (11, 1, 6), (40, 2, 5)]
    assert pack(shapes, lambda shape: shape, 70) == [[(10, 2, 5), (11, 1, 6), (12, 2, 4)], [(40, 2, 5)], [(90, 8, 30)]]


@pytest.mark.parametrize("size", [3, 7, 8])
def test_equal_rewards_of_0_7_are_a_flat_group(make_trainer, size):
    trainer = make_trainer(lambda completions, **_: [0.7] * len(completions), num_generations=size)
    assert not trained(trainer).any()
    assert trainer.state.log_history[0]["frac_reward_zero_std"] == 1


def test_a_run_that_learns_nothing_says_so(make_trainer, capsys):
    def stuck(completions, **_):
        return [0.7] * len(completions)

    def silent(completions, **_):
        return [None] * len(completions)

    make_trainer([stuck, silent], max_steps=7).train()
    said = capsys.readouterr().err
    for words in ("every group has been flat", "the reward stuck has never varied", "the reward silent has given no"):
        assert said.count(words) == 1


def test_a_healthy_run_is_not_warned(make_trainer):
    trainer = make_trainer(max_steps=6)
    trainer.train()
    assert trainer.state.warnings.keys() <= {"cut off"}  # A random model seldom stops.


def raising(completions, **_):
    raise KeyError("answer")


async def raising_later(completions, **_):
    raise KeyError("answer")


def infinite(completions, **_):
    return [math.inf] * len(completions)


def short(completions, **_):
    return [1.0]


def wordy(completions, **_):
    return ["1.0"] * len(completions)


def forgetful(completions, **_):
    pass


@pytest.mark.parametrize(
    ("reward", "words"),
    [
        (raising, "raised KeyError"),
        (raising_later, "raised KeyError"),
        (infinite, "gave inf"),
        (short, "returned 1 values for 8"),
        (wordy, "gave '1.0'"),
        (forgetful, "returned a NoneType"),
    ],
)
def test_a_faulty_reward_is_reported_by_name(make_trainer, reward, words):
    with pytest.raises(RewardError, match=f"the reward {reward.__name__} {words}"):
        make_trainer([tiny.low_ids, reward]).train()


def test_rewards_get_trls_keywords_and_the_samplers_logprobs(make_trainer, tmp_path):
    seen = {}

    class Spy:
        async def __call__(self, extra, **keywords):
            seen.update(keywords)
            keywords["log_metric"]("mine", extra)
            keywords["log_extra"]("note", range(4))
            return torch.arange(4)

    row = {"prompt": [{"role": "user", "content": "Hi"}], "answer": 42, "completion": "withheld"}
    rewards = [partial(Spy(), extra=3), lambda **_: [0] * 4, lambda **_: [1] * 4]
    trainer = make_trainer(rewards, [row], prompts_per_step=1, max_steps=1)
    trainer.train()
    assert seen["prompts"] == [row["prompt"]] * 4 and seen["answer"] == [42] * 4 and "completion" not in seen
    assert [turns[0]["role"] for turns in seen["completions"]] == ["assistant"] * 4
    assert [len(row) for row in seen["completion_logprobs"]] == [len(row) for row in seen["completion_ids"]]
    metrics = trainer.state.log_history[0]
    assert (metrics["mine"], metrics["rewards/Spy/mean"], metrics["rewards/<lambda>_2/mean"]) == (3, 1.5, 1)
    assert [line["columns"]["note"] for line in tiny.lines(tmp_path / "run/completions.jsonl")] == [0, 1, 2, 3]


def test_async_rewards_run_at_the_same_time_and_may_prefetch(make_trainer):
    barrier, announced = asyncio.Barrier(2), []

    async def meet(completions, **_):
        await asyncio.wait_for(barrier.wait(), 30)
        return [float(len(announced))] * len(completions)

    async def prefetch(rows):
        announced.extend(rows)

    other = partial(meet)
    other.prefetch = prefetch
    trainer = make_trainer([meet, other], max_steps=1)
    trainer.train()
    assert trainer.state.log_history[0]["rewards/meet/mean"] == 2


def test_a_reward_past_its_time_limit_scores_none_and_is_counted(make_trainer):
    def blocked(**_):
        time.sleep(60)

    async def waiting(**_):
        await asyncio.sleep(60)

    trainer = make_trainer([blocked, waiting, tiny.low_ids], reward_timeout=0.5, max_steps=1)
    trainer.train()
    metrics = trainer.state.log_history[0]
    assert metrics["rewards/blocked/timed_out"] == metrics["rewards/waiting/timed_out"] == 1
    assert metrics["reward"] == metrics["rewards/low_ids/mean"] and metrics["rewards/blocked/mean"] is None


def test_flat_groups_are_redrawn_within_the_bound(make_trainer):
    def only_hm(prompts, completion_ids, **_):
        return [sum(ids) if prompt == "Hm" else 0 for prompt, ids in zip(prompts, completion_ids, strict=True)]

    def run(redraws):
        kept = []

        def spy(rewards, groups):
            kept.extend(group.prompt for group in groups)
            return group_advantages(rewards, "group")

        settings = {"prompts_per_step": 1, "max_steps": 1, "shuffle_dataset": False, "max_redraws": redraws}
        trainer = make_trainer(only_hm, out=str(redraws), advantage_func=spy, **settings)
        trainer.train()
        return kept, trainer.state.log_history[0]["groups_drawn"]

    assert run(2) == (["a"], 3)
    assert run(9) == (["Hm"], 5)


def test_custom_advantages_are_used_and_checked(make_trainer):
    settings = {"max_steps": 1, "max_grad_norm": 0}
    usual = trained(make_trainer(**settings))
    custom = make_trainer(
        out="b", advantage_func=lambda rewards, _: -2 * group_advantages(rewards, "group"), **settings
    )
    assert tiny.relative_error(trained(custom), -2 * usual) < 1e-4
    with pytest.raises(TrainingError, match="advantage_func"):
        make_trainer(out="c", advantage_func=lambda rewards, _: rewards.flatten()).train()


def test_a_hook_can_stop_the_run_and_add_metrics(make_trainer, tmp_path):
    def hook(trainer, metrics):
        metrics["mine"] = 7
        return "enough" if trainer.state.global_step == 2 else None

    trainer = make_trainer(max_steps=9, on_step=hook)
    trainer.train()
    assert [line["mine"] for line in tiny.lines(tmp_path / "run/metrics.jsonl")] == [7, 7]
    assert trainer.state.stop_reason == "enough" and (tmp_path / "run/model/config.json").exists()


def test_a_non_finite_gradient_never_reaches_the_weights(make_trainer):
    trainer = make_trainer(optim="adamw", max_steps=9)
    start = tiny.flat(trainer.model)
    trainer.model.model.norm.weight.register_hook(lambda gradient: gradient * math.nan)
    with pytest.raises(TrainingError, match="not finite for 5 steps"):
        trainer.train()
    assert torch.equal(tiny.flat(trainer.model), start)


@pytest.mark.parametrize("settings", [{}, {"loss_type": "cispo"}, {"importance_sampling_level": "sequence"}], ids=str)
@pytest.mark.parametrize("extreme", [-1e4, -math.inf])
def test_overflow_at_a_masked_position_changes_nothing(settings, extreme):
    def loss_and_gradient(masked):
        logprobs = torch.tensor([[-1.0, masked]], requires_grad=True)
        batch = Batch([], torch.tensor([[True, False]]), torch.tensor([[1.0]]))
        batch = replace(
            batch, old_logprobs=torch.tensor([[-1.1, 2 * masked]]), ref_logprobs=torch.tensor([[-2.0, -1.0]])
        )
        loss = grpo_loss(logprobs, batch, Config(model="m", beta=0.1, **settings))[0].sum()
        return loss.item(), torch.autograd.grad(loss, logprobs)[0].tolist()

    assert loss_and_gradient(extreme) == loss_and_gradient(-1.0)


def test_trained_ids_are_the_sampled_ids_never_the_text_encoded_again(make_trainer, monkeypatch):
    sampled, scored = [], []

    def spy(completion_ids, completions, **_):
        sampled.extend(zip(map(tuple, completion_ids), completions, strict=True))
        rewards = tiny.low_ids(completion_ids)
        completion_ids[0].clear()  # A reward function that edits its arguments must do no harm.
        return rewards

    trainer = make_trainer(spy, max_steps=1)
    policy = type(trainer.policy)
    logprobs = policy.logprobs
    monkeypatch.setattr(
        policy, "logprobs", lambda self, samples, t: scored.extend(samples) or logprobs(self, samples, t)
    )
    trainer.train()
    assert sorted(tuple(sample.ids) for sample in scored) == sorted(ids for ids, _ in sampled)
    # Random bytes are seldom valid UTF-8, so their text does not lead back to them.
    assert any(tuple(trainer.processing_class.encode(text, add_special_tokens=False)) != ids for ids, text in sampled)


def test_a_bf16_checkpoint_still_moves_at_a_small_rate(make_trainer, tmp_path):
    model = tiny.save_model(tmp_path / "bf16", dtype=torch.bfloat16)
    change = trained(make_trainer(model=model, optim="adamw", learning_rate=1e-6, max_steps=1))
    assert (change != 0).float().mean() > 0.95


def test_the_warm_up_teaches_every_target_and_becomes_the_reference(make_trainer):
    rows = [{"prompt": "Pick:", "completion": ["ab", "cd"]}]
    warm = {"sft_dataset": rows, "sft_steps": 60, "sft_learning_rate": 0.01, "optim": "adamw"}
    texts = []

    def spy(completions, **_):
        texts.extend(completions)
        return [float(text == "ab") for text in completions]

    trainer = make_trainer(spy, rows, beta=0.1, num_generations=16, max_steps=1, **warm)
    trainer.train()
    assert min(texts.count("ab"), texts.count("cd")) >= 6 and texts.count("ab") + texts.count("cd") >= 26
    assert trainer.state.log_history[0]["kl"] < 1e-8


def test_metrics_reach_tensorboard(make_trainer, tmp_path):
    trainer = make_trainer(report_to="tensorboard")
    trainer.train()
    events = EventAccumulator(str(tmp_path / "run/typed-grpo")).Reload().Scalars("reward")
    assert [event.value for event in events] == pytest.approx([step["reward"] for step in trainer.state.log_history])


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"rows": []}, "no rows"),
        ({"rows": [{"text": "a"}]}, r'train_dataset\[0\] must be a dict with a "prompt"'),
        ({"rows": [{"prompt": "a"}, {"prompt": "a" * 510}]}, r"train_dataset\[1\]: a prompt of 511 tokens"),
        ({"reward_weights": [1, 2]}, "2 entries for 1 reward"),
        ({"model": "./nowhere"}, "no such folder"),
        ({"sft_dataset": [{"prompt": "a"}]}, r"sft_dataset\[0\]"),
        ({"report_to": "nothing"}, "report_to"),
        ({"load_in_4bit": True}, "set lora_r"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(make_trainer, keywords, words, monkeypatch):
    monkeypatch.setattr(
        "grpo.model.load.AutoModelForCausalLM.from_pretrained", lambda *_, **__: pytest.fail("it loaded")
    )
    with pytest.raises(SetupError, match=words):
        make_trainer(**keywords)
