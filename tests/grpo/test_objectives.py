"""Gates, CGPO and several tasks. Expected updates are worked out from the formulas, one whole row at a time."""

import math
import random
from statistics import fmean

import pytest
import torch

from grpo import Config, Group, RewardError, Sample, Task, Trainer
from grpo.objectives import objectives_for
from grpo.objectives.custom import Hooks
from grpo.rewards import Rewards
from grpo.trainer import group_advantages
from tests import tiny
from tests.conftest import PROMPTS

# By prompt, each reply's reward and whether it passes. The last is the baseline.
MARKS = {
    "mixed": {"aa": (1.0, True), "bbb": (3.0, False), "c": (-2.0, True), "dd": (0.5, False), "base": (0.2, True)},
    "clean": {"e": (-1.0, True), "ff": (2.0, True), "ggg": (0.0, True), "h": (1.0, True), "base": (1.5, True)},
    "barred": {"i": (5.0, False), "jj": (1.0, False), "k": (2.0, False), "ll": (0.0, False), "base": (-1.0, True)},
    "lost": {"m": (5.0, False), "nn": (1.0, False), "o": (2.0, False), "pp": (0.0, False), "base": (0.0, False)},
}
RATE, KL_MAX, BETA, NLL = 0.2, 0.1, 0.3, 0.7


def encode(text, end=False):
    return tiny.tokenizer()(text, add_special_tokens=not end)["input_ids"] + [tiny.EOS] * end


def rollout(prompts, _):
    replies = [list(MARKS[prompt])[number % 4] for number, prompt in enumerate(prompts)]
    return {"prompt_ids": list(map(encode, prompts)), "completion_ids": [encode(text, True) for text in replies]}


def reward(prompts, completions, **_):
    return [MARKS[prompt][text][0] for prompt, text in zip(prompts, completions, strict=True)]


def gate(prompts, completions, **_):
    return [MARKS[prompt][text][1] for prompt, text in zip(prompts, completions, strict=True)]


def logp(model, prompt, text):
    ids, start = torch.tensor(encode(prompt) + encode(text, True)), len(encode(prompt))
    return model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[start:, None]).sum()


def by_the_paper(objective, model, reference, drifts):
    def rho(prompt, text):
        return logp(model, prompt, text) - logp(reference, prompt, text).detach()

    def calibrated(prompt, text):
        return 1 / (1 + math.exp(MARKS[prompt]["base"][0] - MARKS[prompt][text][0]))

    rows = [(prompt, text) for prompt in MARKS for text in list(MARKS[prompt])[:4]]
    drifts += [rho(*row).item() for row in rows if MARKS[row[0]][row[1]][1]]
    if objective == "crpg":
        values = [max(1 - rho(p, a).item() / KL_MAX, 0) * MARKS[p][a][1] * calibrated(p, a) for p, a in rows]
        return -sum((v - fmean(values)) * logp(model, *row) for v, row in zip(values, rows, strict=True)) / 16
    if objective == "crraft":
        ranked = {"mixed": ["aa", "c"], "clean": ["ff", "h", "ggg", "e"], "barred": []}
        best = {p: next((a for a in ranked[p] if rho(p, a) <= KL_MAX), "base") for p in ranked}
        return -sum(calibrated(p, a) * logp(model, p, a) for p, a in best.items()) / 3
    terms = [
        -(BETA * (rho(p, good) - rho(p, bad))).sigmoid().log() - NLL * logp(model, p, good) / (len(good) + 1)
        for p, good, bad in (("mixed", "aa", "dd"), ("clean", "ff", "e"))
    ]
    return sum(terms) / 2


