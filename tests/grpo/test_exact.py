"""Exact groups, against a plain cross-entropy."""

import math

import pytest
import torch

from grpo import Task
from grpo.errors import SetupError
from grpo.objectives import exact
from tests import tiny

REPLIES = ["a", "ab", "b c"]
ROWS = [
    {"prompt": "Pick:", "candidates": REPLIES, "chances": [0.5, 0.3, 0.2]},
    {"prompt": "A longer one:", "candidates": REPLIES[1:], "chances": [0.1, 0.9]},
    {"prompt": "Known:", "candidates": ["b"], "chances": [1.0]},
]
ONE_STEP = {"objective": "exact", "max_steps": 1, "prompts_per_step": 3, "max_grad_norm": 0, "learning_rate": 1.0}


def log_chance(completions, candidates, chances, **_):
    rows = zip(completions, candidates, chances, strict=True)
    return [math.log(shares[listed.index(text)]) for text, listed, shares in rows]


def reply_logprobs(model, row):
    tokenizer, found = tiny.tokenizer(), []
    for reply in row["candidates"]:
        prompt = tokenizer(row["prompt"])["input_ids"]
        ids = torch.tensor([*prompt, *tokenizer(reply, add_special_tokens=False)["input_ids"], tiny.EOS])
        logprobs = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])
        found.append(logprobs[len(prompt) - 1 :].sum())
    return torch.stack(found).double()


def cross_entropy(model, rows):
    return sum(-(torch.tensor(row["chances"]) * reply_logprobs(model, row)).sum() for row in rows) / len(rows)


def assert_steps_as(trainer, losses, rate=1.0):
    """`losses` has a function of the plain model for each step of SGD."""
    plain = tiny.load(trainer.config.model)
    start, values = tiny.flat(plain), []
    for loss in losses:
        plain.zero_grad()
        values.append(loss(plain))
        values[-1].backward()
        torch.optim.SGD(plain.parameters(), lr=rate).step()
    trainer.train()
    assert tiny.relative_error(tiny.flat(trainer.model) - start, tiny.flat(plain) - start) < 1e-4
    return [value.item() for value in values]


@pytest.fixture(scope="module")
def fluent(model_folder, tmp_path_factory):
    """A model that gives the listed replies most of its probability, so that every term of the loss matters."""
    model, folder = tiny.load(model_folder()), tmp_path_factory.mktemp("fluent")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(40):
        optimizer.zero_grad()
        cross_entropy(model, [row | {"chances": row["chances"][::-1]} for row in ROWS]).backward()
        optimizer.step()
    assert reply_logprobs(model, ROWS[0]).exp().sum() > 0.5
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("token_budget", [8, 1024])
@pytest.mark.parametrize("architecture", ["llama", "qwen3_5", "gpt2", "fluent"])
def test_the_gradient_is_the_cross_entropys(architecture, token_budget, make_trainer, model_folder, fluent):
    model = fluent if architecture == "fluent" else model_folder(architecture)
    trainer = make_trainer(log_chance, ROWS, model=model, token_budget=token_budget, **ONE_STEP)
    (loss,) = assert_steps_as(trainer, [lambda model: cross_entropy(model, ROWS)])
    assert trainer.state.log_history[0]["loss"] == pytest.approx(loss, rel=1e-4)


def members(model, row):
    listed = reply_logprobs(model, row).exp()
    return torch.cat([listed, 1 - listed.sum()[None]])


def test_later_updates_are_clipped_and_held_near_the_reference(make_trainer, fluent):
    old = [members(tiny.load(fluent), row).detach() for row in ROWS]

    def loss(model):
        total = 0
        for row, was in zip(ROWS, old, strict=True):
            now, advantages = members(model, row), torch.tensor([*row["chances"], 0]) - was
            assert advantages.sum().abs() < 1e-6
            total -= torch.minimum(now / was * advantages, (now / was).clamp(0.95, 1.05) * advantages).sum()
            total += 0.5 * (now * (now / was).log()).sum()
        return total / len(ROWS)

    settings = {"max_steps": 3, "num_iterations": 3, "beta": 0.5, "epsilon": 0.05, "learning_rate": 0.01}
    trainer = make_trainer(log_chance, ROWS, model=fluent, lr_scheduler_type="constant", **ONE_STEP | settings)
    assert_steps_as(trainer, [loss] * 3, rate=0.01)
    first, _, last = trainer.state.log_history
    assert first["clip_ratio/region_mean"] == 0 < last["clip_ratio/region_mean"]
    assert first["kl"] == pytest.approx(0, abs=1e-6) and last["kl"] > 1e-4


