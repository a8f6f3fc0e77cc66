"""Trying a judge on a few groups of a model's own replies, before any time goes into training on its word.

Each test makes pairs of replies in which one is known to be ahead, and counts how often the judge agrees:

    truth         The one that is nearer the label or reference is ahead.
    consistency   The one that the judge put ahead is, and it is asked again in other orders.
    relevance     A prompt's own reply is ahead of one that was written to another prompt.
"""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from evaluation.text import lead, token_f1
from judge.types import all_of
from problems.rewards.text import Row, TextRewards

FEW_GROUPS = 6  # With fewer, even a judge that is always right proves nothing.
CLEAR_GAP = 0.2  # In token F1, for a reply to be nearer the truth than another
USEFUL, NEARLY_ALWAYS = 0.6, 0.9  # Shares of agreement
# Standard errors above chance. An early pass needs more, as each look is another chance for luck.
SURE_EARLY, SURE_AT_LAST = 3.0, 2.4
DID = {
    "truth": "preferred the reply that is nearer the truth",
    "consistency": "agreed with itself when asked again",
    "relevance": "preferred a prompt's own reply to another prompt's",
}


@dataclass(frozen=True)
class Tried:
    row: Row
    replies: list[str]  # Distinct, and at least two
    truth: Any  # The label, or else the reference, if there is either


Votes = list[int] | None  # For each of a group's pairs, 1 if the judge agrees, -1 if not, 0 for a tie. None: no pair


async def trial(judge: TextRewards, groups: Sequence[Tried], has_label: bool, is_last: bool) -> dict[str, Any]:
    """Its `status` is "passed", "failed", or "unknown" for want of evidence. It stops at a test that is passed."""

    async def truth(group: Tried, _: Tried) -> Votes:
        overlaps = [token_f1(reply, group.truth) for reply in group.replies] if group.truth is not None else [0.0]
        if max(overlaps) - min(overlaps) < CLEAR_GAP:
            return None
        return _votes(await judge.totals(group.row, group.replies), overlaps, CLEAR_GAP)

    async def consistency(group: Tried, _: Tried) -> Votes:
        if judge.compares and len(group.replies) == 2:  # One comparison already takes both of their orders.
            return None
        first, again = await all_of(judge.totals(group.row, group.replies, order) for order in ("forward", "backward"))
        return _votes(again, first)

    async def relevance(group: Tried, other: Tried) -> Votes:
        foreign = next((reply for reply in other.replies if reply not in group.replies), None)
        if foreign is None or other.row["prompt"] == group.row["prompt"]:
            return None
        return _votes(await judge.totals(group.row, [group.replies[0], foreign]), [1.0, 0.0])

    tests: list[Callable[[Tried, Tried], Awaitable[Votes]]] = [truth, consistency, relevance]
    results, status = {}, "unknown"
    for test in tests:
        votes = [found for found in await all_of(map(test, groups, [*groups[-1:], *groups])) if found is not None]
        if len(votes) < FEW_GROUPS:
            if test is truth and has_label and not is_last:  # More groups may yet have a right reply.
                break
            continue
        results[test.__name__] = result = _result(votes)
        is_sure = result["z"] >= (SURE_AT_LAST if is_last else SURE_EARLY) and result["agreement"] >= USEFUL
        status = "passed" if is_sure or (is_last and result["agreement"] >= NEARLY_ALWAYS) else "failed"
        # A judge can be consistent about something useless. Where labels can show that, no other test will do.
        if status == "passed" or (test is truth and has_label):
            break
    return {"status": status, "groups": len(groups), "tests": results}


def _votes(scores: Sequence[float] | None, known: Sequence[float] | None, gap: float = 0.0) -> Votes:
    if scores is None or known is None:
        return None
    pairs = [(a, b) for a, b in combinations(range(len(scores)), 2) if abs(known[a] - known[b]) >= gap]
    return [lead(scores[a], scores[b]) * lead(known[a], known[b]) for a, b in pairs]


def _result(votes: Sequence[Sequence[int]]) -> dict[str, Any]:
    """A group's pairs share their luck, so `z` takes each group as one observation."""
    decided, margins = sum(abs(vote) for group in votes for vote in group), [sum(group) for group in votes]
    z = sum(margins) / (math.hypot(*margins) or 1)
    return {"pairs": decided, "agreement": (1 + sum(margins) / (decided or 1)) / 2, "z": z}


def trial_summary(found: dict[str, Any]) -> str:
    if found["status"] == "unknown":
        return "The judge could not be tried: it answered on too few groups with replies that differ."
    tests = {name: test for name, test in found["tests"].items() if test["pairs"]}
    said = [f"{DID[name]} in {test['agreement']:.0%} of {test['pairs']} pairs" for name, test in tests.items()]
    return f"On {found['groups']} groups of the model's replies, the judge {', and '.join(said) or 'scored all alike'}."
