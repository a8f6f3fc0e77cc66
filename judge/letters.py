"""A question as a lettered list, so that one token's probabilities answer it.

A *review* is a request about a student's replies. Its state has the key `REVIEW`, and a model is shown it as plain
text, which a small one reads best. It is asked in one order, "forward" or "backward", which that key names.
"""

import math
import re
from collections.abc import Awaitable, Callable
from string import ascii_uppercase
from typing import Any, TypeGuard

from judge.types import Decision, JudgeError, Probabilities, Question, State, all_of, as_text, likeliest

PROMPT_VERSION = 1
REVIEW = "typed-grpo:review"  # A problem's state has a key for each column, and no table has this one.
LETTERS = ascii_uppercase
POOL_SIZE = 16  # So many pools of so many options hold the 255 that a choice may have.


def is_review(state: State) -> TypeGuard[dict[str, Any]]:
    return isinstance(state, dict) and state.get(REVIEW) in ("forward", "backward")


def is_comparison(state: State) -> TypeGuard[dict[str, Any]]:
    """Whether it is a review whose options are the replies."""
    return is_review(state) and "reply" not in state


def rotations(state: State, question: Question, orders: int, letters: int | None = len(LETTERS)) -> list[list[str]]:
    """Up to `orders` evenly spaced rotations of the options. With all of them, each option takes each place once."""
    keys = list(question.options())
    if letters and len(keys) > letters:
        advice = "Import with --keep or --wrong-options"
        raise JudgeError(f"this judge takes at most {letters} options, not {len(keys)}. {advice}")
    if is_review(state):
        return [keys if state[REVIEW] == "forward" else keys[::-1]]
    count = min(orders, len(keys))
    starts = (number * len(keys) // count for number in range(count))
    return [keys[start:] + keys[:start] for start in starts]


def lettered_prompt(state: State, question: Question, order: list[str]) -> str:
    lines = (f"{letter}. {option_text(state, question, key)}" for letter, key in zip(LETTERS, order, strict=False))
    options = "\n".join(lines)
    asked = f"{as_text(question.instructions)}\n{options}"
    if is_comparison(state) and "reference" in state:  # Ahead of the options, it makes a small judge choose worse.
        asked += f'\n\nThe reference answer is "{as_text(state["reference"])}".'
        state = {key: value for key, value in state.items() if key != "reference"}
    return f"{state_text(state)}\n\n{asked}\n\nAnswer with one letter."


def state_text(state: State) -> str:
    if not is_review(state):
        return as_text(state)
    context = [as_text(state[key]) for key in ("brief", "prompt") if key in state]
    quoted = [f"{key.title()}: {fenced(as_text(state[key]))}" for key in ("reference", "reply") if key in state]
    return "\n\n".join(context + quoted)


def fenced(text: str) -> str:
    """Several lines go between quotes that they do not hold, so that none can pass for a line of ours."""
    if len(text.splitlines()) < 2:
        return text
    fence = '"' * max([3, *(len(run) + 1 for run in re.findall('"+', text))])
    return f"{fence}\n{text}\n{fence}"


def option_text(state: State, question: Question, key: str) -> str:
    description = as_text(question.options()[key])
    if question.type == "score":
        return description or key
    if is_comparison(state):  # The replies' names mean nothing.
        return fenced(description)
    name = {"true": "Yes", "false": "No"}[key] if isinstance(question, Decision) else key
    return f"{name}: {description}" if description else name


def average(orders: list[list[str]], readings: list[list[float]]) -> Probabilities:
    """The mean over the orders, which takes out a liking for a place or a letter."""
    tables = [dict(zip(order, reading, strict=True)) for order, reading in zip(orders, readings, strict=True)]
    return {key: sum(table[key] for table in tables) / len(tables) for key in orders[0]}


async def ask_in_rounds(
    question: Question, letters: int, ask: Callable[[Question], Awaitable[Probabilities]]
) -> Probabilities:
    """A choice with more options than the judge has letters is asked in pools, and their winners in a final.

    An option keeps its odds against the winner of its pool, and the winners keep theirs from the final.
    """
    options = question.options()
    if len(options) <= letters:
        return await ask(question)

    async def among(keys: list[str]) -> Probabilities:
        narrowed = question.model_copy(update={"criteria": {key: options[key] for key in keys}})
        return await ask_in_rounds(narrowed, letters, ask)

    count = math.ceil(len(options) / min(POOL_SIZE, letters))
    pools = await all_of(among(list(options)[start::count]) for start in range(count))
    winners = list(map(likeliest, pools))
    final = await among(winners)
    weights: Probabilities = {}
    for pool, winner in zip(pools, winners, strict=True):
        weights |= {key: final[winner] * p / pool[winner] for key, p in pool.items()}
    total = math.fsum(weights.values())
    return {key: weights[key] / total for key in options}
