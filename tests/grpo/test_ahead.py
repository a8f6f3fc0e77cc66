"""`steps_ahead`: later steps are sampled while earlier ones are being scored."""

import asyncio
import random
import signal
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch

from grpo import Config, RewardError, Task, Trainer
from grpo.errors import SetupError
from grpo.run.checkpoint import _wait_for_scores
from grpo_kernels.score import plain_score
from tests import tiny
from tests.conftest import PROMPTS


def record(trainer, folder):
    logs = [tiny.lines(folder / f"{name}.jsonl") for name in ("metrics", "completions")]
    return tiny.flat(trainer.model).tolist(), list(map(tiny.untimed, logs[0])), logs[1]


def test_no_update_waits_until_k_more_steps_are_being_scored(make_trainer):
    """Each call is answered only once the call two steps later has been made, or the last."""
    made, turns = [asyncio.Event() for _ in range(5)], []

    async def judge(completion_ids, trainer_state, **_):
        turns.append(turn := trainer_state.global_step)
        made[turn].set()
        await asyncio.wait_for(made[min(turn + 2, 4)].wait(), 20)
        return tiny.low_ids(completion_ids)

    trainer = make_trainer(judge, max_steps=5, steps_ahead=2)
    trainer.train()
    assert turns == [0, 1, 2, 3, 4]  # Nothing is paid for beyond the last step.
    assert [step["staleness"] for step in trainer.state.log_history] == [0, 1, 2, 2, 2]


def test_a_reward_that_follows_the_gates_starts_early_too_and_plain_ones_stay_on_the_main_thread(make_trainer):
    called, threads = [asyncio.Event(), asyncio.Event()], set()

    async def judge(completion_passed, trainer_state, **_):
        called[trainer_state.global_step].set()
        await asyncio.wait_for(called[1].wait(), 20)
        return completion_passed

    def gate(completion_ids, **_):
        threads.add(threading.current_thread())
        return [ids[0] % 2 for ids in completion_ids]

    judge.after_gates = True
    make_trainer(judge, gates=[gate], steps_ahead=1).train()
    assert threads == {threading.main_thread()}


def test_the_result_does_not_depend_on_which_answer_comes_first(make_trainer, tmp_path):
    def run(name, pauses):
        async def judge(completion_ids, trainer_state, log_metric, **_):
            await asyncio.sleep(pauses[trainer_state.global_step])
            log_metric("turn", trainer_state.global_step + trainer_state.epoch)
            return tiny.low_ids(completion_ids)

        trainer = make_trainer(judge, out=name, max_steps=4, steps_ahead=2)
        trainer.train()
        return record(trainer, tmp_path / name)

    prompt = run("prompt", [0] * 4)
    assert prompt == run("late", [0.3, 0.2, 0.1, 0.2]) and [step["turn"] for step in prompt[1]] == pytest.approx(
        [step + 2 * step / (len(PROMPTS) // 2 * 2) for step in range(4)]
    )


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.7, "top_k": 20}], ids=str)
def test_the_ratio_is_against_the_weights_that_sampled(settings, make_trainer, model_folder):
    """The second update, worked out from the model as it began and as it was after the first."""
    seen, after = {}, []

    def loss_func(logprobs, batch, clipped):
        seen[len(after)] = batch
        return clipped

    def on_step(trainer, _):
        after.append({name: weight.clone() for name, weight in trainer.model.state_dict().items()})

    plain = {"lr_scheduler_type": "constant", "learning_rate": 0.5, "max_grad_norm": 0, "prompts_per_step": 1}
    trainer = make_trainer(steps_ahead=1, loss_func=loss_func, on_step=on_step, **plain, **settings)
    trainer.train()

    batch, start, model = seen[1], tiny.load(model_folder()), tiny.load(model_folder())
    model.load_state_dict(after[0])
    texts = [sample.prompt_ids for sample in batch.samples], [sample.ids for sample in batch.samples]
    old, new = (plain_score(each, *texts, settings.get("temperature", 1))[0] for each in (start, model))
    ratio, advantages = (new - old.detach()).exp(), batch.advantages
    loss = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    (loss * batch.mask).sum().div(batch.mask.sum()).backward()
    before = tiny.flat(model)
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    assert ((ratio - 1).abs() > 0.2)[batch.mask].any()
    assert tiny.relative_error(tiny.flat(trainer.model) - before, tiny.flat(model) - before) < 1e-4


