"""The trust region, and the stop for a run that has collapsed all the same."""

import random
from itertools import chain
from statistics import fmean, stdev
from types import SimpleNamespace

import pytest
import torch
from transformers import TrainerCallback

from benchmarks import collapse as small_task
from grpo import Config, Task, Trainer
from grpo.interfaces import Objective, Sampler
from grpo.run.symptoms import collapse
from grpo_kernels.score import plain_score
from tests import tiny
from tests.conftest import PROMPTS

LEAP = {"optim": "adamw", "learning_rate": 0.05, "max_steps": 1, "prompts_per_step": 3, "temperature": 0.7}


def update(trainer):
    start = tiny.flat(trainer.model)
    trainer.train()
    return tiny.flat(trainer.model) - start


def test_a_seed_that_collapses_learns_within_the_trust_region(tmp_path):
    small_task.save_warmed_up(tmp_path / "model", seed=1)
    plain, bounded = (small_task.train(tmp_path / "model", 1, learning_rate=0.02, trust_region=r) for r in (0, 0.15))
    assert plain.accuracy <= 0.5 and bounded.accuracy >= small_task.LEARNT


@pytest.mark.parametrize("settings", [{}, {"token_budget": 1}, {"lora_r": 2}, {"objective": "crraft"}], ids=str)
def test_a_step_that_goes_too_far_keeps_its_direction_and_loses_length(settings, make_trainer):
    bounded = make_trainer(out="bounded", trust_region=0.001, **LEAP, **settings)
    found, whole = update(bounded), update(make_trainer(**LEAP, **settings))
    kept = bounded.state.log_history[0]["trust_region/kept"]
    assert kept < 0.8 and tiny.relative_error(found, kept * whole) < 1e-3


def test_the_shift_is_the_mean_of_each_replys_largest_move_and_ends_within_the_bound(make_trainer, model_folder):
    prompts, replies, masks = [[7, 8], [7, 8], [9]], [[10, 200, 11], [201, 12], [13]], [[1, 0, 1], [1, 1], [0]]

    def rollouts(*_):
        return {"prompt_ids": prompts, "completion_ids": replies, "env_mask": masks}

    def trained(bound):
        settings = LEAP | {"prompts_per_step": 1, "num_generations": 3}
        trainer = make_trainer(out=str(bound), rollout_func=rollouts, trust_region=bound, **settings)
        trainer.train()
        before, after = (plain_score(m, prompts, replies, 0.7)[0].exp() for m in (start, trainer.model))
        moves = (after - before).abs()
        return (moves[0, [0, 2]].max() + moves[1, :2].max()).item() / 2, trainer.state.log_history[0]

    start = tiny.load(model_folder())
    (whole, loose), (cut, tight) = trained(0.99), trained(0.0005)
    assert whole > 0.001 and 0 < cut <= 0.0005
    assert [loose["trust_region/shift"], tight["trust_region/shift"]] == pytest.approx([whole, whole], rel=1e-3)


def test_a_bound_that_is_never_reached_changes_nothing(make_trainer):
    settings = {"max_steps": 4, "num_iterations": 2, "beta": 0.1}
    plain, bounded = make_trainer(**settings), make_trainer(out="bounded", trust_region=0.9, **settings)
    assert torch.equal(update(plain), update(bounded))
    assert [step["trust_region/kept"] for step in bounded.state.log_history] == [1] * 4
    assert "trust_region/kept" not in plain.state.log_history[0]


def test_imitation_is_not_held_back(make_trainer):
    rows = [{"prompt": "a", "completion": "b"}]
    settings = LEAP | {"rewards": (), "rows": rows, "objective": "sft", "prompts_per_step": 1}
    assert torch.equal(update(make_trainer(**settings)), update(make_trainer(out="b", trust_region=1e-6, **settings)))


def test_a_run_whose_every_step_is_cut_short_says_so(make_trainer):
    trainer = make_trainer(trust_region=1e-4, **LEAP | {"max_steps": 5, "lr_scheduler_type": "constant"})
    trainer.train()
    assert "Lower the learning rate" in trainer.state.warnings["trust region"]


def history(*stretches, drawn=6):
    """Each has its number of steps, share of flat groups, mean and best reward, and perhaps its violations."""
    names = ("frac_reward_zero_std", "reward", "reward_best_of_group", "violated")
    return [
        dict(zip(names, figures, strict=False), groups_drawn=drawn)
        for steps, *figures in stretches
        for _ in range(steps)
    ]


def task_of(**settings):
    config, objective = Config(model="", **{"prompts_per_step": 6} | settings), Objective
    return SimpleNamespace(name="", config=config, objective=objective, sampler=Sampler)


