"""What does each way of crossing problems add, on questions that training never asked?

    python -m benchmarks.questions questions/train.jsonl --ways all plain

The file is the one that docs/figures.md names. Six of its questions are held out, and each way takes the same number
of steps on the others.
"""

import argparse
import random
import sys
import time
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from unittest.mock import patch

from benchmarks.opposites import differing, says_yes
from grpo import Config, Trainer
from judge.types import likeliest
from launch.student.model import answer_probabilities
from problems import read_problems
from problems.prepare import cross
from problems.prepare.split import state_key
from problems.prompt import PromptFormat, reply_text

# Each with its opposite, if it is a decision
HELD_OUT = {
    "Which service is wanted?": None,
    "Which subject is this exam question from?": None,
    "Which kind of group is this about?": None,
    "Is the buyer unhappy?": "Is the buyer satisfied?",
    "Is this an insult?": "Is this respectful?",
    "Are the two sentences about the same thing?": "Are the two sentences about different things?",
}
ROWS = 80  # Of each


def crossed_with(names=None, **mix):
    def make(problems, seed, held_out):
        mixes = {"FIRST": cross.FIRST._replace(**mix), "LATER": cross.LATER._replace(**mix)}
        with patch.multiple(cross, **mixes, **names or {}):
            return cross.crossed(problems, seed, held_out)

    return make


def one_wording(_, is_negated):
    return "Is this not about {}?" if is_negated else "Is this about {}?"


# How its problems are made, and the version of its prompt
WAYS = {
    "all": (cross.crossed, 3),
    "plain": (lambda problems, *_: problems, 2),
    "question-first": (cross.crossed, 2),
    "no-own-words": (crossed_with(own_word=0), 3),
    "no-hidden-words": (crossed_with(hidden=0), 3),
    "one-wording": (crossed_with({"some_wording": one_wording}), 3),
    "no-typical-words": (crossed_with(typical_words=0), 3),
    "no-recast-options": (crossed_with(as_decisions=False), 3),
    "no-negation": (crossed_with(negated=0), 3),
    "fixed-options": (crossed_with({"DROPPED": 0, "BORROWED": 0, "RENAMED": 0}), 3),
}


def split(problems):
    problems = random.Random(0).sample(problems, len(problems))
    held_out = {asked: [p for p in problems if p.question.instructions == asked][:ROWS] for asked in HELD_OUT}
    texts = {state_key(problem) for rows in held_out.values() for problem in rows}
    return [p for p in problems if p.question.instructions not in HELD_OUT and state_key(p) not in texts], held_out


def scores(policy, prompt_format, held_out):
    """The accuracy on each question, their mean, and how often a decision's opposite gets the opposite answer."""
    answers, found, flips = partial(answer_probabilities, policy, prompt_format), {}, []
    for asked, rows in held_out.items():
        given = [row.question.value(likeliest(p)) for row, p in zip(rows, answers(rows), strict=True)]
        found[asked] = 1 - differing(given, [row.label for row in rows])
        if opposite := HELD_OUT[asked]:
            flips.append(differing(given, says_yes(answers, rows, opposite)))
    return [*found.values(), fmean(found.values()), *flips]


def imitation(completions, **_):
    return [1.0] * len(completions)


def train(problems, prompt_format, args, report):
    rows = [{"prompt": prompt_format.prompt(p), "candidates": [reply_text(p.question, p.label)]} for p in problems]
    steps = args.steps

    def on_step(trainer, metrics):
        if metrics["step"] == steps or metrics["step"] % args.every == 0:
            report(trainer.policy, metrics["step"])

    with TemporaryDirectory() as folder:
        plan = {"max_steps": steps, "prompts_per_step": args.batch, "warmup_steps": min(steps // 12, 30)}
        plan |= {"learning_rate": args.rate, "cpu_bf16": True, "shuffle_dataset": False, "save_steps": steps}
        plan |= {"freeze_embeddings": True, "token_budget": 4096}
        config = Config(model=args.model, output_dir=folder, objective="exact", seed=args.seed, **plan)
        Trainer(config, rows, [imitation], on_step=on_step).train()


def measure(way, texts, held_out, args):
    make, version = WAYS[way]
    prompt_format, start = PromptFormat(version), time.perf_counter()

    def report(policy, step):
        figures = " | ".join(f"{score:.0%}" for score in scores(policy, prompt_format, held_out))
        print(f"| {way} | {step} | {(time.perf_counter() - start) / 60:.1f} | {figures} |", flush=True)

    train(make(texts, args.seed, [row for rows in held_out.values() for row in rows]), prompt_format, args, report)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--rate", type=float, default=2e-4)
    parser.add_argument("--every", type=int, default=sys.maxsize, help="steps between scores")
    parser.add_argument("--seed", type=int, default=42)
    args = parser.parse_args()
    texts, held_out = split(read_problems(args.problems))
    opposites = [f"Opposite: {opposite}" for opposite in HELD_OUT.values() if opposite]
    print("| Way | Steps | Minutes |", " | ".join([*HELD_OUT, "Mean", *opposites]), "|")
    for way in args.ways:
        measure(way, texts, held_out, args)
