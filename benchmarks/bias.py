"""`python -m benchmarks.bias FOLDER CACHE` tries each way to correct flan-t5-base's bias, on even and uneven sets.

FOLDER holds banking77's train.csv. Only training rows are used.
"""

import asyncio
import random
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.banking77 import FOUR, read, skewed
from judge import Choice, JudgeSettings, open_judge
from judge.types import key_of
from launch.pipeline.correction import LEAST
from launch.settings import RECIPES
from problems import Problem, read_problems
from problems.label import FLOOR, probabilities_of_all
from problems.prepare import bias

CONTENT_FREE = ("N/A", "[MASK]", "...")  # After arXiv:2102.09690
# These played no part in choosing the thresholds of `bias.to_neighbours`.
FRESH = {"card_not_working": "broken", "verify_my_identity": "identity", "transfer_fee_charged": "fee"}


def problem_sets(folder: Path) -> dict[str, list[Problem]]:
    sets = {
        name: read_problems(RECIPES / f"{name}.jsonl")
        for name in ("quickstart/train", "blend/cancel.train", "blend/mood.train")
    }
    for name, intents in (("four intents", FOUR), ("three other intents", FRESH)):
        options = dict.fromkeys(sorted(intents.values()))
        question = Choice(instructions="What is this customer's message about?", criteria=options)
        sets[name] = [
            Problem(state=text, question=question, label=label) for text, label in read(folder / "train.csv", intents)
        ]
    return sets


def gains(rows: list, blank: np.ndarray) -> dict[str, float]:
    """In points of the judge's accuracy."""
    texts, logits, labels = (
        [row[0] for row in rows],
        np.array([row[1] for row in rows]),
        np.array([row[2] for row in rows]),
    )
    count, few = logits.shape[1], random.Random(0).sample(range(len(rows)), 20)
    enough = len(rows) >= LEAST["similar texts"]
    offsets = {
        "a content-free input": -blank,
        "equal shares": bias.to_shares(logits, np.full(count, 1 / count)),
        "the true shares": bias.to_shares(logits, np.bincount(labels, minlength=count).clip(1) / len(rows)),
        "20 labelled rows": bias.to_labels(logits[few], labels[few]),
        "similar texts": bias.to_neighbours(logits, texts) if enough else 0,
    }
    raw = (logits.argmax(1) == labels).mean()
    return {way: 100 * (((logits + offset).argmax(1) == labels).mean() - raw) for way, offset in offsets.items()}


async def main(folder: Path, cache: Path) -> None:
    judge, found = open_judge(JudgeSettings(spec="local:google/flan-t5-base", cache=cache)), defaultdict(list)
    for name, problems in problem_sets(folder).items():
        keys, blanks = (
            sorted(problems[0].question.options()),
            [Problem(state=s, question=problems[0].question) for s in CONTENT_FREE],
        )
        answers = await probabilities_of_all(judge, problems + blanks)
        chances = np.array([[answer[key] for key in keys] for answer in answers]) + FLOOR
        rows = [
            (p.state, np.log(chance), keys.index(key_of(p.label))) for p, chance in zip(problems, chances, strict=False)
        ]
        for common in (None, *range(len(keys))):
            by_way = gains(rows if common is None else skewed(rows, common), np.log(chances[len(rows) :].mean(0)))
            print(
                name,
                "as it is" if common is None else f"70% {keys[common]}",
                *(f"{gain:+.1f}" for gain in by_way.values()),
            )
            for way, gain in by_way.items():
                found["even" if common is None else "uneven", way].append(gain)
    for (kind, way), changes in found.items():
        print(f"{len(changes)} {kind} sets, {way}: mean {fmean(changes):+.1f}, worst {min(changes):+.1f}")
    await judge.close()


if __name__ == "__main__":
    asyncio.run(main(*map(Path, sys.argv[1:3])))