@pytest.mark.parametrize("objective", ["crpg", "crraft", "codpo"])
def test_updates_follow_the_formulas(objective, make_trainer, model_folder):
    extra = {"beta": BETA, "codpo_nll_weight": NLL} if objective == "codpo" else {"kl_max": KL_MAX}
    settings = {"prompts_per_step": 4, "max_steps": 3, "max_grad_norm": 0, "lr_scheduler_type": "constant", **extra}
    rows = [{"prompt": prompt, "baseline": "base"} for prompt in MARKS]
    trainer = make_trainer(
        reward, rows, gates=[gate], rollout_func=rollout, objective=objective, learning_rate=RATE, **settings
    )
    trainer.train()
    model, reference, drifts = tiny.load(model_folder()), tiny.load(model_folder()), []
    for step in trainer.state.log_history:
        model.zero_grad()
        (loss := by_the_paper(objective, model, reference, drifts)).backward()
        assert step["loss"] == pytest.approx(loss.item(), rel=1e-3, abs=1e-4)
        for weight in model.parameters():
            weight.data -= RATE * weight.grad
    start = tiny.flat(reference)
    assert tiny.relative_error(tiny.flat(trainer.model) - start, tiny.flat(model) - start) < 1e-3
    assert max(drifts) > KL_MAX  # The limit came into play.
    assert (step["gates/gate/violated"], step["frac_all_violate"]) == (10 / 16, 0.5)


def starts_even(completion_ids, **_):
    return [ids[0] % 2 == 0 for ids in completion_ids]


@pytest.mark.parametrize("objective", ["grpo", "crpg", "crraft", "codpo", "dpo"])
def test_each_raises_the_reward_and_keeps_the_gate(objective, make_trainer):
    def scaled(**columns):
        return [4 * value for value in tiny.low_ids(**columns)]

    settings = {"optim": "adamw", "learning_rate": 0.01, "max_steps": 50, "num_generations": 8, "prompts_per_step": 4}
    trainer = make_trainer(scaled, gates=[starts_even], objective=objective, **settings)
    trainer.train()
    first, last = trainer.state.log_history[:5], trainer.state.log_history[-5:]
    assert fmean(step["reward"] for step in last) > fmean(step["reward"] for step in first) + 0.5
    assert fmean(step["violated"] for step in last) < fmean(step["violated"] for step in first)


def test_a_violating_reply_never_outranks_a_passing_one():
    rng = random.Random(0)
    for _ in range(300):
        samples = [
            Sample([], [], [], reward=rng.uniform(-50, 5), gates={"a": rng.random() < 0.6, "b": True}) for _ in range(6)
        ]
        (advantages,) = group_advantages(
            torch.tensor([Group(0, "", samples).gated_rewards], dtype=torch.float64), "group"
        ).tolist()
        passing, barred = ([a for a, s in zip(advantages, samples, strict=True) if s.passes == side] for side in (1, 0))
        assert max(barred, default=-math.inf) < min(passing, default=math.inf)
        assert passing or max(map(abs, advantages)) < 1e-9


