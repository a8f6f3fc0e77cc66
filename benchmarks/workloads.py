"""What is timed. Every trainer gets these same prompts, reward and settings."""

import json
import random
import zlib
from dataclasses import dataclass
from pathlib import Path

from problems import read_problems, student_prompt

RECIPES = Path(__file__).parent.parent / "launch" / "recipes"
PROBLEMS = read_problems(RECIPES / "quickstart" / "train.jsonl")
SETTINGS = {"num_generations": 8, "beta": 0.04, "learning_rate": 1e-6, "shuffle_dataset": False, "seed": 0}


@dataclass(frozen=True)
class Workload:
    prompts: int
    prompt_tokens: int | None  # None: a recipe's problems as they are
    new_tokens: int
    taught: str | None = None  # What the model is first warmed up on


WORKLOADS = {
    "typed": Workload(4, None, 16, "format"),
    "long": Workload(2, 390, 16),
    "short": Workload(4, 90, 16),
    "free": Workload(2, 48, 128),
    "episode": Workload(2, None, 160, "calls"),
}


def rows(workload: Workload, tokenizer, count: int) -> list[dict]:
    rng = random.Random(0)
    if workload.taught == "format":
        return [{"prompt": student_prompt(problem)} for problem in rng.choices(PROBLEMS, k=count)]
    if workload.taught == "calls":
        return rng.choices(requests("train.jsonl"), k=count)
    # Plain text with no common opening, cut in mid-sentence so that completions run on and differ.
    texts = (" ".join(str(problem.state) for problem in rng.sample(PROBLEMS, 100)) for _ in range(count))
    cut = (tokenizer(text, add_special_tokens=False)["input_ids"][: workload.prompt_tokens] for text in texts)
    return [{"prompt": tokenizer.decode(ids)} for ids in cut]


def requests(name: str) -> list[dict]:
    """Those of the recipe `refunds`, with any demonstrations that have three turns."""
    found = []
    for row in map(json.loads, (RECIPES / "refunds" / name).read_text().splitlines()):
        shown = {"completion": [turns for turns in row["completion"] if len(turns) == 5]} if "completion" in row else {}
        found.append({"prompt": [{"role": "user", "content": row["prompt"]}], **shown})
    return found


def look_up(order: int) -> str:
    """Get an order's size.

    Args:
        order: Its number.
    """
    return "large" if order % 2 else "small"


def refund(order: int) -> str:
    """Refund an order.

    Args:
        order: Its number.
    """
    return "Refunded"


def escalate(order: int) -> str:
    """Pass an order to a manager.

    Args:
        order: Its number.
    """
    return "Escalated"


def tools(workload: Workload) -> list:
    return [look_up, refund, escalate] if workload.taught == "calls" else []


def checksum(completion_ids: list[list[int]], **_) -> list[float]:
    """A reward that costs nothing, and differs whenever completions do."""
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]
