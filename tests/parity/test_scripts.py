"""TRL's scripts under our import."""

import dataclasses
import inspect
import re
import runpy
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model

import grpo
from grpo.as_trl.settings import fate
from grpo.as_trl.trainer import FIXED, TRLS_STEPS
from tests import tiny
from tests.parity import harness

ROOT = Path(__file__).parents[2]
SAPO = runpy.run_path(str(ROOT / "examples/sapo.py"))["sapo"]


def shape(batch, accumulation, **more):
    return {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation, **more}


GSPO = {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4}
CASES = {
    "accumulation": shape(4, 3, logging_steps=2, warmup_steps=0.3, lr_scheduler_type="polynomial"),
    "GSPO, four updates a generation": shape(2, 2, steps_per_generation=8, **GSPO),
    "less than a group an update, twice over": shape(1, 2, steps_per_generation=4, num_iterations=2),
    "two generations an update": shape(4, 4, steps_per_generation=2, scale_rewards="batch"),
    "iterations within an update": shape(4, 2, steps_per_generation=1, num_iterations=4, loss_type="dr_grpo"),
    "by epochs": shape(4, 1, generation_batch_size=16, max_steps=-1, num_train_epochs=0.5),
    "entropy bonus": shape(8, 1, entropy_coef=0.5, loss_type="grpo"),
    "8-bit Adam": shape(8, 1, optim="adamw_8bit", learning_rate=1e-3, max_steps=3),
    "SAPO": shape(4, 1, steps_per_generation=3, loss_type="sapo", learning_rate=0.5),
}


@pytest.mark.parametrize("case", CASES)
def test_a_script_makes_the_same_updates_under_both_imports(case, model_folder, tmp_path, monkeypatch):
    torch.manual_seed(0)
    lora = LoraConfig(r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(tiny.load(model_folder()), lora).save_pretrained(tmp_path / "adapter")

    def run(package):
        source, settings = Path(__file__).with_name("trl_script.py").read_text(), CASES[case]
        if case == "SAPO" and package == "grpo":
            source, settings = (
                source.replace("callbacks=", "loss_func=SAPO, callbacks="),
                settings | {"loss_type": "grpo"},
            )
        monkeypatch.setattr(
            sys, "argv", ["", model_folder(), str(tmp_path / "adapter"), str(tmp_path / package), settings]
        )
        exec(source.replace("from trl import", f"from {package} import"), names := {"SAPO": SAPO})
        return torch.stack(names["weights"]).diff(dim=0), names["result"], names["trainer"].state.log_history

    (ours, our_result, our_log), (theirs, their_result, their_log) = run("grpo"), run("trl")
    assert len(ours) == len(theirs) == our_result.global_step == their_result.global_step
    assert (
        max(tiny.relative_error(*pair) for pair in zip(ours, theirs, strict=True) if pair[1].any()) <= harness.TOLERANCE
    )
    assert [entry["step"] for entry in our_log] == [entry["step"] for entry in their_log]
    if case == "accumulation":
        for name in ("reward", "learning_rate", "grad_norm"):
            assert our_log[1][name] == pytest.approx(their_log[1][name], rel=1e-4)
    if case.startswith("GSPO"):
        assert any(step["clip_ratio/region_mean"] for step in tiny.lines(tmp_path / "grpo/run/metrics.jsonl"))


def test_signatures_and_defaults_are_trls():
    def defaults(config):
        return {field.name: field.default for field in dataclasses.fields(config)}

    assert defaults(trl.GRPOConfig).items() <= defaults(grpo.GRPOConfig).items()
    ours, theirs = (inspect.signature(package.GRPOTrainer).parameters.values() for package in (grpo, trl))
    assert [(each.name, each.default) for each in ours][:-1] == [(each.name, each.default) for each in theirs]


def test_every_step_that_a_subclass_of_trls_trainer_could_replace_is_known():
    steps = {name for name, member in vars(trl.GRPOTrainer).items() if inspect.isroutine(member)}
    assert steps - {*dir(transformers.Trainer), *dir(grpo.GRPOTrainer), *TRLS_STEPS} == set()


def test_every_attribute_of_trls_trainer_is_guarded_and_has_its_value_if_we_have_it(model_folder, tmp_path):
    names = set(re.findall(r"self\.([a-z]\w*) = ", inspect.getsource(trl.GRPOTrainer)))
    assert names - FIXED == {"environments", "async_loop_ready_event"}  # A read-only property, and TRL's plumbing

    def made(package):
        settings = {"epsilon": 0.1, "temperature": 0.7, "top_k": 5, "reward_weights": [2.0], "report_to": []}
        args = package.GRPOConfig(str(tmp_path / "out"), use_cpu=True, bf16=False, max_completion_length=8, **settings)
        return package.GRPOTrainer(model_folder(), tiny.low_ids, args, Dataset.from_list(harness.ROWS))

    ours, theirs = made(grpo), made(trl)
    shared = [name for name in names if hasattr(ours, name)]
    assert {"beta", "epsilon_low", "epsilon_high", "temperature", "reward_weights"} <= set(shared)
    assert [name for name in shared if getattr(ours, name) != getattr(theirs, name)] == []


def test_the_manual_counts_the_settings_and_names_those_that_are_refused():
    fates = {field.name: fate(field.name) for field in dataclasses.fields(trl.GRPOConfig)}
    page = (ROOT / "docs/trl.md").read_text()
    for name, count in Counter(fates.values()).items():
        assert f"| {name.capitalize()} | {count} |" in page, (name, count)
    assert [name for name, kind in fates.items() if kind == "refused" and f"`{name}`" not in page] == []
