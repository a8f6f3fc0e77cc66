"""Scripts in the manner of the best-known ones for TRL, on a tiny model."""

import base64
import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from aiohttp import web
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    EarlyStoppingCallback,
    HfArgumentParser,
)
from transformers.trainer_utils import get_last_checkpoint

from grpo import GRPOConfig, GRPOTrainer
from tests import families, tiny
from tests.scripted import script
from tests.services import serving

ROWS = Dataset.from_list([{"prompt": [{"role": "user", "content": f"{n} + 1?"}], "answer": n + 1} for n in range(8)])
SMALL = {"max_steps": 2, "max_completion_length": 6, "learning_rate": 0.01}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def name(tmp_path):
    return families.save(tmp_path / "tiny", "smollm2")


def trains(trainer, **options):
    before = tiny.flat(trainer.model)
    result = trainer.train(**options)
    assert not before.equal(tiny.flat(trainer.model))
    return result


def test_the_quickstart_with_no_settings(name, monkeypatch):
    script(monkeypatch, lambda _, noise: "ab"[: 1 + (noise < 0.5)])

    def unique_letters(completions, **kwargs):
        return [float(len(set(turns[0]["content"]))) for turns in completions]

    trainer = GRPOTrainer(model=name, reward_funcs=unique_letters, train_dataset=ROWS.select(range(2)))
    assert trains(trainer).global_step == 6 and Path(f"{Path(name).name}-GRPO/checkpoint-6").is_dir()


def test_gspo_from_command_line_flags(name):
    flags = (
        "--output_dir out --max_steps 4 --max_completion_length 6 --learning_rate 1e-2 --gradient_accumulation_steps 2"
    )
    flags += " --steps_per_generation 4 --importance_sampling_level sequence --epsilon 3e-4 --loss_type grpo --beta 0.0"
    flags += " --per_device_train_batch_size 2 --use_vllm --vllm_mode colocate --log_completions --logging_steps 1"
    (args,) = HfArgumentParser(GRPOConfig).parse_args_into_dataclasses(flags.split())
    args.model_init_kwargs = {"revision": "main", "attn_implementation": None, "dtype": torch.bfloat16}
    trainer = GRPOTrainer(name, [tiny.low_ids], args, ROWS, None, peft_config=LoraConfig(target_modules=["q_proj"]))
    trains(trainer)
    clipped = [step["clip_ratio/region_mean"] for step in trainer.state.log_history[:4]]
    assert not any(clipped[::2]) and any(clipped[1::2])
    trainer.save_model(args.output_dir)
    assert isinstance(PeftModel.from_pretrained(tiny.load(name), "out"), PeftModel)


def test_the_agent(monkeypatch, tmp_path):
    def query(sql: str) -> list[tuple]:
        """Run a query.

        Args:
            sql: What to run.
        """
        return [(1,)]

    def correct(completions, **kwargs):
        return [float(any(turn["role"] == "tool" for turn in turns)) for turns in completions]

    call = '<tool_call>\n{"name": "query", "arguments": {"sql": "SELECT 1"}}\n</tool_call>'
    script(monkeypatch, lambda context, noise: call if noise < 0.5 and "[[1]]" not in context else "Yes.")
    args = GRPOConfig("out", **SMALL | {"max_completion_length": 200})
    args.chat_template_kwargs = {"enable_thinking": False}
    model = families.save(tmp_path / "qwen", "qwen3")
    trainer = GRPOTrainer(
        model=model, train_dataset=ROWS, eval_dataset=None, tools=[query], reward_funcs=[correct], args=args
    )
    trains(trainer)


def test_the_qlora_notebook(name):
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float16)
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32", quantization_config=four_bits)
    more = {"optim": "paged_adamw_8bit", "use_liger_kernel": True, "gradient_checkpointing": True, "logging_steps": 1}
    lora = LoraConfig(r=2, lora_alpha=2, target_modules=["q_proj", "down_proj"])
    trainer = GRPOTrainer(model, tiny.low_ids, GRPOConfig("out", **SMALL, **more), ROWS, peft_config=lora)
    assert trainer.train().metrics["train_runtime"] > 0
    assert any(weight.any() for key, weight in trainer.model.named_parameters() if "lora_B" in key)
    by_name = GRPOTrainer(name, tiny.low_ids, GRPOConfig("out"), ROWS, quantization_config=four_bits, peft_config=lora)
    assert by_name.model.is_loaded_in_4bit


