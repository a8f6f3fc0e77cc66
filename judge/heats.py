"""A choice with more options than a judge has letters for, put to it in heats and then a final."""

import math
from collections.abc import Awaitable, Callable

from judge.types import Probabilities, Question, all_of, likeliest

HEAT = 16  # Options. So many heats of so many hold the 255 that a choice may have.


async def in_heats(
    question: Question, letters: int, ask: Callable[[Question], Awaitable[Probabilities]]
) -> Probabilities:
    """An option keeps its odds against the winner of its heat, and the winners keep theirs from the final."""
    options = question.options()
    if len(options) <= letters:
        return await ask(question)

    async def among(keys: list[str]) -> Probabilities:
        return await in_heats(
            question.model_copy(update={"criteria": {key: options[key] for key in keys}}), letters, ask
        )

    count = math.ceil(len(options) / min(HEAT, letters))
    heats = await all_of(among(list(options)[start::count]) for start in range(count))
    winners = list(map(likeliest, heats))
    final = await among(winners)
    weights: Probabilities = {}
    for heat, winner in zip(heats, winners, strict=True):
        weights |= {key: final[winner] * p / heat[winner] for key, p in heat.items()}
    total = math.fsum(weights.values())
    return {key: weights[key] / total for key in options}
