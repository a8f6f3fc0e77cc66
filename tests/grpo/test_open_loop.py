"""The user's own loss, advantages, model, callbacks, streams, reward models and environments."""

import itertools
import json
import random
import runpy
import sqlite3
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model

from grpo import Config, Trainer, TrainingError
from grpo.errors import SetupError
from grpo.run.metrics import logged_metrics
from launch.student.model import Student
from tests import tiny
from tests.conftest import PROMPTS
from tests.scripted import script

EXAMPLES = Path(__file__).parents[2] / "examples"
ASK = [{"role": "user", "content": "Go."}]


def flat_reward(completions, **_):
    return [1.0] * len(completions)


def update(trainer):
    before = tiny.flat(trainer.model)
    trainer.train()
    return tiny.flat(trainer.model) - before


@pytest.fixture
def settings(model_folder, tmp_path):
    def make(**more):
        small = {"max_steps": 2, "prompts_per_step": 2, "num_generations": 4, "max_completion_length": 6}
        small |= {"learning_rate": 0.1, "optim": "sgd", "model": model_folder(), "output_dir": tmp_path / "own"}
        return Config(**small | more)

    return make


@pytest.mark.parametrize("loss_type", ["dapo", "grpo"])
def test_the_usual_loss_and_an_entropy_term_can_be_written_by_the_user(loss_type, make_trainer):
    def same(logprobs, batch, clipped):
        return clipped, {"likely": logprobs.exp()}

    shared = {"loss_type": loss_type, "beta": 0.1, "num_iterations": 2}
    custom = make_trainer(loss_func=same, **shared)
    assert tiny.relative_error(update(custom), update(make_trainer(out="usual", **shared))) < 1e-5
    assert 0 < custom.state.log_history[0]["loss/likely"] < 1


def test_a_users_term_is_not_skipped_on_flat_groups(make_trainer):
    custom = make_trainer(flat_reward, loss_func=lambda logprobs, batch, entropy, clipped: clipped - 0.5 * entropy)
    assert tiny.relative_error(update(custom), update(make_trainer(flat_reward, out="bonus", entropy_coef=0.5))) < 1e-5