def test_the_gist_whose_update_holds_less_than_a_group(name, capsys):
    old = {"warmup_ratio": 0.1, "max_prompt_length": 256, "log_on_each_node": False, "save_steps": 100, "bf16": True}
    batch = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "num_generations": 16}
    args = GRPOConfig(
        output_dir="out", run_name="gsm8k", report_to="tensorboard", logging_steps=1, **old, **batch, **SMALL
    )
    model = AutoModelForCausalLM.from_pretrained(name, torch_dtype=torch.bfloat16, device_map=None).to("cpu")
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    trains(
        GRPOTrainer(model=model, processing_class=tokenizer, reward_funcs=[tiny.low_ids], args=args, train_dataset=ROWS)
    )
    said = capsys.readouterr().err
    assert "split among 4 updates" in said and "do nothing here: log_on_each_node." in said
    assert any(b"train/reward" in path.read_bytes() for path in Path("out").rglob("events*"))


def test_open_r1_with_its_own_settings_resuming_and_records(name):
    @dataclass
    class OwnConfig(GRPOConfig):
        system_prompt: str | None = None

    def main(out, steps, stop=None):
        schedule = {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.1}}
        flow = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 1, "save_total_limit": 2, "logging_steps": 1}
        args = OwnConfig(out, system_prompt="Think.", beta=0.1, **SMALL | schedule | flow | {"max_steps": steps})
        trainer = GRPOTrainer(name, [tiny.low_ids], args, ROWS, ROWS.select([0]), on_step=lambda *_: stop)
        result = trains(trainer, resume_from_checkpoint=get_last_checkpoint(out) if Path(out).is_dir() else None)
        for split, metrics in (("train", result.metrics), ("eval", trainer.evaluate())):
            trainer.log_metrics(split, metrics)
            trainer.save_metrics(split, metrics)
        trainer.save_state()
        trainer.save_model(out)
        trainer.create_model_card(dataset_name="sums", tags=["open-r1"])
        trainer.model.config.use_cache = True
        trainer.model.config.save_pretrained(out)
        return tiny.flat(tiny.load(out))

    main("broken", 3, stop="A pause.")
    assert main("broken", 3).equal(main("whole", 3))
    assert {"train_loss", "eval_reward", "eval_loss"} <= json.loads(Path("broken/all_results.json").read_text()).keys()
    history = json.loads(Path("broken/trainer_state.json").read_text())["log_history"]
    assert [entry["step"] for entry in history if "grad_norm" in entry] == [1, 2, 3]
    main("whole", 4)
    assert sorted(path.name for path in Path("whole").glob("checkpoint-*")) == ["checkpoint-3", "checkpoint-4"]


def test_a_reward_that_scored_nothing_is_printed_as_nan(name, capsys):
    def abstains(completions, **_):
        return [None] * len(completions)

    trainer = GRPOTrainer(name, [tiny.low_ids, abstains], GRPOConfig("out", **SMALL), ROWS, ROWS.select([0]))
    trainer.log_metrics("eval", trainer.evaluate())
    assert "eval_rewards/abstains/mean=nan" in capsys.readouterr().out.replace(" ", "")


def test_unsloths_notebook_and_the_cookbook_bring_a_peft_model(name, capsys):
    model = get_peft_model(
        tiny.load(name), LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, target_modules=["v_proj"])
    )
    more = {"optim": "adamw_8bit", "min_p": 0.1, "top_k": -1, "remove_unused_columns": False, "report_to": "none"}
    batch = {"per_device_train_batch_size": 1, "num_generations": 4}
    trainer = GRPOTrainer(
        model=model, reward_funcs=[tiny.low_ids], args=GRPOConfig("out", **SMALL, **more, **batch), train_dataset=ROWS
    )
    trains(trainer)
    assert trainer.model is model and "dropout is off" in capsys.readouterr().err


def test_training_again_starts_afresh_and_loses_nothing(name):
    def trainer(**more):
        return GRPOTrainer(name, tiny.low_ids, GRPOConfig("out", save_steps=1, **SMALL | more), ROWS)

    first, again = trainer(), trainer()
    trains(first)
    trains(again, resume_from_checkpoint="out/checkpoint-1")
    assert tiny.flat(again.model).equal(tiny.flat(first.model))
    trains(trainer(learning_rate=0.1))
    assert [len(tiny.lines(Path("out", run, "metrics.jsonl"))) for run in ("run", "run-1", "run-2")] == [2, 2, 2]
    with pytest.raises(ValueError, match="not a checkpoint"):
        trainer().train(resume_from_checkpoint=name)


