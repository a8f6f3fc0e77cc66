"""Runs TRL's own GRPOTrainer and ours on the same completions, and measures how far apart they end up."""

import contextlib
import io
import math
import random
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import datasets
import transformers
import trl

from grpo import Config, Trainer
from grpo.trainer import group_advantages
from tests import tiny

TOLERANCE = 1e-4
PROMPTS, GENERATIONS, LENGTH = 3, 4, 10
OPENING = "You are a very small model. "  # Long enough to be shared between prompts
ROWS = [
    {"prompt": OPENING + text} for text in ("a", "Say hello.", "What colour is the sky?", "1, 2,", "Hm", "Why not?")
]
BASE = {
    "max_steps": 4,
    "num_generations": GENERATIONS,
    "max_completion_length": LENGTH,
    "optim": "sgd",
    "learning_rate": 0.1,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "beta": 0.1,
    "temperature": 0.8,
    "shuffle_dataset": False,
}
# Not comparable: a wall-clock time, and a count that TRL advances by micro-step.
UNCOMPARED = {"step_time", "epoch"}


@dataclass(frozen=True)
class Case:
    name: str
    settings: dict = field(default_factory=dict)
    sampled: bool = False  # Our sampler draws the completions, and TRL is fed what it drew
    env_mask: bool = False
    tools: tuple = ()
    missing_rewards: bool = False
    trl_micro_batches: int = 1
    only_ours: dict = field(default_factory=dict)
    active: tuple = ()  # Metrics that must be above 0 at some step, or the case would prove nothing
    unlike: tuple = ()  # Metrics that differ by design here; docs/trl.md says why


@dataclass(frozen=True)
class Result:
    update_error: float  # The worst step's |our update - TRL's| / |TRL's|
    metric_error: float
    worst_metric: str
    history: list


def fixed_completions(case):
    """Rows that end or are cut off, of many lengths, with repeats and common openings, the same for both trainers."""
    encode = tiny.tokenizer()

    def rollout(prompts, trainer):
        result = {
            "prompt_ids": [encode(prompt)["input_ids"] for prompt in prompts],
            "completion_ids": [],
            "logprobs": None,
        }
        for start in range(0, len(prompts), GENERATIONS):
            rng = random.Random(f"{prompts[start]} {trainer.state.global_step}")
            opening = [rng.randrange(5, tiny.VOCAB) for _ in range(rng.choice((0, 2)))]
            group = []
            for _ in range(GENERATIONS):
                ids = opening + [rng.randrange(5, tiny.VOCAB) for _ in range(rng.randrange(LENGTH))]
                group.append([*ids, tiny.EOS] if len(ids) < LENGTH - 2 else (ids * 2)[:LENGTH])
            if rng.random() < 0.4:
                group[-1] = group[0]
            result["completion_ids"] += group
        if case.env_mask:
            result["env_mask"] = [
                [int(i == 0 or id_ % 3 > 0) for i, id_ in enumerate(ids)] for ids in result["completion_ids"]
            ]
        return result

    return rollout


def reward_funcs(case):
    def spread(completion_ids, prompts, **_):
        # One prompt's group is flat.
        scores = [
            1.0 if text.endswith("Hm") else sum(ids) % 11 / 4 for ids, text in zip(completion_ids, prompts, strict=True)
        ]
        return [
            None if case.missing_rewards and len(ids) % 3 == 0 else s
            for ids, s in zip(completion_ids, scores, strict=True)
        ]

    async def brevity(completion_ids, prompts, **_):
        scores = [
            0.0 if text.endswith("Hm") else -len(ids) / 8 for ids, text in zip(completion_ids, prompts, strict=True)
        ]
        return [
            None if case.missing_rewards and len(ids) % 2 == 0 else s
            for ids, s in zip(completion_ids, scores, strict=True)
        ]

    return [spread, brevity]


def run_ours(case, model, folder):
    drawn, weights = {}, []

    def record(rewards, groups):
        samples = [sample for group in groups for sample in group.samples]
        drawn[trainer.state.global_step] = (
            [group.prompt for group in groups for _ in group.samples],
            {
                "prompt_ids": [s.prompt_ids for s in samples],
                "completion_ids": [s.ids for s in samples],
                "logprobs": [s.logprobs for s in samples] if config.use_vllm else None,
                **({"env_mask": [list(map(int, s.mask)) for s in samples]} if case.tools else {}),
            },
        )
        return group_advantages(rewards, config.scale_rewards)

    config = Config(model=model, output_dir=folder, prompts_per_step=PROMPTS, **BASE | case.settings | case.only_ours)
    source = (
        {"advantage_func": record, "tools": case.tools} if case.sampled else {"rollout_func": fixed_completions(case)}
    )
    trainer = Trainer(
        config, ROWS, reward_funcs(case), on_step=lambda t, _: weights.append(tiny.flat(t.model)), **source
    )
    weights.append(tiny.flat(trainer.model))
    with mock.patch("grpo_kernels.linear.MIN_WEIGHTS", 0):  # Tiny layers must take the path that real ones take.
        trainer.train()

    def replay(prompts, trl_trainer):
        asked, result = drawn[trl_trainer.state.global_step]
        assert prompts == asked
        return dict(result)

    return weights, trainer.state.log_history, replay if case.sampled else fixed_completions(case)


def run_trl(case, model, folder, rollout):
    weights = []

    class Record(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            weights.append(tiny.flat(model))

    settings = BASE | case.settings
    config = trl.GRPOConfig(
        output_dir=str(folder),
        per_device_train_batch_size=PROMPTS * GENERATIONS // case.trl_micro_batches,
        gradient_accumulation_steps=case.trl_micro_batches,
        **settings | {"optim": {"sgd": "sgd", "adamw": "adamw_torch"}[settings["optim"]]},
        **{"use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no", "report_to": "none"},
        disable_tqdm=True,
    )
    trainer = trl.GRPOTrainer(
        model=model,
        args=config,
        reward_funcs=reward_funcs(case),
        train_dataset=datasets.Dataset.from_list(ROWS),
        processing_class=tiny.tokenizer(),
        rollout_func=rollout,
        callbacks=[Record()],
    )
    if case.only_ours.get("use_vllm"):  # TRL then corrects for the rollout's log-probabilities, and starts no engine.
        trainer.use_vllm, trainer._last_loaded_step = True, -1
        trainer.vllm_generation = mock.Mock(return_sampling_mask=False)
    weights.append(tiny.flat(trainer.model))
    trainer.train()
    return weights, [entry for entry in trainer.state.log_history if "grad_norm" in entry]


def compare(case, model, folder: Path):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        ours, our_log, rollout = run_ours(case, model, folder / "ours")
        theirs, their_log = run_trl(case, model, folder / "trl", rollout)
    assert len(ours) == len(theirs) == len(our_log) + 1 == len(their_log) + 1
    errors = []
    for step in range(1, len(ours)):
        our_update, their_update = ours[step] - ours[step - 1], theirs[step] - theirs[step - 1]
        if our_update.any() or their_update.any():  # A warm-up's first step has a rate of 0.
            errors.append(tiny.relative_error(our_update, their_update))

    gaps = {}
    for mine, entry in zip(our_log, their_log, strict=True):
        for name in entry.keys() - UNCOMPARED - set(case.unlike):
            # Relative, except near 0, where the on-policy loss and the first KL lie.
            gap = abs(mine[name] - entry[name]) / max(abs(entry[name]), 0.1)
            gaps[name] = max(gaps.get(name, 0), math.inf if math.isnan(gap) else gap)
    worst = max(gaps, key=gaps.get)
    return Result(max(errors), gaps[worst], worst, our_log)
