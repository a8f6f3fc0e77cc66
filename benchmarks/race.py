"""`python -m benchmarks.race` times how soon each trainer's student is as accurate as its judge, on the quickstart.

All start from the same model and prompt. The clock runs from the first step, and stops while the held-out problems are
scored. The judge is timed once on all training problems, and each trainer is charged for those that it has drawn.
"""

import argparse
import asyncio
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from benchmarks.clock import CUDA, Finished
from benchmarks.step import elsewhere
from judge import open_judge
from launch.prepare.checks import load_data
from launch.settings.load import load_settings
from problems.label import answers_to_all
from problems.prompt import reply_text

TRL = {"activation_checkpointing": False, "bf16": CUDA, "use_cpu": not CUDA, "save_strategy": "no", "report_to": "none"}
TRL |= {"disable_tqdm": True, "logging_strategy": "no", "warmup_steps": 5}


class Referee:
    def __init__(self, run, every: int, goal: float, judge_seconds: float, limit: float) -> None:
        self.run, self.every, self.goal, self.judge_seconds, self.limit = run, every, goal, judge_seconds, limit
        self.policy, self.seconds, self.best, self.result = run.load_policy(), 0.0, 0.0, None

    def start(self) -> None:
        self.since = time.perf_counter()

    def step_ended(self, step: int, model) -> None:
        from launch.pipeline.heldout import examine

        self.seconds += time.perf_counter() - self.since
        (task,) = self.run.tasks
        judging = self.judge_seconds * min(step * task.config.prompts_per_step, len(task.data.train))
        total = self.seconds + judging
        if step % self.every == 0 or total >= self.limit:
            self.policy.model.load_state_dict(model.state_dict())
            outcomes = examine(task, self.policy, task.data.held_out, [None] * len(task.data.held_out))
            score = fmean(each.answer == each.label if each.f1 is None else each.f1 for each in outcomes)
            self.best = max(self.best, score)
            print(f"  step {step}: {score:.1%} after {total:.0f} s", flush=True)
            self.result = total if score >= self.goal else None
            if self.result or total >= self.limit:
                raise Finished
        self.start()

    def callback(self):
        from transformers import TrainerCallback

        referee = self

        class Callback(TrainerCallback):
            def on_train_begin(self, *_, **__):
                referee.start()

            def on_step_end(self, _, state, *__, model, **___):
                referee.step_ended(state.global_step, model)

        return Callback()


def ours(run, referee, rate) -> None:
    from grpo import Trainer

    task = run.tasks[0].for_trainer()
    config = replace(run.config, learning_rate=rate, **task.settings)

    def on_step(trainer, metrics):
        referee.step_ended(metrics["step"], trainer.model)

    trainer = Trainer(config, task.train_dataset, task.reward_funcs, gates=task.gates, on_step=on_step)
    referee.start()
    trainer.train()


def trl_sft(run, referee, rate) -> None:
    import datasets
    import trl

    from launch.pipeline.heldout import teacher_answers

    (task,), config, rows = run.tasks, run.config, []
    for problem, answer in zip(
        task.data.train, teacher_answers(task, task.data.train, run.processes, "training"), strict=True
    ):
        reply = {"role": "assistant", "content": reply_text(problem.question, answer)}
        rows.append({"prompt": task.prompt_format.prompt(problem), "completion": [reply]})
    sizes = {"max_steps": config.max_steps, "per_device_train_batch_size": config.prompts_per_step}
    args = trl.SFTConfig(config.output_dir, learning_rate=rate, seed=config.seed, **sizes, **TRL)
    trl.SFTTrainer(
        config.model, args, train_dataset=datasets.Dataset.from_list(rows), callbacks=[referee.callback()]
    ).train()


def trl_grpo(run, referee, rate) -> None:
    """On the sampled recipe's reward. It gets that recipe's warm-up on the format for nothing."""
    import datasets
    import trl

    from grpo import Trainer
    from launch.pipeline.resources import wait
    from problems.prompt import format_rows

    (task,), config, size = run.tasks, run.config, 8
    rows, formats = list(map(task.row, task.data.train)), format_rows(task.data.train, config.seed, task.prompt_format)
    warming = Trainer(replace(config, objective="grpo"), rows, task.sampled.reward_funcs, sft_dataset=formats)
    warming.warm_up()
    warming.save_model(warm := f"{config.output_dir}/warm")
    del warming

    def reward(completion_ids, **columns):
        columns["completion_group"] = [number // size for number in range(len(completion_ids))]
        columns["completion_truncated"] = [ids[-1] not in run.text.all_stop_ids for ids in completion_ids]
        parts = [wait(function(**columns)) for function in task.sampled.reward_funcs]
        return [
            sum(w * score for w, score in zip(task.sampled.settings["reward_weights"], scores, strict=True))
            for scores in zip(*parts, strict=True)
        ]

    sizes = {
        "num_generations": size,
        "per_device_train_batch_size": size,
        "max_completion_length": config.max_completion_length,
    }
    sizes |= {"gradient_accumulation_steps": config.prompts_per_step, "max_steps": 1000, "scale_rewards": "none"}
    args = trl.GRPOConfig(config.output_dir, learning_rate=rate, seed=config.seed, **sizes, **TRL)
    trl.GRPOTrainer(warm, reward, args, datasets.Dataset.from_list(rows), callbacks=[referee.callback()]).train()


# With each one's learning rate, and steps between scorings
CONTENDERS = {"ours": (ours, 1e-4, 5), "sft": (trl_sft, 1e-4, 5), "grpo": (trl_grpo, 5e-5, 10)}


def race(name: str, overrides: list[str], folder: Path, *terms: float) -> tuple[float | None, float]:
    from launch.pipeline.resources import opened

    settings, (contender, rate, every) = load_settings("quickstart", overrides, folder), CONTENDERS[name]
    with opened(settings, load_data(settings)) as run, suppress(Finished):
        referee = Referee(run, every, *terms)
        contender(run, referee, rate)
    return referee.result, referee.best


def outcome(seconds: float | None, best: float) -> str:
    return f"arrived after {seconds / 60:.1f} minutes" if seconds else f"did not arrive; at best {best:.0%}"


async def measure_judge(overrides: list[str]) -> tuple[float, float]:
    """Its accuracy, and its seconds for a problem."""
    settings = load_settings("quickstart", overrides)
    data, judge = load_data(settings), open_judge(settings.judge)
    held_out, train = data.pooled("held_out"), data.pooled("train")
    answers, start = await answers_to_all(judge, held_out), time.perf_counter()
    await answers_to_all(judge, train)
    seconds = (time.perf_counter() - start) / len(train)
    await judge.close()
    return fmean(answer == problem.label for answer, problem in zip(answers, held_out, strict=True)), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--minutes", type=float, default=30, help="after which a trainer has not arrived")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of the quickstart")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        overrides = [*args.set, f"judge.cache={folder}/judge.jsonl"]
        goal, seconds = asyncio.run(measure_judge(overrides))
        print(f"The judge gets {goal:.0%}, in {seconds:.2f} s a problem.", flush=True)
        for name in args.only:
            found = elsewhere(race, name, overrides, Path(folder, name), goal, seconds, 60 * args.minutes)
            print(f"{name}: {outcome(*found)}", flush=True)


if __name__ == "__main__":
    main()
