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
from grpo.files import read_json, write_json
from grpo.health import PATIENCE
from grpo.processes import Processes
from grpo.rewards import background_loop
from grpo.trainer import Trainer
from judge.settings import open_judge
from judge.types import Judge, JudgeError, JudgeUnusable, Value, likeliest
from launch.data import Data
from launch.settings import Settings
from problems.parse import FAILURES
from problems.prompt import PROMPT_VERSION
from problems.record import Problem
from problems.rewards import TypedRewards, answer_rows, format_rows, reference_answer, training_rows

Result = TypeVar("Result")

EVAL_VERSION = 1


def train(settings: Settings, data: Data) -> None:
    transformers.logging.disable_progress_bar()
    folder, processes = Path(settings.train.output_dir), Processes(settings.train)
    for note in data.notes:
        processes.say(note)
    judge = open_judge(settings.judge.model_copy(update={"cache": settings.judge.cache or folder / "judge.jsonl"}))
    try:
        trainer = _build_trainer(settings, data, judge, processes)
        processes.say(f"Asking the judge about {len(data.held_out)} held-out problems.")
        judged = processes.map(lambda share: _wait(_judge_answers(judge, share)), data.held_out)

        def generate(prompts: list[Any]) -> list[tuple[str, bool]]:
            return [(sample.text, sample.truncated) for sample in trainer.generate(prompts)]

        def score(name: str) -> list[Outcome]:
            processes.say(f"Scoring the held-out problems, {name} training.")
            outcomes = evaluate(data.held_out, generate, judged)
            rows = {"version": EVAL_VERSION, "rows": [asdict(outcome) for outcome in outcomes]}
            processes.on_main(lambda: write_json(folder / f"eval-{name}.json", rows))
            return outcomes

        trainer.warm_up()
        if trainer.state.global_step == 0:
            before = score("before")
        else:
            before = [Outcome(**row) for row in read_json(folder / "eval-before.json", EVAL_VERSION)["rows"]]
        trainer.train()
        after = score("after")
    finally:
        _wait(judge.close())

    difference = differences(before, after)
    result = {
        "version": EVAL_VERSION,
        "verdict": verdict(difference),
        "before": summarise(before),
        "after": summarise(after),
        "difference": difference,
        "judge": judge_summary(after),
        "set": set_hash(data.held_out),
        "warnings": list(trainer.state.warnings.values()),
    }
    processes.on_main(lambda: write_json(folder / "eval.json", result))
    if processes.is_main:
        print(closing_summary(result, data.held_out, before, after))
        print(f"The model is in {folder / 'model'}.")


def _build_trainer(settings: Settings, data: Data, judge: Judge, processes: Processes) -> Trainer:
    config = settings.train
    rewards = TypedRewards(data.train, judge, settings.reward, config.num_generations).functions()
    identity = {
        "problems.eval": set_hash(data.held_out),
        "judge": judge.name,
        "reward": settings.reward.model_dump(),
        "prompt_version": PROMPT_VERSION,
    }

    def watch_malformed(trainer: Trainer, metrics: dict[str, Any]) -> None:
        recent, warnings = trainer.state.log_history[-PATIENCE:], trainer.state.warnings
        if all(step.get("malformed") == 1 for step in recent) and "malformed" not in warnings:
            usual = max(FAILURES, key=lambda failure: metrics[f"malformed/{failure}"])
            message = (
                f"every reply is malformed (mostly {usual}), so there is no good reply to learn from. Raise "
                "train.sft_steps to teach the format or train.max_completion_length, or lower train.learning_rate."
            )
            warnings["malformed"] = f"At step {metrics['step']}, {message}"
            processes.say(f"Warning: {message}")

    return Trainer(
        replace(config, reward_weights=tuple(rewards.values())),
        training_rows(data.train, config.seed),
        list(rewards),
        sft_dataset=answer_rows(data.answers, config.seed) if data.answers else format_rows(data.train, config.seed),
        on_step=watch_malformed,
        metadata=settings.model_dump(mode="json", exclude={"train"}) | {"identity": identity},
    )


async def _judge_answers(judge: Judge, problems: Sequence[Problem]) -> list[Value | None]:
    errors: list[JudgeError] = []

    async def answer(problem: Problem) -> Value | None:
        try:
            return problem.question.value(likeliest(await reference_answer(judge, problem)))
        except JudgeError as error:
            errors.append(error)
            return None
        finally:
            bar.update()

    with tqdm(total=len(problems), unit="problem", disable=None, leave=False) as bar:
        answers = await asyncio.gather(*map(answer, problems))
    if len(errors) == len(problems):
        raise JudgeUnusable(f"the judge answered none of the held-out problems: {errors[0]}")
    return answers


def _wait(work: Coroutine[Any, Any, Result]) -> Result:
    """Run on the rewards' event loop, which is the one that the judge lives on."""
    future = asyncio.run_coroutine_threadsafe(work, background_loop())
    try:
        return future.result()
    finally:
        future.cancel()
