"""What does each way of crossing problems add, on questions that training never asked?

    python -m benchmarks.questions questions/train.jsonl --ways all plain

The file is the one that docs/figures.md names. Six of its questions are held out, and each way takes the same number
of steps on the others. The ways are matched in time, roughly, and not in how many texts they read.
"""

import argparse
import random
import sys
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from unittest.mock import patch

from benchmarks.opposites import differing, says_yes
from grpo import Config, Trainer
from judge.settings import JudgeSettings
from judge.types import finish, likeliest
from launch.prepare import plan
from launch.student import open_judge
from launch.student.model import answer_probabilities
from problems import read_problems
from problems.label import answers_to_all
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
JUDGE = JudgeSettings(spec="local:google/flan-t5-base", orders=2, cpu_bf16=True)


@dataclass(frozen=True)
class Way:
    batch: int = 32  # Half that where texts are hardly shared, so that a step takes about as long
    prompt_version: int = 3
    is_crossed: bool = True
    mix: dict = field(default_factory=dict)  # Changes to `cross.Mix`
    constants: dict = field(default_factory=dict)  # And to the rest of `cross`
    is_judged: bool = False


WAYS = {
    "all": Way(),
    "plain": Way(batch=16, prompt_version=2, is_crossed=False),
    "no-words": Way(batch=16, mix={"own_word": 0, "typical_words": 0}),
    "no-recast-options": Way(mix={"as_decisions": False}),
    "fixed-options": Way(constants={"DROPPED": 0, "BORROWED": 0, "RENAMED": 0}),
    "question-first": Way(batch=16, prompt_version=2),
    "judged": Way(is_judged=True),
}


def problems_of(way, texts, held_out, count, seed):
    """The first `count`. Their easy start is as large a share of them as in a whole run."""
    if not way.is_crossed:
        return texts[:count]
    mixes = {"EASY": cross.EASY._replace(**way.mix), "LATER": cross.LATER._replace(**way.mix)}
    with patch.multiple(cross, **mixes, **way.constants):
        problems = cross.crossed(texts, seed, held_out, count)[:count]
    return judged(problems, {text.question.instructions for text in texts}) if way.is_judged else problems


def judged(problems, own_questions):
    """With the judge's answers to the questions that crossing added."""
    added = [problem for problem in problems if problem.question.instructions not in own_questions]
    answers = finish(answers_to_all(open_judge(JUDGE), added))
    labels = {problem.id: answer for problem, answer in zip(added, answers, strict=True) if answer is not None}
    changed = fmean(labels.get(problem.id, problem.label) != problem.label for problem in added)
    print(f"The judge changes {changed:.0%} of {len(added)} labels.", file=sys.stderr)
    return [problem.model_copy(update={"label": labels.get(problem.id, problem.label)}) for problem in problems]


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


def trained(problems, prompt_format, batch, args):
    rows = [{"prompt": prompt_format.prompt(p), "candidates": [reply_text(p.question, p.label)]} for p in problems]
    schedule = {"max_steps": args.steps, "warmup_steps": args.steps // 12, "learning_rate": plan.CROSSED.sizes[-1].rate}
    settings = {"objective": "exact", "prompts_per_step": batch, "cpu_bf16": True, "save_steps": args.steps}
    with TemporaryDirectory() as folder:
        config = Config(
            model=args.model, output_dir=folder, seed=args.seed, **schedule, **settings, **plan.WHEN_CROSSED
        )
        trainer = Trainer(config, rows, [imitation])
        trainer.train()
    return trainer.policy


def measure(name, texts, held_out, args):
    way, start = WAYS[name], time.perf_counter()
    prompt_format, scored = PromptFormat(way.prompt_version), [row for rows in held_out.values() for row in rows]
    problems = problems_of(way, texts, scored, args.steps * way.batch, args.seed)
    policy = trained(problems, prompt_format, way.batch, args)
    minutes = (time.perf_counter() - start) / 60
    figures = " | ".join(f"{score:.0%}" for score in scores(policy, prompt_format, held_out))
    print(f"| {name} | {len(problems)} | {minutes:.1f} | {figures} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--model", default=plan.STUDENT_OF_MANY)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seed", type=int, default=42)
    args = parser.parse_args()
    texts, held_out = split(read_problems(args.problems))
    opposites = [f"Opposite: {opposite}" for opposite in HELD_OUT.values() if opposite]
    print("| Way | Problems | Minutes |", " | ".join([*HELD_OUT, "Mean", *opposites]), "|")
    for name in args.ways:
        measure(name, texts, held_out, args)