@pytest.mark.parametrize(
    ("steps", "has_collapsed"),
    [
        pytest.param(history((13, 0, 0.5, 1), (5, 2 / 3, 0.48, 0.6)), True, id="always one action"),
        pytest.param(history((1, 0, 0.5, 1), (9, 1, 0, 0)), False, id="nothing to hold it against"),
        pytest.param(history((4, 0, 0.5, 1), (6, 1, 0, 0)), True, id="ruined early"),
        pytest.param(history((5, 0, 0.5, 1), (9, 0.3, 0.9, 1), (5, 1, 0.5, 0.5)), True, id="learnt and lost"),
        pytest.param(history((5, 0, -30, -10), (5, 1, -40, -40)), True, id="negative rewards"),
        pytest.param(history((13, 0, 0.5, 1), (3, 1, 0.5, 0.5)), False, id="too soon to say"),
        pytest.param(history((5, 0, 0.5, 1), (9, 1, 1, 1)), False, id="solved"),
        pytest.param(history((5, 0, 0.5, 1), (9, 0.9, 0.7, 0.7)), False, id="partly solved"),
        pytest.param(history((5, 0, 1, 1, 0.5), (9, 1, 0.9, 0.9, 0)), False, id="has learnt a rule"),
        pytest.param(history((5, 0, 0.5, 1), (9, 0.7, 0.5, 0.6), drawn=18), False, id="redraws fill the step"),
        pytest.param(history((20, 0.8, 0.1, 0.2)), False, id="hard"),
        pytest.param(history((20, 1, None, None)), False, id="never scored"),
    ],
)
def test_what_counts_as_a_collapse(steps, has_collapsed):
    assert bool(collapse(steps, task_of(), 30)) == has_collapsed


@pytest.mark.parametrize(("max_steps", "runs"), [(30, 100), (120, 20)])
@pytest.mark.parametrize(("too_hard", "start", "end"), [(0.3, 0.8, 1), (0.6, 0.5, 0.5)], ids=["learns", "stands still"])
def test_chance_hardly_ever_stops_a_run_that_has_lost_nothing(too_hard, start, end, max_steps, runs):
    draw, task = random.Random(0), task_of(prompts_per_step=8)

    def step(chance):
        chances = [chance * (draw.random() > too_hard) for _ in range(8)]
        groups = [[draw.random() < each for _ in range(8)] for each in chances]
        figures = fmean(min(g) == max(g) for g in groups), fmean(map(fmean, groups)), fmean(map(max, groups))
        spreads = {"reward_std": stdev(map(float, chain(*groups))), "reward_best_of_group_std": stdev(map(max, groups))}
        return history((1, *figures), drawn=8)[0] | spreads

    def is_stopped():
        steps = [step(start + (end - start) * min(1, 1.5 * done / max_steps)) for done in range(max_steps)]
        return any(collapse(steps[:last], task, max_steps) for last in range(max_steps))

    assert sum(is_stopped() for _ in range(runs)) <= runs // 20


def dwindling(completion_ids, trainer_state, **_):
    """From the seventh step on, nothing earns anything."""
    return [float(place % 2 and trainer_state.global_step < 6) for place in range(len(completion_ids))]


def test_a_collapsed_run_stops_and_stays_stopped(make_trainer, tmp_path, capsys):
    for _ in range(2):
        trainer = make_trainer(dwindling, max_steps=30, stop_on_collapse=True)
        trainer.train()
        assert trainer.state.global_step == 10 and "Stopping at step 10: the model has" in capsys.readouterr().err
        assert "80% of the groups of the last 5 steps were flat" in trainer.state.warnings["collapsed"]
    assert torch.equal(tiny.flat(tiny.load(tmp_path / "run/model")), tiny.flat(trainer.model))


@pytest.mark.parametrize(
    ("tasks", "settings"),
    [(1, {"stop_on_collapse": False}), (1, {"shuffle_dataset": False}), (2, {})],
    ids=["it is not asked to stop", "its prompts come in order", "another task still learns"],
)
def test_a_collapsed_run_only_warns_if(tasks, settings, make_trainer):
    both = [Task("lost", PROMPTS, dwindling), Task("sound", PROMPTS, tiny.low_ids)]
    trainer = make_trainer((), (), tasks=both[:tasks], max_steps=12, **{"stop_on_collapse": True} | settings)
    trainer.train()
    assert trainer.state.global_step == 12
    assert [key for key in trainer.state.warnings if "collapsed" in key] == ["lost collapsed"]


def test_a_task_that_moves_little_does_not_hide_one_that_moves_far(make_trainer):
    def shift(*more):
        tasks = [Task("moves", PROMPTS, tiny.low_ids), *more]
        trainer = make_trainer((), (), out=str(len(tasks)), tasks=tasks, trust_region=0.99, **LEAP)
        return trainer.train()["trust_region/shift"]

    def same(completions, **_):
        return [0] * len(completions)

    assert shift(Task("still", PROMPTS, same, settings={"temperature": 100})) == pytest.approx(shift(), rel=1e-3)


def test_a_callback_sees_the_weights_that_were_kept(model_folder, tmp_path):
    seen = []

    class Copy(TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **_):
            seen.append(tiny.flat(model))

    config = Config(model=model_folder(), output_dir=tmp_path, max_completion_length=6, trust_region=1e-3, **LEAP)
    trainer = Trainer(config, PROMPTS, tiny.low_ids, callbacks=[Copy()])
    assert trainer.train()["trust_region/kept"] < 1 and torch.equal(*seen, tiny.flat(trainer.model))
