"""DPO against TRL's own DPOTrainer, from the same rows, so that tokenising is compared too."""

import datasets
import pytest
import transformers
import trl

from grpo import Config, Trainer
from tests import tiny
from tests.parity.harness import TOLERANCE

TRIPLES = [
    ("The sky is", " blue.", " green, on the whole."),
    ("Say hi:", " hi</s>", " no"),
    ("Count: 1, 2,", " 3, 4", " 3, 5"),
    ("Why?", " Because.", ""),
]
METRICS = ("loss", "grad_norm", "logps/chosen", "logps/rejected")
METRICS += tuple(f"rewards/{name}" for name in ("chosen", "rejected", "margins"))


def turn(role, content):
    return [{"role": role, "content": content.removesuffix("</s>")}]


FORMS = {
    "text": lambda prompt, good, bad: {"prompt": prompt, "chosen": good, "rejected": bad},
    "implicit text": lambda prompt, good, bad: {"chosen": f"{prompt} a{good}", "rejected": f"{prompt} b{bad}"},
    "chat": lambda prompt, good, bad: {
        "prompt": turn("user", prompt),
        "chosen": turn("assistant", good),
        "rejected": turn("assistant", bad),
    },
    "implicit chat": lambda prompt, good, bad: {
        "chosen": turn("user", prompt) + turn("assistant", good),
        "rejected": turn("user", prompt) + turn("assistant", bad),
    },
}


@pytest.mark.parametrize(
    ("form", "architecture", "beta"),
    [*((form, "llama", {}) for form in FORMS), ("chat", "qwen3_5", {"beta": 0.3})],
)
def test_updates_and_metrics_match(form, architecture, beta, model_folder, tmp_path):
    rows, model = [FORMS[form](*triple) for triple in TRIPLES], model_folder(architecture)
    settings = {"max_steps": 3, "optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0.0, **beta}
    start = tiny.flat(tiny.load(model))
    ours, theirs = [start], [start]
    config = Config(model=model, output_dir=tmp_path / "ours", objective="dpo", token_budget=60, **settings)
    trainer = Trainer(config, rows, on_step=lambda trained, _: ours.append(tiny.flat(trained.model)))
    trainer.train()

    class Record(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            theirs.append(tiny.flat(model))

    quiet = {"use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    arguments = trl.DPOConfig(str(tmp_path / "trl"), per_device_train_batch_size=len(rows), **settings, **quiet)
    data = datasets.Dataset.from_list(rows)
    rival = trl.DPOTrainer(model, None, arguments, None, data, processing_class=tiny.tokenizer(), callbacks=[Record()])
    rival.train()

    assert len(ours) == len(theirs) == 4
    for step in (1, 2, 3):
        assert tiny.relative_error(ours[step] - ours[step - 1], theirs[step] - theirs[step - 1]) < TOLERANCE
        mine, entry = trainer.state.log_history[step - 1], rival.state.log_history[step - 1]
        assert [mine[name] for name in METRICS] == pytest.approx([entry[name] for name in METRICS], rel=1e-4, abs=1e-5)
    assert mine["rewards/accuracies"] == entry["rewards/accuracies"] > 0