def test_another_reward_tilts_the_target_and_a_gate_gives_none(make_trainer):
    def doubles_a(completions, **_):
        return [math.log(2) * (text == "a") for text in completions]

    def no_ab(completions, **_):
        return [text != "ab" for text in completions]

    trainer = make_trainer([log_chance, doubles_a], ROWS[:1], gates=[no_ab], **ONE_STEP | {"prompts_per_step": 1})
    assert_steps_as(trainer, [lambda model: cross_entropy(model, [ROWS[0] | {"chances": [1 / 1.2, 0, 0.2 / 1.2]}])])


def test_of_many_replies_only_the_likeliest_are_scored(make_trainer, tmp_path):
    replies = [str(number) for number in range(255)]
    sure = {"prompt": "Sure:", "candidates": replies, "chances": [0.7, 0.295] + [0.005 / 253] * 253}
    unsure = {"prompt": "Unsure:", "candidates": replies, "chances": [1 / 255] * 255}
    make_trainer(log_chance, [sure, unsure], shuffle_dataset=False, **ONE_STEP | {"prompts_per_step": 2}).train()
    targets = [line["advantage"] for line in tiny.lines(tmp_path / "run/completions.jsonl")]
    assert targets == pytest.approx([0.7 / 0.995, 0.295 / 0.995] + [1 / exact.MAX_SCORED] * exact.MAX_SCORED)


def test_without_the_first_reward_nothing_is_taught_and_the_run_says_so(make_trainer):
    def silent(completions, **_):
        return [None] * len(completions)

    trainer = make_trainer([silent, log_chance], ROWS, **ONE_STEP | {"max_steps": 5})
    start = tiny.flat(trainer.model)
    trainer.train()
    assert torch.equal(tiny.flat(trainer.model), start) and list(trainer.state.warnings) == ["no target"]


def test_an_exact_task_trains_beside_a_sampled_one_with_no_false_warning(make_trainer):
    tasks = [Task("listed", ROWS[2:], log_chance, settings={"objective": "exact"}), Task("free", ROWS, tiny.low_ids)]
    trainer = make_trainer((), (), tasks=tasks, max_steps=6, max_redraws=1)
    trainer.train()
    first, *_, last = trainer.state.log_history
    assert last["tasks/listed/loss"] < first["tasks/listed/loss"] and list(trainer.state.warnings) == ["free cut off"]
    assert last["reward"] == last["tasks/free/reward"] and last["tasks/listed/groups_drawn"] == 2


@pytest.mark.parametrize(
    ("candidates", "message"),
    [(None, "needs"), ([], "needs"), ("ab", "needs"), ([1], "needs"), (["a", "a"], "twice"), (["a" * 600], "not fit")],
)
def test_bad_candidates_are_refused_by_row(candidates, message, make_trainer):
    row = {"prompt": [{"role": "user", "content": "Hi"}], "candidates": candidates}
    with pytest.raises(SetupError, match=rf"train_dataset\[1\].*{message}"):
        make_trainer(log_chance, [ROWS[0], row], objective="exact")


def test_a_stopped_run_resumes_bit_for_bit(make_trainer):
    settings = {"objective": "exact", "max_steps": 4, "optim": "adamw", "learning_rate": 0.01, "beta": 0.1}
    whole = make_trainer(log_chance, ROWS, out="whole", **settings)
    whole.train()
    make_trainer(log_chance, ROWS, on_step=lambda _, metrics: "enough" * (metrics["step"] == 2), **settings).train()
    resumed = make_trainer(log_chance, ROWS, **settings)
    assert resumed.state.global_step == 2
    resumed.train()
    assert torch.equal(tiny.flat(resumed.model), tiny.flat(whole.model))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_frozen_embeddings_stay_and_every_other_weight_steps_as_it_would(architecture, checkpointing, make_trainer):
    settings = ONE_STEP | {"optim": "sgd", "freeze_embeddings": True, "activation_checkpointing": checkpointing}
    trainer = make_trainer(log_chance, ROWS, architecture, **settings)
    plain = tiny.load(trainer.config.model)
    start = tiny.flat(plain)
    plain.get_input_embeddings().requires_grad_(False)
    plain.get_output_embeddings().requires_grad_(False)
    cross_entropy(plain, ROWS).backward()
    torch.optim.SGD(plain.parameters(), lr=1.0).step()
    trainer.train()
    saved = tiny.load(f"{trainer.config.output_dir}/model")
    assert torch.equal(saved.get_output_embeddings().weight, plain.get_output_embeddings().weight)
    assert tiny.relative_error(tiny.flat(saved) - start, tiny.flat(plain) - start) < 1e-4
