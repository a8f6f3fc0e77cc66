"""Asking the judge about the student's replies, typed or free: checks on one, and a comparison of several.

The wording and layout were chosen by measurement (`benchmarks/wording.py`). A change to them empties every cache.
"""

import logging
import math
import random
import re
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any, TypeVar

from judge.letters import REVIEW, fenced
from judge.thinking import spoken
from judge.types import Choice, Crowded, Judge, JudgeError, Probabilities, all_of, as_text, key_of
from problems.rewards.settings import Check
from problems.verifiers.marking import Message, conversation, tool_calls

Answer = TypeVar("Answer")
Subject = dict[str, Any]  # What the judge is shown besides the replies

MAX_COMPARED = 23  # The fewest options that any judge here takes: T5 has letters up to W.
# Characters of replies in one comparison. A small local judge reads 512 tokens in all.
ROOM, LOCAL_ROOM = 24_000, 800
# The first character of a control token of a well-known family. A server could take that for the end of our message.
_CONTROL = re.compile(
    r"""<(?= [|\uff5c]\S                                  # <|im_end|>, and DeepSeek's with a wide bar
         | \w+\|>                                        # Gemma 4's <turn|>
         | /?(s|think|tool_call|tool_response)>
         | (bos|eos|(start|end)_of_\w+)> )               # Gemma's
      | \[(?= /?(INST|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS)] )  # Mistral's""",
    re.VERBOSE,
)

logger = logging.getLogger(__name__)


class Failures:
    """Gives the reason for the judge's first failure. A metric counts them all."""

    _told = False

    async def attempt(self, request: Awaitable[Answer]) -> Answer | None:
        try:
            return await request
        except JudgeError as error:
            if not self._told:
                self._told = True
                logger.warning("Warning: the judge failed, which judge/failed will count from now on: %s", error)
            return None


def subject(prompt: Any, reference: Any = None) -> Subject:
    shown = {REVIEW: "forward", "prompt": prompt_text(prompt)}
    return shown if reference is None else shown | {"reference": quotable(as_text(reference))}


def prompt_text(prompt: Any) -> str:
    turns = conversation(prompt, [])
    return quotable(as_text(turns[0].get("content"))) if len(turns) == 1 else _transcript(turns)


def request_text(prompt: Any) -> str:
    """For the judge to answer itself. With speakers' names in front, it would write one in front of its reply."""
    turns = conversation(prompt, [])
    if all(turn["role"] in ("system", "user") for turn in turns):
        return quotable("\n\n".join(as_text(turn.get("content")) for turn in turns))
    return f"{_transcript(turns)}\n\nWrite the assistant's next message, and nothing else."


def reply_text(completion: Any, final: str | None = None, has_tools: bool = False) -> str:
    """Without its thoughts, and empty if it ends by saying nothing. `final` is the last thing that it said.

    With tools it is every turn and result. So is a reply that calls none, or it could pass its text off as those.
    """
    turns = [{**turn, "content": _said(turn)} for turn in conversation([], completion)]
    if (last := turns[-1]).get("role", "assistant") == "assistant":
        last["content"] = last["content"] if final is None else spoken(final).strip()
        if not last["content"] and not tool_calls([last]):
            return ""
    return _transcript(turns) if has_tools or len(turns) > 1 or tool_calls(turns) else quotable(last["content"])


def _said(turn: Message) -> str:
    text = as_text(turn.get("content"))
    return spoken(text).strip() if turn.get("role", "assistant") == "assistant" else text


def _transcript(turns: Iterable[Message]) -> str:
    lines = []
    for turn in turns:
        speaker = "Tool result" if turn.get("role") == "tool" else str(turn.get("role", "assistant")).title()
        if (text := as_text(turn.get("content"))) or turn.get("role") == "tool":
            lines.append(f"{speaker}: {fenced(text)}")
        lines += [f"Tool call: {name}({as_text(arguments)})" for name, arguments in tool_calls([turn])]
    return quotable("\n".join(lines))


async def check(judge: Judge, about: Subject, reply: str, checks: Sequence[Check]) -> dict[str, float]:
    """By each check's name, a score from 0 to 1. They share one request."""
    verdict = await judge.ask({**about, "reply": reply}, {check.name: check.question for check in checks})
    return {check.name: _score(check, verdict.answers[check.name]) for check in checks}


def _score(check: Check, answer: Probabilities) -> float:
    """The judge's probability that the reply is as wanted, or for a gate, whether that is over a half."""
    if check.pays_by_level:
        score = math.fsum(p * int(level) for level, p in answer.items()) / (len(answer) - 1)
    elif check.question.type == "score":
        score = sum(p for level, p in answer.items() if abs(int(level) - int(check.expect)) <= check.tolerance)
    else:
        score = answer[key_of(check.expect)]
    # A penalty is pay for avoiding it. That ranks replies alike, and leaves 0 as the worst that silence can be given.
    score = 1 - score if check.weight < 0 else score
    return score > 0.5 if check.gate else score


async def compare(judge: Judge, about: Subject, replies: Iterable[str], question: str) -> dict[str, float]:
    """For each distinct reply, the judge's probability of choosing it in both orders, over the favourite's."""
    # The order depends on what the replies are and not on where they stood, so a replay asks the very same.
    distinct = sorted(set(replies))
    random.Random(as_text([about | {REVIEW: "forward"}, *distinct])).shuffle(distinct)
    if about[REVIEW] == "backward":  # The trial is asking again, and a mere reversal would repeat both requests.
        distinct[:2] = reversed(distinct[:2])
    room = LOCAL_ROOM if judge.name.startswith("local:") else ROOM
    needed = max(len(distinct) / MAX_COMPARED, sum(map(len, distinct)) / room)
    count = max(1, min(math.ceil(needed), len(distinct) // 2))  # Too many for one request are dealt into pools.

    async def chances(order: list[str]) -> dict[str, float]:
        named = {f"r{number}": reply for number, reply in enumerate(order, 1)}
        verdict = await judge.ask(about, {"best": Choice(instructions=question, criteria=dict(named))})
        return {reply: verdict.answers["best"][name] for name, reply in named.items()}

    async def ranked(pool: list[str]) -> dict[str, float]:
        if len(pool) < 2:
            return dict.fromkeys(pool, 1.0)
        try:
            forward, backward = await all_of(map(chances, (pool, pool[::-1])))  # A liking for either end cancels.
        except Crowded:  # A long prompt has left less room.
            return await in_pools(pool, 2)
        both = {reply: _chosen_twice(forward[reply], backward[reply]) for reply in pool}
        return {reply: chance / max(both.values()) for reply, chance in both.items()}

    async def in_pools(dealt: list[str], count: int) -> dict[str, float]:
        pools = await all_of(ranked(dealt[start::count]) for start in range(count))
        return {reply: score for pool in pools for reply, score in pool.items()}

    return await in_pools(distinct, count)


def _chosen_twice(forward: float, backward: float) -> float:
    """A judge that only votes may choose no reply twice. The trace of the sum then favours those that it chose once."""
    return forward * backward + 1e-4 * (forward + backward)


def quotable(text: str) -> str:
    """The text as it is, but for a space inside anything that spells a control token."""
    return _CONTROL.sub(r"\g<0> ", text)
