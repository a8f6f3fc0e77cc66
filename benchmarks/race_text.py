"""`python -m benchmarks.race_text TRAIN TEST` times how soon GRPO alone teaches short answers, ours and TRL's.

The tables have the columns passage, question and answer. Each trainer has the plan that `grpo train` makes, and its own
judge with an empty cache. The clock runs from the first step, judging included, and stops while TEST is scored.
"""

import argparse
import tempfile
from contextlib import suppress
from itertools import count

from benchmarks.clock import CUDA, Finished
from benchmarks.race import TRL, Referee, ours, outcome
from benchmarks.step import elsewhere
from launch.pipeline.start import prepare
from launch.settings.load import load_settings

TASK = {
    "problems.prompt": "{passage}\n\n{question}\nAnswer in a few words.",
    "judge.spec": "local:google/flan-t5-base",
    "reward.compare": "Which reply answers the question best?",
    "free_text.label": "answer",
    "free_text.max_words": 4,
    "free_text.warm_up": False,
    "train.max_completion_length": 12,
}
MICRO_BATCH = 8


def trl_grpo(run, referee, rate) -> None:
    """TRL has no gates or shared rewards. So it is paid our advantages, and its centring leaves them as they are."""
    import datasets
    import trl

    from grpo.objectives import objective_for
    from grpo.objectives.custom import Hooks
    from grpo.records import Group, samples_of
    from grpo_kernels.linear import HAS_BF16

    (task,), config = run.tasks, run.config
    given, size = task.for_trainer(), config.num_generations
    rows, rewards, objective = given.train_dataset, task.rewards_of(given), objective_for(config, Hooks())

    def advantages(completion_ids, number, **_):
        groups = []
        for start, index in zip(count(0, size), number[::size]):
            row, prompt = rows[index], rows[index]["prompt"]
            prompt_ids = run.text.encode(prompt)
            samples = [task.decoder.sample_of(prompt, prompt_ids, ids) for ids in completion_ids[start : start + size]]
            groups.append(Group(index, prompt, samples, row=row))
        return [sample.advantage for sample in samples_of(objective.advantages(rewards.score(groups)))]

    same = "num_generations", "max_completion_length", "max_steps", "warmup_steps", "seed"
    settings = TRL | {key: getattr(config, key) for key in same} | {"bf16": CUDA or (config.cpu_bf16 and HAS_BF16)}
    settings |= {"per_device_train_batch_size": MICRO_BATCH, "learning_rate": rate, "scale_rewards": "none"}
    settings["gradient_accumulation_steps"] = config.prompts_per_step * size // MICRO_BATCH
    data = datasets.Dataset.from_list([{"prompt": row["prompt"], "number": number} for number, row in enumerate(rows)])
    arguments = trl.GRPOConfig(config.output_dir, **settings)
    trl.GRPOTrainer(config.model, advantages, arguments, data, callbacks=[referee.callback()]).train()


CONTENDERS = {"ours": ours, "trl": trl_grpo}


def race(name: str, args: argparse.Namespace) -> tuple[float | None, float]:
    from launch.pipeline.resources import opened

    with tempfile.TemporaryDirectory() as folder:
        overrides = TASK | {"problems.eval": args.test, "train.seed": args.seed}
        settings, data, _ = prepare(load_settings(args.train, overrides, folder))
        with opened(settings, data) as run, suppress(Finished):
            referee = Referee(run, args.every, args.goal, 0, 60 * args.minutes)
            CONTENDERS[name](run, referee, run.config.learning_rate)
    return referee.result, referee.best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--goal", type=float, default=0.35, help="the token F1 to reach")
    parser.add_argument("--every", type=int, default=4, metavar="STEPS", help="how often TEST is scored")
    parser.add_argument("--minutes", type=float, default=30, help="after which a trainer has not arrived")
    parser.add_argument("--seed", type=int, default=42)
    args = parser.parse_args()
    for name in args.only:
        print(f"{name}: {outcome(*elsewhere(race, name, args))}", flush=True)


if __name__ == "__main__":
    main()