def test_a_gate_with_no_answer_leaves_the_reply_unscored(make_trainer, tmp_path):
    def unsure(completions, **_):
        return [None, None, True, True] * (len(completions) // 4)

    def strict(completions, **_):
        return [True, False, True, True] * (len(completions) // 4)

    make_trainer(gates=[unsure, strict], max_steps=1).train()
    unknown, barred, *passing = tiny.lines(tmp_path / "run/completions.jsonl")[:4]
    assert (unknown["reward"], unknown["advantage"]) == (None, 0)
    assert barred["advantage"] < min(0, *(row["advantage"] for row in passing))
    with pytest.raises(RewardError, match="give True, False or None"):
        make_trainer(gates=[lambda completions, **_: [0.5] * len(completions)], out="other").train()


def test_a_baseline_that_a_gate_cannot_check_still_calibrates(make_trainer, tmp_path):
    def unsure(completions, **_):
        return [None if text == "base" else True for text in completions]

    make_trainer(rows=[{"prompt": "Hi", "baseline": "base"}], gates=[unsure], objective="crpg", max_steps=1).train()
    rows = tiny.lines(tmp_path / "run/completions.jsonl")
    (baseline,) = tiny.low_ids([encode("base", end=True)])
    values = [1 / (1 + math.exp(baseline - row["reward"])) for row in rows]
    assert len(set(values)) > 1
    assert [row["advantage"] for row in rows] == pytest.approx([value - fmean(values) for value in values])


def test_tasks_add_their_weighted_gradients_at_the_same_weights(make_trainer):
    pairs = [{"prompt": "Hi", "chosen": " there", "rejected": " you"}]
    tasks = [
        Task("low", PROMPTS, tiny.low_ids, weight=0.5, settings={"num_generations": 6, "beta": 0.1}),
        Task("pairs", pairs, weight=2.0, settings={"objective": "dpo", "prompts_per_step": 1}),
    ]

    def change(*arguments, **keywords):
        trainer = make_trainer(*arguments, max_steps=1, max_grad_norm=0, **keywords)
        start = tiny.flat(trainer.model)
        trainer.train()
        return tiny.flat(trainer.model) - start, trainer.state.log_history[0]

    both, metrics = change((), (), tasks=tasks)
    low, alone = change(out="low", **tasks[0].settings)
    preferred, _ = change((), pairs, out="pairs", **tasks[1].settings)
    assert tiny.relative_error(both, 0.5 * low + 2 * preferred) < 1e-4
    assert metrics["tasks/low/rewards/low_ids/mean"] == alone["reward"]
    assert metrics["tasks/pairs/loss"] == pytest.approx(2 * math.log(2))


def test_several_tasks_resume_exactly(make_trainer):
    tasks = [
        Task("a", PROMPTS, tiny.low_ids, [starts_even], settings={"objective": "crpg", "kl_max": 5.0}),
        Task("b", PROMPTS[:3], tiny.low_ids, settings={"prompts_per_step": 1, "max_redraws": 1}),
        Task("c", [{"prompt": "Hi", "completion": " there"}], settings={"objective": "sft"}),
    ]
    whole = make_trainer((), (), tasks=tasks, max_steps=4, out="whole")
    whole.train()
    make_trainer((), (), tasks=tasks, max_steps=4, on_step=lambda _, m: "Enough." * (m["step"] == 2)).train()
    again = make_trainer((), (), tasks=tasks, max_steps=4)
    again.train()
    assert torch.equal(tiny.flat(again.model), tiny.flat(whole.model))


def test_a_group_over_the_budget_is_cut_and_keeps_repeats_together(make_trainer):
    samples = [Sample([1] * 4, [n % 6 + 5] * 10, [True] * 10, advantage=1.0) for n in range(12)]
    batches = make_trainer(token_budget=25).policy.micro_batches([Group(0, "", samples)])
    assert [len({tuple(sample.ids) for sample in batch.samples}) for batch in batches] == [2, 2, 2]
    assert sum(len(batch.samples) for batch in batches) == 12
    assert len(make_trainer(token_budget=23).policy.micro_batches([Group(0, "", samples)])) == 6


@pytest.mark.parametrize(
    ("settings", "arguments", "words"),
    [
        ({"kl_max": 1}, {}, "kl_max does nothing"),
        ({"objective": "crpg", "num_iterations": 2}, {}, "num_iterations"),
        ({"objective": "dpo"}, {"reward_funcs": ()}, 'needs "chosen"'),
        ({}, {"tasks": [Task("a", PROMPTS, tiny.low_ids)]}, "each Task has its own"),
        ({}, {"train_dataset": (), "reward_funcs": (), "tasks": [Task("a", PROMPTS, settings={"seed": 1})]}, "seed"),
    ],
)
def test_a_mistake_is_refused(settings, arguments, words, model_folder, tmp_path):
    config = Config(model=model_folder(), output_dir=tmp_path, max_completion_length=4, **settings)
    with pytest.raises(ValueError, match=words):
        Trainer(config, **{"train_dataset": PROMPTS, "reward_funcs": tiny.low_ids} | arguments)


def advantages_by_mean(*marks):
    """Each mark is a reward, with False after it if the reply breaks a gate."""
    samples = [
        Sample([5], [6], [True], reward=reward, gates={"rule": passes})
        for reward, passes in (mark if isinstance(mark, tuple) else (mark, True) for mark in marks)
    ]
    (objective,) = objectives_for([Config(model="", scale_rewards="mean")], Hooks())
    return [sample.advantage for sample in objective.advantages([Group(7, "", samples)])[0].samples]


@pytest.mark.parametrize(
    ("marks", "expected"),
    [
        ([1, 0, 0, 0], [3, -1, -1, -1]),
        ([5, 5, 5, 0], [1 / 3, 1 / 3, 1 / 3, -1]),
        ([0, 0, 0], [0, 0, 0]),
        ([0.1, 0.1, 0.1], [0, 0, 0]),
        ([1, None, 0], [1, 0, -1]),
        ([1, 0, 0, (9, False)], [3.25, -0.75, -0.75, -1.75]),  # 4, 0, 0 and -1, less their mean
        ([0, (1, False)], [0.5, -0.5]),
        ([1, (0, False)], [0.5, -0.5]),
        ([(1, False), (0, False)], [0, 0]),
        ([1, -0.5, -0.5, -0.5], [3, -1, -1, -1]),
        ([-2, -4], [1, -1]),
        ([-0.3, -0.1 - 0.2], [0, 0]),
    ],
)
def test_advantages_can_be_scaled_by_the_mean_reward(marks, expected):
    assert advantages_by_mean(*marks) == pytest.approx(expected)


def shared_advantages(texts, rewards):
    samples = [Sample([5], [6], [True], text, reward=rewards[text.strip()]) for text in texts]
    (objective,) = objectives_for([Config(model="", scale_rewards="shared")], Hooks())
    return [sample.advantage for sample in objective.advantages([Group(7, "", samples)])[0].samples]


def test_shared_advantages_give_the_gradient_of_the_cross_entropy_from_the_rewards():
    texts, rewards = ["a"] * 4 + [" a\n"] + ["b"] * 2 + ["c"], {"a": 0.25, "b": 0.0, "c": 1.0}
    logits = torch.tensor([5.0, 2.0, 1.0]).log().requires_grad_()  # The group is as the policy would have it.
    logprobs = logits.log_softmax(0)
    sampled = logprobs[["abc".index(text.strip()) for text in texts]]
    (ours,) = torch.autograd.grad((torch.tensor(shared_advantages(texts, rewards)) * sampled).mean(), logits)
    assert ours.tolist() == pytest.approx([0.2 - 5 / 8, 0 - 2 / 8, 0.8 - 1 / 8], abs=1e-6)


def test_a_group_whose_replies_earn_the_same_has_nothing_to_share():
    assert shared_advantages("aab", {"a": 1, "b": 1}) == [0, 0, 0]


@pytest.mark.parametrize("objective", ["dpo", "codpo", "crpg", "crraft", "grpo"])
def test_before_training_the_policy_is_its_own_reference(make_trainer, objective):
    beta = {"beta": 0.1} if objective == "grpo" else {}
    trainer = make_trainer(objective=objective, **beta)
    metrics = trainer.evaluate(PROMPTS)
    assert math.isfinite(metrics["eval_loss"]) and trainer.policy.frozen is None
    if objective == "dpo":
        assert metrics["eval_loss"] == pytest.approx(math.log(2))
    if objective == "grpo":
        assert metrics["eval_kl"] == pytest.approx(0, abs=1e-9)


def scored(columns, normalizes=False, neutral=False):
    """One group, with a reward function for each column of values."""
    funcs = [lambda values=values, **_: values for values in columns]
    for func in funcs:
        func.none_is_neutral = neutral
    group = Group(0, "", [Sample([5], [6], [True]) for _ in columns[0]])
    return Rewards(funcs, normalizes=normalizes).score([group])[0]


def test_a_part_that_cannot_be_scored_counts_as_zero_or_if_asked_as_the_groups_mean():
    columns = [1.0, 1.0, 1.0, None], [0.2, None, 0.6, None]
    assert [sample.reward for sample in scored(columns).samples] == [1.2, 1.0, 1.6, None]
    assert [sample.reward for sample in scored(columns, neutral=True).samples] == pytest.approx([1.2, 1.4, 1.6, None])


def test_under_gdpo_a_group_is_flat_by_its_normalised_rewards():
    equal_sums, cancelling = ([3.0, 0.0], [0.0, 1.0], [0.0, 2.0]), ([0.3, 0.1], [5.1, 5.3])
    assert scored(equal_sums).flat and not scored(equal_sums, normalizes=True).flat
    assert scored(cancelling, normalizes=True).flat and scored([[0.7] * 8], normalizes=True).flat