@pytest.mark.parametrize(
    ("func", "words"),
    [
        (lambda logprobs, batch: logprobs.sum(), "for each token"),
        (lambda logprobs, batch: logprobs.detach(), "no gradient"),
        (lambda logprobs, batch: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_wrong_loss_is_named(func, words, make_trainer):
    with pytest.raises(TrainingError, match=f"loss_func.*{words}"):
        make_trainer(loss_func=func).train()


def test_advantages_by_token_are_those_tokens_weights(make_trainer):
    def first_only(rewards, groups):
        return torch.eye(1, 6).expand(*rewards.shape, 6)  # Padded, and the same for a whole group

    def plainly(logprobs, batch):
        return -logprobs * torch.eye(1, logprobs.shape[1])

    by_loss = update(make_trainer(out="loss", loss_func=plainly))
    assert tiny.relative_error(update(make_trainer(advantage_func=first_only)), by_loss) < 1e-5
    with pytest.raises(TrainingError, match="one ratio"):
        make_trainer(out="gspo", advantage_func=first_only, importance_sampling_level="sequence").train()


@pytest.mark.parametrize("name", ["sapo", "token_advantages", "gsm8k"])
def test_the_examples_run(name, model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("rows").write_text(json.dumps({"question": "1 + 1?", "answer": "It is 2.\n#### 2"}))
    monkeypatch.setattr(sys, "argv", [name, model_folder(), "rows", "rows", "1"])
    if name == "gsm8k":
        script(monkeypatch, lambda _, noise: "Answer: 2" if noise < 0.5 else "No.")
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert not tiny.flat(tiny.load(next(Path("runs").iterdir()) / "model")).equal(tiny.flat(tiny.load(model_folder())))
    assert name != "gsm8k" or "100.0% 100.0%" in capsys.readouterr().out


def test_distillation_brings_the_student_nearer_its_teacher_whose_tokens_it_must_share(
    model_folder, settings, tmp_path
):
    example, teacher = (
        runpy.run_path(str(EXAMPLES / "distil.py")),
        tiny.save_speaker(tmp_path / "teacher", ["Yes", "No"]),
    )
    with pytest.raises(SystemExit, match="share a vocabulary"):
        example["marked_by"](teacher, model_folder())

    def chance_of_yes(model):
        return model(torch.tensor([[tiny.TURN]])).logits[0, 0].softmax(0)[tiny.VOCAB].item()

    student, folder = tiny.load(teacher), tiny.save_speaker(tmp_path / "student", ["Yes", "No"])
    student.lm_head.weight.data[tiny.VOCAB, 0] += 0.5
    student.save_pretrained(folder)
    config = settings(model=folder, max_steps=30, optim="adamw", learning_rate=0.02, num_generations=16)
    reward = example["marked_by"](teacher, folder)
    trainer = Trainer(config, example["rows"]("a cat"), reward, advantage_func=example["each_tokens_gap"])
    trainer.train()
    assert chance_of_yes(student) > 0.9
    assert chance_of_yes(trainer.model) == pytest.approx(chance_of_yes(tiny.load(teacher)), abs=0.1)


def test_a_loaded_model_is_trained_in_place_and_its_frozen_weights_stay(settings, model_folder, make_trainer):
    model = tiny.load(model_folder())
    whole = Trainer(settings(model="mine"), PROMPTS, tiny.low_ids, model=model, processing_class=tiny.tokenizer())
    assert update(whole).equal(update(make_trainer())) and whole.model is model

    model = tiny.load(model_folder()).to(torch.bfloat16)
    frozen = model.model.layers[0].requires_grad_(False)
    before = tiny.flat(frozen).float()
    config = settings(output_dir=whole.config.output_dir + "2", optim="adamw", weight_decay=0.1, beta=0.1)
    assert update(Trainer(config, PROMPTS, tiny.low_ids, model=model)).any() and tiny.flat(frozen).equal(before)


@pytest.mark.parametrize("kind", ["whole", "peft model", "peft_config", "published class"])
def test_a_run_on_a_loaded_model_resumes_exactly(kind, settings, model_folder, tmp_path):
    def trainer(out, stop=None):
        torch.manual_seed(0)
        lora, model = LoraConfig(r=2, target_modules="all-linear"), tiny.load(model_folder())
        if kind == "published class":
            model = transformers.AutoModelForImageTextToText.from_pretrained(model_folder("qwen3_5_vision"))
        given = {
            "peft model": lambda: {"model": get_peft_model(model, lora)},
            "peft_config": lambda: {"peft_config": lora},
        }
        config = settings(output_dir=tmp_path / out, max_steps=4, optim="adamw", beta=0.1, updates_per_generation=2)
        keywords = given.get(kind, lambda: {"model": model})()
        return Trainer(config, PROMPTS, tiny.low_ids, on_step=lambda *_: stop, **keywords)

    trainer("broken", stop="A pause.").train()
    (whole := trainer("whole")).train()
    resumed = trainer("broken")
    assert resumed.state.global_step == 2 and resumed.train()["step"] == 4
    assert tiny.flat(resumed.model).equal(tiny.flat(whole.model)) and whole.policy.paths.shared_prompts


def test_an_adapter_that_was_loaded_frozen_is_refused(settings, model_folder, tmp_path):
    get_peft_model(tiny.load(model_folder()), LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "lora")
    with pytest.raises(SetupError, match="is_trainable"):
        Trainer(
            settings(),
            PROMPTS,
            tiny.low_ids,
            model=PeftModel.from_pretrained(tiny.load(model_folder()), tmp_path / "lora"),
        )


def test_evaluation_is_sampled_and_greedy_and_changes_nothing(settings, make_trainer):
    def noisy(completion_ids, **_):
        return [reward + random.random() for reward in tiny.low_ids(completion_ids)]

    rows = {"few": PROMPTS[:2], "all": PROMPTS}
    trainer = Trainer(settings(max_steps=3, eval_steps=2), PROMPTS, noisy, eval_dataset=rows)
    assert update(trainer).equal(update(make_trainer(noisy, max_steps=3)))
    assert ["eval_few_reward" in step and "eval_all_loss" in step for step in trainer.state.log_history] == [0, 1, 1]
    quiet = make_trainer(out="quiet")
    found, greedy = quiet.evaluate(PROMPTS), quiet.generate([row["prompt"] for row in PROMPTS])
    assert found["eval_greedy/reward"] == pytest.approx(np.mean(tiny.low_ids([sample.ids for sample in greedy])))
    assert found["eval_reward_std"] > 0 and found["eval_groups_drawn"] == 5


def test_callbacks_hear_every_event_and_can_save_and_stop(settings, tmp_path):
    heard = []

    class Listener(transformers.TrainerCallback):
        def __getattribute__(self, event):
            def hear(args, state, control, **_):
                heard.append(event.removeprefix("on_"))
                if event == "on_step_end":
                    control.should_save, control.should_training_stop = True, state.global_step == 2

            return hear if event.startswith("on_") else super().__getattribute__(event)

    Trainer(settings(max_steps=5), PROMPTS, tiny.low_ids, callbacks=[Listener()]).train()
    step = ["step_begin", "pre_optimizer_step", "optimizer_step", "step_end", "log"]
    opening, closing = ["init_end", "train_begin", "epoch_begin"], ["epoch_end", "save", "log", "train_end"]
    assert heard == [*opening, *step, "save", *step, *closing]
    assert len(list((tmp_path / "own/checkpoints").iterdir())) == 2


def test_an_endless_stream_is_read_as_it_is_needed_and_resumes(make_trainer):
    read = []

    def rows():
        for number in itertools.count():
            read.append(number)
            yield {"prompt": f"Case {number}"}

    listed = [{"prompt": f"Case {number}"} for number in range(6)]
    make_trainer(rows=rows(), max_steps=3, on_step=lambda *_: "A pause.").train()
    assert read == [0, 1]
    resumed = make_trainer(
        rows=datasets.Dataset.from_list(listed).to_iterable_dataset(), max_steps=3, shuffle_dataset=False, out="b"
    )
    again, whole = (
        make_trainer(rows=rows(), max_steps=3),
        make_trainer(rows=listed, max_steps=3, shuffle_dataset=False, out="c"),
    )
    for trainer in (resumed, again, whole):
        trainer.train()
    assert tiny.flat(again.model).equal(tiny.flat(whole.model)) and tiny.flat(resumed.model).equal(
        tiny.flat(whole.model)
    )
    with pytest.raises(SetupError, match="set max_steps"):
        make_trainer(rows=rows(), max_steps=-1)


def test_a_reward_model_by_name_scores_as_it_does_alone(make_trainer, model_folder, tmp_path):
    scorer = transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**tiny.SIZES, num_labels=1)).eval()
    scorer.save_pretrained(tmp_path / "scorer")
    tiny.tokenizer().save_pretrained(tmp_path / "scorer")
    make_trainer(str(tmp_path / "scorer"), [{"prompt": ASK}], max_steps=1).train()
    for line in tiny.lines(tmp_path / "run/completions.jsonl"):
        turns = [*ASK, {"role": "assistant", "content": line["completion"]}]
        expected = scorer(**tiny.tokenizer().apply_chat_template(turns, return_tensors="pt")).logits.item()
        assert line["rewards"]["scorer"] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(SetupError, match="no reward model"):
        make_trainer(model_folder(), out="other")


def test_each_episode_has_an_environment_of_its_own(settings, monkeypatch):
    made, seen = [], []

    class Counter:
        def __init__(self):
            made.append(self)

        def reset(self, target, **_):
            self.total, self.target, self.database = 0, target, sqlite3.connect(":memory:")
            return f" Reach {target}."

        def add(self, step: int) -> int:
            (self.total,) = self.database.execute("SELECT ? + ?", (self.total, step)).fetchone()
            return self.total

        def get_reward(self):
            return float(self.total == self.target)

    def watch(prompts, completions, environments, **_):
        seen.extend(zip(prompts, completions, [each.total for each in environments], strict=True))
        return [0.0] * len(prompts)

    call = '{"tool": "add", "arguments": {"step": 1}}'
    script(monkeypatch, lambda context, noise: call if noise < 0.7 and context.count("Result") < 3 else "Done.")
    config = settings(max_steps=4, max_completion_length=300)
    trainer = Trainer(config, [{"prompt": ASK, "target": 2}], watch, environment_factory=Counter)
    trainer.train()
    assert all(prompt[0]["content"] == "Go. Reach 2." and len(turns) == 2 * total + 1 for prompt, turns, total in seen)
    paid = sum(step["rewards/Counter/mean"] for step in trainer.state.log_history) * 8
    assert paid == sum(total == 2 for *_, total in seen) > 0 and len(made) == 8


def test_a_logged_metric_does_not_depend_on_how_processes_share_the_groups():
    assert logged_metrics([("a", 10.0, 8), ("a", 40.0, 4)]) == logged_metrics([("a", 20.0, 12)]) == {"a": 20.0}


def test_nothing_is_dropped_in_silence(make_trainer, monkeypatch):
    def partly(completions, **_):
        return [None, *range(len(completions) - 1)]

    rows, logged = [row | {"completions": "mine"} for row in PROMPTS], {}
    trainer = make_trainer(
        partly, rows, on_step=lambda _, metrics: metrics.update(a=torch.tensor(1.5), b=np.float32(2))
    )
    monkeypatch.setattr(trainer.accelerator, "log", lambda numbers, step: logged.update(numbers))
    trainer.train()
    assert (logged["a"], logged["b"]) == (1.5, 2) and trainer.state.warnings.keys() == {
        "column completions",
        "no score",
    }
    for name in ("model", "config"):
        with pytest.raises(AttributeError, match=name):
            setattr(trainer, name, None)


def test_loading_a_student_leaves_the_callers_generators_alone(model_folder):
    def draws(load):
        transformers.set_seed(1)
        load(model_folder())
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert draws(Student) == draws(str)
