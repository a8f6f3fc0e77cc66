"""A judge's second opinion on the replies that a verifier rejected in a run."""

import json
import random
from collections.abc import Iterable
from typing import Any

from evaluation.outcomes import rate
from judge.types import Decision, Judge, JudgeUnusable
from problems.label import ask_each
from problems.record import ProblemError, listing
from problems.rewards.checks import about_reply, reply_state

RIGHT = about_reply(Decision(instructions="Is it a right response to `prompt`, and in agreement with any `reference`?"))


async def audit(judge: Judge, completions: Iterable[dict[str, Any]], verifier: str, sample: int) -> dict[str, Any]:
    names, rejected = set[str](), dict[str, dict[str, Any]]()
    for record in completions:
        names.update(key.removeprefix("rejected/") for key in record["columns"] if key.startswith("rejected/"))
        note = record["columns"].get(f"rejected/{verifier}")
        if note and note["score"] is not None:
            state = reply_state(record["prompt"], record["completion"], note["reference"])
            rejected[json.dumps(state)] = {"state": state, "reason": note["reason"]}
    if not rejected:
        known = listing(sorted(names)) or "none"
        raise ProblemError(f"no reply was rejected by {verifier!r}. The run's verifiers: {known}")

    async def is_right(row: dict[str, Any]) -> bool:
        return (await judge.ask(row["state"], {"right": RIGHT})).answers["right"]["true"] > 0.5

    drawn = random.Random(0).sample(list(rejected.values()), min(sample, len(rejected)))
    verdicts = [verdict async for verdict in ask_each(is_right, drawn)]
    answered = [verdict for verdict in verdicts if isinstance(verdict, bool)]
    if not answered:
        raise JudgeUnusable("the judge answered none of the questions")
    disputed = [row for row, verdict in zip(drawn, verdicts, strict=True) if verdict is True]
    return {"rejected": len(rejected), **rate("disputed", answered), "disputes": disputed}
