"""`grpo train`: warm up, evaluate, train against the judge, evaluate again."""

import asyncio
from collections.abc import Coroutine, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

import transformers
from tqdm import tqdm

from evaluation.heldout import Outcome, differences, evaluate, judge_summary, set_hash, summarise
from evaluation.summary import closing_summary, verdict
from grpo.errors import RewardError, SetupError
from grpo.files import read_json, write_json
from grpo.health import PATIENCE
from grpo.processes import Processes
from grpo.rewards import background_loop
from grpo.trainer import Trainer
from judge.cache import CachedJudge
from judge.meter import Meter
from judge.specs import open_judge
from judge.types import Judge, JudgeError, JudgeUnusable, Value, all_of, likeliest
from launch.data import Data
from launch.lengths import check_lengths
from launch.settings import Settings
from launch.student import write_card
from problems.parse import FAILURES
from problems.prompt import PROMPT_VERSION
from problems.record import Problem
from problems.review import REVIEW_VERSION
from problems.rewards import TypedRewards, reference_answer
from problems.rows import answer_rows, format_rows, training_rows

Result = TypeVar("Result")

EVAL_VERSION = 1
ORDER = ("task", "count", "kinds", "model", "seed")  # What of [generate] makes a run the run it is
CLOSING_PATIENCE = 10.0  # Seconds for which requests in flight may still reach the cache


def train(settings: Settings, data: Data) -> None:
    transformers.logging.disable_progress_bar()
    folder, processes, fields = Path(settings.train.output_dir), Processes(settings.train), settings.reward.fields
    for note in [*data.notes, *check_lengths(settings, data)]:
        processes.say(note)
    meter = Meter(folder / "spend.jsonl")
    judge = open_judge(
        settings.judge.model_copy(update={"cache": settings.judge.cache or folder / "judge.jsonl"}), meter
    )
    try:
        trainer = build_trainer(settings, data, judge, meter)
        judged = _held_out_answers(judge, data.held_out, processes)

        def generate(prompts: list[Any]) -> list[tuple[str, bool]]:
            return [(sample.text, sample.truncated) for sample in trainer.generate(prompts)]

        def score(name: str) -> list[Outcome]:
            processes.say(f"Scoring the held-out problems, {name} training.")
            outcomes = evaluate(data.held_out, generate, judged, fields)
            rows = {"version": EVAL_VERSION, "rows": [asdict(outcome) for outcome in outcomes]}
            processes.on_main(lambda: write_json(folder / f"eval-{name}.json", rows))
            return outcomes

        trainer.warm_up()
        if trainer.state.global_step == 0:
            before = score("before")
        else:
            before = [Outcome(**row) for row in read_json(folder / "eval-before.json", EVAL_VERSION)["rows"]]
        _train_until_judge_fails(trainer)
        processes.on_main(lambda: write_card(folder / "model", settings.train, fields))
        after = score("after")
    finally:
        _wait(judge.close(CLOSING_PATIENCE if judge.remote else 0))

    difference, warnings = differences(before, after), list(trainer.state.warnings.values())
    models = list(dict.fromkeys(model for own in processes.gather(judge.models) for model in own))
    if len(models) > 1:
        warnings.append(f"the judge's version changed during the run: {', '.join(models)}.")
    result = {
        "version": EVAL_VERSION,
        "verdict": verdict(difference) if "mock" not in models else "No verdict: a mock judge's answers are arbitrary.",
        "before": summarise(before),
        "after": summarise(after),
        "difference": difference,
        "judge": judge_summary(after) | {"name": judge.name, "models": models, "usage": asdict(meter.total())},
        "set": set_hash(data.held_out),
        "warnings": warnings,
    }
    processes.on_main(lambda: write_json(folder / "eval.json", result))
    if processes.is_main:
        print(closing_summary(result, data.held_out, before, after))
        if meter.total().requests:
            print(f"The judge: {meter.total()}.")
        print(f"The model is in {folder / 'model'}.")


def build_trainer(settings: Settings, data: Data, judge: CachedJudge, meter: Meter) -> Trainer:
    config, reward = settings.train, settings.reward
    identity = {
        "problems.eval": set_hash(data.held_out),
        "judge": judge.name,
        "generate": settings.generate and settings.generate.model_dump(mode="json", include=set(ORDER)),
        "reward": reward.model_dump(mode="json", exclude_defaults=True),
        "prompt_versions": [PROMPT_VERSION, REVIEW_VERSION],
    }

    def on_step(trainer: Trainer, metrics: dict[str, Any]) -> None:
        if (usage := meter.total()).requests:
            metrics |= {f"judge/{name}": value for name, value in asdict(usage).items() if name != "seconds"}
            metrics["judge/mean_latency"] = usage.seconds / usage.requests
        _watch_malformed(trainer, metrics)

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


def _train_until_judge_fails(trainer: Trainer) -> None:
    try:
        trainer.train()
    except RewardError as error:
        if not isinstance(error.__cause__, JudgeUnusable):
            raise
        step = trainer.state.global_step
        saved = f"\nThe run is saved at step {step}. Once that is mended, run it again to resume." if step else ""
        raise JudgeUnusable(f"{error.__cause__}{saved}") from error


def _held_out_answers(judge: Judge, problems: Sequence[Problem], processes: Processes) -> list[Value | None]:
    errors: list[str] = []

    async def answer(problem: Problem) -> Value | None:
        try:
            return problem.question.value(likeliest(await reference_answer(judge, problem)))
        except JudgeError as error:
            errors.append(str(error))
            return None
        except JudgeUnusable as error:
            raise SetupError(str(error)) from error  # Of a kind that stops every process.
        finally:
            bar.update()

    processes.say(f"Asking the judge about {len(problems)} held-out problems.")
    hidden = None if processes.is_main else True
    with tqdm(total=len(processes.share(problems)), unit="problem", disable=hidden, leave=False) as bar:
        answers = processes.map(lambda share: _wait(all_of(map(answer, share))), problems)
    if all(answer is None for answer in answers):
        raise JudgeUnusable(f"the judge answered none of the held-out problems: {processes.gather(errors)[0][0]}")
    return answers


def _wait(work: Coroutine[Any, Any, Result]) -> Result:
    """Run on the rewards' event loop, which is the one that the judge lives on."""
    future = asyncio.run_coroutine_threadsafe(work, background_loop())
    try:
        return future.result()
    finally:
        future.cancel()
