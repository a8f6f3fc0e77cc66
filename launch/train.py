"""`grpo train`: warm up, evaluate, train against the judge, evaluate again."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import transformers

from evaluation import result as results
from evaluation.heldout import Generated, Outcome, differences, evaluate, judge_summary, set_hash, summarise
from evaluation.summary import closing_summary, verdict
from grpo.config import Config
from grpo.errors import RewardError
from grpo.files import read_json, write_json
from grpo.group import Sample
from grpo.health import PATIENCE
from grpo.metrics import peak_memory
from grpo.policy import Policy
from grpo.processes import Processes
from grpo.rollout import greedy_replies
from grpo.text import Text
from grpo.trainer import Trainer
from judge.cache import CachedJudge
from judge.meter import Meter
from judge.specs import open_judge
from judge.types import JudgeUnusable
from launch.anchor import Anchor
from launch.data import Data
from launch.evaluate import scoring_settings
from launch.judging import judged_answers, wait
from launch.lengths import check_lengths
from launch.report import write_report
from launch.settings import Settings
from launch.student import write_card
from launch.trust import admit
from problems.parse import FAILURES
from problems.prompt import PROMPT_VERSION
from problems.review import REVIEW_VERSION
from problems.rewards import TypedRewards
from problems.rows import answer_rows, format_rows, training_rows

Generate = Callable[[Sequence[Any]], list[Sample]]

EVAL_VERSION = 1
ORDER = ("task", "count", "kinds", "model", "seed")  # What of [generate] makes a run the run it is
CLOSING_PATIENCE = 10.0  # Seconds for which requests in flight may still reach the cache


def train(settings: Settings, data: Data) -> None:
    transformers.logging.disable_progress_bar()
    config, fields = settings.train, settings.reward.fields
    folder, processes = Path(config.output_dir), Processes(config)
    for note in [*data.notes, *check_lengths(settings, data)]:
        processes.say(note)
    meter, cache = Meter(folder / "spend.jsonl"), settings.judge.cache or folder / "judge.jsonl"
    judge = open_judge(settings.judge.model_copy(update={"cache": cache}), meter)
    try:
        admit(settings.judge, judge, data.train)
        anchor = Anchor(settings, settings.anchor, data.development, judge, meter) if settings.anchor else None
        trainer = build_trainer(settings, data, judge, meter, anchor)
        judged = judged_answers(judge, data.held_out, processes, "held-out")
        trust = processes.on_main(lambda: admit(settings.judge, judge, data.train))  # Now its version is known too.
        if trust["status"] != "certified":
            processes.say(f"Warning: {trust['words']}, so its reward may not follow the truth.")

        def score(name: str, generate: Generate) -> list[Outcome]:
            processes.say(f"Scoring the held-out problems, {name} training.")
            outcomes = evaluate(data.held_out, lambda prompts: list(map(_generated, generate(prompts))), judged, fields)
            how = scoring_settings(fields, config.max_completion_length, judge.name)
            stored = results.stored(f"seed {config.seed}, {name} training", data.held_out, outcomes, how)
            processes.on_main(lambda: write_json(folder / f"eval-{name}.json", stored))
            return outcomes

        trainer.warm_up()
        if trainer.state.global_step == 0:
            before = score("before", trainer.generate)
        else:
            before = results.outcomes_of(read_json(folder / "eval-before.json", results.VERSION))
        if stop := _train(trainer, anchor):
            after = score("after", _best_model(config, processes))
        else:
            processes.on_main(lambda: write_card(folder / "model", config, fields))
            after = score("after", trainer.generate)
    finally:
        wait(judge.close(CLOSING_PATIENCE if judge.remote else 0))

    difference, warnings = differences(before, after), list(trainer.state.warnings.values())
    models = list(dict.fromkeys(model for own in processes.gather(judge.models) for model in own))
    if len(models) > 1:
        warnings.append(f"the judge's version changed during the run: {', '.join(models)}.")
    said = verdict(difference) if "mock" not in models else "No verdict: a mock judge's answers are arbitrary."
    notes = [trust["words"]]
    if anchor and not stop:
        notes.append(f"the anchor's last look was {anchor.record['looks'][-1]['state']}")
    about_judge = {"name": judge.name, "models": models, "usage": asdict(meter.total()), "certificate": trust}
    result = {
        "version": EVAL_VERSION,
        "verdict": " ".join(filter(None, (stop, said, f"Note that {', and '.join(notes)}."))),
        "before": summarise(before),
        "after": summarise(after),
        "difference": difference,
        "judge": judge_summary(after) | about_judge,
        "set": set_hash(data.held_out),
        "warnings": warnings,
        "peak_memory": peak_memory(),
    }
    processes.on_main(lambda: write_json(folder / "eval.json", result))
    if processes.is_main:
        print(closing_summary(result, data.held_out, before, after))
        if meter.total().requests:
            print(f"The judge: {meter.total()}.")
        print(f"The model is in {folder / 'model'}, and the report is {write_report(folder)}.")


def build_trainer(
    settings: Settings, data: Data, judge: CachedJudge, meter: Meter, anchor: Anchor | None = None
) -> Trainer:
    config, reward = settings.train, settings.reward
    identity = {
        "problems.eval": set_hash(data.held_out),
        "judge": judge.name,
        "generate": settings.generate and settings.generate.model_dump(mode="json", include=set(ORDER)),
        "anchor": anchor and anchor.identity,
        "reward": reward.model_dump(mode="json", exclude_defaults=True),
        "prompt_versions": [PROMPT_VERSION, REVIEW_VERSION],
    }

    def on_step(trainer: Trainer, metrics: dict[str, Any]) -> str | None:
        if (usage := meter.total()).requests:
            metrics |= {f"judge/{name}": value for name, value in asdict(usage).items() if name != "seconds"}
            metrics["judge/mean_latency"] = usage.seconds / usage.requests
        _watch_malformed(trainer, metrics)
        return anchor.on_step(trainer, metrics) if anchor else None

    demonstrate, demonstrated = (answer_rows, data.answers) if data.answers else (format_rows, data.train)
    # extra_body may hold a secret of the user's, so only its hash, which is in the judge's name, is recorded.
    recorded = settings.model_dump(
        mode="json", exclude={"train": True, "judge": {"extra_body"}, "generate": {"extra_body"}}
    )
    return Trainer(
        replace(config, reward_weights=tuple(reward.weights.values())),
        training_rows(data.train, config.seed, reward.fields),
        TypedRewards(data.train, judge, reward, config.num_generations).functions(),
        sft_dataset=demonstrate(demonstrated, config.seed, reward.fields),
        on_step=on_step,
        metadata=recorded | {"identity": identity},
    )


def _watch_malformed(trainer: Trainer, metrics: dict[str, Any]) -> None:
    recent = trainer.state.log_history[-PATIENCE:]
    # Waiting is of no use if the run is about to end.
    if len(recent) == min(PATIENCE, trainer.state.max_steps) and all(step.get("malformed") == 1 for step in recent):
        usual = max(FAILURES, key=lambda failure: metrics[f"malformed/{failure}"])
        trainer.state.warnings.setdefault(
            "malformed",
            f"at step {metrics['step']}, every reply is malformed (mostly {usual}), so there is no good one to learn "
            "from. Raise train.sft_steps or train.max_completion_length, or lower train.learning_rate.",
        )


def _train(trainer: Trainer, anchor: Anchor | None) -> str | None:
    """Returns why the anchor stopped the run, if it did. The best model is then the run's model."""
    if anchor:
        anchor.start(trainer)
    failure: BaseException | None = None
    try:
        if not (anchor and anchor.record["stop"] and trainer.state.global_step >= anchor.record["looks"][-1]["step"]):
            trainer.train()
    except RewardError as error:
        if not isinstance(failure := error.__cause__, JudgeUnusable):
            raise
    if failure := failure or (anchor.failure if anchor else None):
        step = trainer.state.global_step
        saved = f"\nThe run is saved at step {step}. Once that is mended, run it again to resume." if step else ""
        raise JudgeUnusable(f"{failure}{saved}") from failure
    return anchor.conclude() if anchor else None


def _best_model(config: Config, processes: Processes) -> Generate:
    best = replace(config, model=str(Path(config.output_dir, "best")))
    policy = Policy.load(best, Text(best), processes)
    return lambda prompts: processes.map(lambda share: greedy_replies(policy, share, best), prompts)


def _generated(sample: Sample) -> Generated:
    return Generated(sample.text, sample.truncated, math.exp(sum(sample.logprobs or ())))
