"""What is timed. Both trainers get these same prompts, reward and settings."""

import random
import zlib
from dataclasses import dataclass

from launch.settings.recipes import RECIPES
from problems import read_problems, student_prompt

PROBLEMS = read_problems(RECIPES / "quickstart" / "train.jsonl")
SETTINGS = {"num_generations": 8, "beta": 0.04, "learning_rate": 1e-6, "shuffle_dataset": False, "seed": 0}


@dataclass(frozen=True)
class Workload:
    prompts: int
    prompt_tokens: int | None  # None: the quickstart's problems as they are
    new_tokens: int


WORKLOADS = {
    "typed": Workload(4, None, 16),
    "long": Workload(2, 390, 16),
    "short": Workload(4, 90, 16),
    "free": Workload(2, 48, 128),
}


def rows(workload: Workload, tokenizer, count: int) -> list[dict]:
    rng = random.Random(0)
    if workload.prompt_tokens is None:
        return [{"prompt": student_prompt(problem)} for problem in rng.choices(PROBLEMS, k=count)]
    # Plain text with no common opening, cut in mid-sentence so that completions run on and differ.
    texts = (" ".join(str(problem.state) for problem in rng.sample(PROBLEMS, 100)) for _ in range(count))
    cut = (tokenizer(text, add_special_tokens=False)["input_ids"][: workload.prompt_tokens] for text in texts)
    return [{"prompt": tokenizer.decode(ids)} for ids in cut]


def checksum(completion_ids: list[list[int]], **_) -> list[float]:
    """A reward that costs nothing, and differs whenever completions do."""
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]