def test_a_resumed_run_takes_new_settings_or_says_why_not(name):
    def resumed(**more):
        trainer = GRPOTrainer(name, tiny.low_ids, GRPOConfig("out", **SMALL | {"max_steps": 3} | more), ROWS)
        trainer.train(resume_from_checkpoint=True)
        return trainer

    GRPOTrainer(name, tiny.low_ids, GRPOConfig("out", **SMALL), ROWS).train()
    for settings, words in (({"beta": 0.1}, "KL penalty"), ({"optim": "sgd"}, "another optimiser")):
        with pytest.raises(ValueError, match=words):
            resumed(**settings)
    assert resumed(weight_decay=0.5).optimizer.param_groups[0]["weight_decay"] == 0.5


def test_transformers_early_stopping_works(name):
    flow = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "reward", "num_generations_eval": 1}
    args = GRPOConfig("out", **SMALL | flow | {"max_steps": 9, "learning_rate": 0.0})
    assert (
        GRPOTrainer(name, tiny.low_ids, args, ROWS, ROWS, callbacks=[EarlyStoppingCallback(2)]).train().global_step == 3
    )


def test_all_that_would_change_the_result_is_refused_in_one_message(name):
    class Own(GRPOTrainer):
        def compute_loss(self): ...

        def _calculate_rewards(self): ...

    refused = {
        "loss_type": "vespo",
        "delta": 2.0,
        "optim": "adafactor",
        "sync_ref_model": True,
        "top_entropy_quantile": 0,
    }
    refused |= {"off_policy_mask_threshold": 0.0, "save_strategy": "best"}
    args = GRPOConfig("out", steps_per_generation=3, gradient_accumulation_steps=2, **refused)
    args.repetition_penalty = 1.1
    with pytest.raises(ValueError) as caught:
        Own(name, tiny.low_ids, args, ROWS, optimizers=(object(), None))
    for words in (*refused, "steps_per_generation", "repetition_penalty", "optimizers", "compute_loss", "_calc"):
        assert words in str(caught.value)
    with pytest.raises(ValueError, match=r"train_dataset\[0\] has .* max_prompt_length is 5"):
        GRPOTrainer(name, tiny.low_ids, GRPOConfig("out", max_prompt_length=5), ROWS)
    trainer = GRPOTrainer(name, tiny.low_ids, GRPOConfig("out"), ROWS)
    with pytest.raises(AttributeError, match="train_dataset"):
        trainer.train_dataset = ROWS[:1]
    trainer.args.learning_rate = 1.0
    with pytest.raises(ValueError, match=r"args\.learning_rate has changed"):
        trainer.train()


def test_the_model_is_pushed_and_neither_the_run_nor_the_token(name, monkeypatch):
    commits, tokens = [], set()

    async def hub(request):
        tokens.add(request.headers.get("authorization"))
        if request.path == "/api/repos/create":
            return web.json_response({"url": f"{request.url.origin()}/me/{(await request.json())['name']}"})
        if "/preupload/" in request.path:
            files = (await request.json())["files"]
            return web.json_response(
                {"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]}
            )
        if "/commit/" in request.path:
            parts = [json.loads(line) for line in (await request.text()).splitlines()]
            commits.append({part["value"]["path"]: part["value"]["content"] for part in parts if part["key"] == "file"})
            return web.json_response({"commitUrl": f"{request.url.origin()}/me/out/commit/1", "commitOid": "1"})
        return web.json_response({})

    app = web.Application(client_max_size=2**24)
    app.router.add_route("*", "/{path:.*}", hub)
    with serving(app) as url:
        monkeypatch.setenv("HF_ENDPOINT", url.removesuffix("/v1"))
        args = GRPOConfig("out", push_to_hub=True, hub_token="hf_secret", save_steps=1, **SMALL)
        trainer = GRPOTrainer(name, tiny.low_ids, args, ROWS)
        trains(trainer)
        trainer.push_to_hub(dataset_name="sums")
    assert len(commits) == 3 and tokens == {"Bearer hf_secret"} and not any("/" in path for path in commits[-1])
    assert base64.b64decode(commits[-1]["model.safetensors"]) == Path("out/run/model/model.safetensors").read_bytes()
    assert b"sums" in base64.b64decode(commits[-1]["README.md"])
    assert not any(b"hf_secret" in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