def test_exact_groups_train_to_the_same_weights(make_trainer):
    rows = [{"prompt": text, "candidates": ["a", "bc", "d"]} for text in "uvwxyz"]
    trainers = [make_trainer(rows=rows, out=str(k), objective="exact", max_steps=4, steps_ahead=k) for k in (0, 2)]
    for trainer in trainers:
        trainer.train()
    assert torch.equal(*(tiny.flat(trainer.model) for trainer in trainers))


@pytest.mark.parametrize("settings", [{"beta": 0.1}, {"updates_per_generation": 2, "max_steps": 10}], ids=str)
def test_a_run_that_stops_resumes_bit_for_bit_and_pays_for_nothing_twice(settings, make_trainer, tmp_path):
    def run(name, stop_at=None):
        def noisy(completions, log_extra, log_metric, **_):
            log_extra("boxed", torch.ones(len(completions)))
            log_metric("calls", 1)
            return [random.random() for _ in completions]

        async def judge(completion_ids, trainer_state, **_):
            await asyncio.sleep(0.05)
            paid.append((name, trainer_state.global_step))
            return tiny.low_ids(completion_ids)

        def on_step(trainer, metrics):
            return "asked" if metrics["step"] == stop_at else None

        options = {"max_steps": 5, "steps_ahead": 2, "allow_code_change": True} | settings
        trainer = make_trainer([noisy, judge], out=name, on_step=on_step, **options)
        trainer.train()
        return record(trainer, tmp_path / name)

    paid = []
    run("parts", stop_at=2)
    assert run("parts") == run("whole") and len(paid) == len(set(paid)) == 10


def test_a_reward_that_fails_ahead_fails_at_its_turn_and_nothing_before_is_lost(make_trainer, tmp_path):
    def run(name, failing=()):
        async def judge(completion_ids, trainer_state, **_):
            if trainer_state.global_step in failing:
                raise ValueError("planted")
            return tiny.low_ids(completion_ids)

        trainer = make_trainer(judge, out=name, max_steps=6, steps_ahead=2, allow_code_change=True)
        trainer.train()
        return record(trainer, tmp_path / name)

    with pytest.raises(RewardError, match="planted"):
        run("parts", failing=(2, 3))
    assert (tmp_path / "parts/checkpoints/step-000002").is_dir() and run("parts") == run("whole")


@pytest.mark.parametrize("outage", ["raises", "gives no scores"])
def test_after_an_outage_the_weights_are_those_of_an_uninterrupted_run(outage, make_trainer):
    def run(name, down=()):
        calls = iter(range(100))

        async def judge(completion_ids, trainer_state, **_):
            if next(calls) not in down:
                return [score * (1 + trainer_state.epoch) for score in tiny.low_ids(completion_ids)]
            if outage == "raises":
                raise type("Down", (Exception,), {"transient": True})
            return [None] * len(completion_ids)

        trainer = make_trainer(judge, out=name, max_steps=6, steps_ahead=2, scale_rewards="none")
        trainer.train()
        return tiny.flat(trainer.model)

    assert torch.equal(run("down", down=(2, 3, 4)), run("up"))


