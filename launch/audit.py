"""`grpo judge audit`: a judge's second opinion on the replies that a verifier rejected in a run."""

import asyncio
import json
import random
from argparse import Namespace
from contextlib import suppress
from typing import Any

from evaluation.heldout import rate
from evaluation.summary import audit_summary
from grpo import logs
from grpo.errors import SetupError
from judge.settings import JudgeSettings
from judge.specs import open_judge
from judge.types import Decision, JudgeError, JudgeUnusable, all_of
from launch.settings import settings_from_flags
from problems.checks import about_reply, reply_state
from problems.record import listing

RIGHT = about_reply(Decision(instructions="Is it a right response to `prompt`, and in agreement with any `reference`?"))


def run_audit(args: Namespace) -> None:
    flags = {"spec": args.judge, "url": args.url, "cache": args.cache}
    settings, path = settings_from_flags(JudgeSettings, flags, args.set), args.run_folder / "completions.jsonl"
    if not path.is_file():
        raise SetupError(f"there is no {path}. Give the folder of a run that had train.log_completions on.")
    names, rejected = set[str](), dict[str, dict[str, Any]]()
    for record, _ in logs.read_until(path, 2**63):
        names.update(key.removeprefix("rejected/") for key in record["columns"] if key.startswith("rejected/"))
        if (note := record["columns"].get(f"rejected/{args.verifier}")) and note["score"] is not None:
            state = reply_state(record["prompt"], record["completion"], note["reference"])
            rejected[json.dumps(state)] = {"state": state, "reason": note["reason"]}
    if not rejected:
        raise SetupError(
            f"no reply was rejected by {args.verifier!r}. The run's verifiers: {listing(sorted(names)) or 'none'}"
        )
    drawn = random.Random(0).sample(list(rejected.values()), min(args.sample, len(rejected)))
    verdicts = asyncio.run(_ask(settings, [row["state"] for row in drawn]))
    if not (answered := [verdict for verdict in verdicts if verdict is not None]):
        raise JudgeUnusable("the judge answered none of the questions")
    disputed = [row for row, verdict in zip(drawn, verdicts, strict=True) if verdict]
    found = {"rejected": len(rejected), **rate("disputed", answered), "disputes": disputed}
    print(json.dumps(found) if args.json else audit_summary(found))


async def _ask(settings: JudgeSettings, states: list[Any]) -> list[bool | None]:
    async def right(state: Any) -> bool | None:
        with suppress(JudgeError):
            return (await judge.ask(state, {"right": RIGHT})).answers["right"]["true"] > 0.5
        return None

    judge = open_judge(settings)
    try:
        return await all_of(map(right, states))
    finally:
        await judge.close()