def test_a_reward_that_hangs_ahead_does_not_keep_a_signal_from_saving(make_trainer, tmp_path, monkeypatch):
    async def judge(completion_ids, trainer_state, **_):
        await asyncio.sleep(60 * (trainer_state.global_step == 2))
        return tiny.low_ids(completion_ids)

    monkeypatch.setattr("grpo.run.checkpoint.PATIENCE_AFTER_SIGNAL", 0)
    trainer = make_trainer(judge, max_steps=4, steps_ahead=2, on_step=lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        trainer.train()
    rounds = torch.load(tmp_path / "run/checkpoints/step-000001/training.pt")["ahead"][""]
    assert [early["is_scored"] for early in rounds] == [True, False]


def test_a_signal_to_another_process_ends_the_wait_for_scores_here_too(monkeypatch):
    monkeypatch.setattr("grpo.run.checkpoint.PATIENCE_AFTER_SIGNAL", 0)
    never, others = Future(), [(True, True), (False, False)]  # The other process's reports, from the last
    processes = SimpleNamespace(say=print, gather=lambda own: [own, others.pop()])
    (rescue := threading.Timer(30, never.set_result, [None])).start()
    _wait_for_scores([never], SimpleNamespace(signals=[]), processes)
    rescue.cancel()
    assert not never.done() and not others


@pytest.mark.parametrize("waiter", ["checkpoint", "plain reward"])
def test_each_wait_for_a_reward_ahead_counts_in_the_step_that_follows_it(waiter, make_trainer, monkeypatch):
    """On this clock an update takes 1, and the scores that are waited for before the second update take 3."""
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)

    def reward(completion_ids, trainer_state, **_):
        clock.now += 3 * (waiter == "plain reward" and trainer_state.global_step == 2)
        return tiny.low_ids(completion_ids)

    def wait_for_scores(scorings, state, processes):
        clock.now += 3 * (waiter == "checkpoint" and state.global_step == 1)
        _wait_for_scores(scorings, state, processes)

    def loss_func(logprobs, batch, clipped):
        clock.now += 1
        return clipped

    def on_step(*_):
        clock.now += 100

    for module in ("records", "run.recorder"):
        monkeypatch.setattr(f"grpo.{module}.time", clock)
    monkeypatch.setattr("grpo.run.checkpoint._wait_for_scores", wait_for_scores)
    settings = {"max_steps": 3, "steps_ahead": 1, "save_steps": 1, "prompts_per_step": 1}
    trainer = make_trainer(reward, loss_func=loss_func, on_step=on_step, **settings)
    trainer.train()
    timings = [(step["step_time"], step["reward_wait"]) for step in trainer.state.log_history]
    assert timings == [(1, 0), (4, 0.75), (1, 0)]


def test_a_stream_keeps_the_rows_that_are_ahead(make_trainer, monkeypatch):
    monkeypatch.setattr("grpo.prompts.Stream.REMEMBERED", 2)
    rows = ({"prompt": str(number)} for number in range(100))
    assert make_trainer(rows=rows, max_steps=5, steps_ahead=3).train()["staleness"] == 3


def test_a_task_whose_objective_has_no_ratio_is_sampled_at_its_turn(make_trainer):
    tasks = [Task(name, PROMPTS, tiny.low_ids, settings={"objective": name}) for name in ("grpo", "crpg")]
    metrics = make_trainer((), (), tasks=tasks, steps_ahead=1).train()
    assert metrics["tasks/grpo/staleness"] == 1 and "tasks/crpg/staleness" not in metrics


@pytest.mark.parametrize(
    ("settings", "arguments", "cause"),
    [
        ({"max_redraws": 1}, {}, "max_redraws"),
        ({"objective": "crpg"}, {}, "unless the objective is grpo or exact"),
        ({"use_vllm": True, "top_k": 5, "vllm_importance_sampling_correction": False}, {}, "under vLLM"),
        ({}, {"rollout_func": print}, "rollout_func"),
        ({}, {"environment_factory": dict}, "environments"),
    ],
)
def test_what_it_cannot_go_with_is_refused(settings, arguments, cause, model_folder, tmp_path):
    config = Config(model=model_folder(), output_dir=tmp_path, steps_ahead=1, **settings)
    with pytest.raises(SetupError, match=f"steps_ahead.*{cause}"):
        Trainer(config, PROMPTS, tiny.low_ids, **arguments)
