"""Free text against the truth, by SQuAD's exact match and token F1, or where there is none, against other replies."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from evaluation.outcomes import Outcome, paired_interval
from evaluation.result import outcomes_of
from judge.types import Judge
from problems.label import ask_each
from problems.plain import right_replies
from problems.rewards.settings import RewardSettings
from problems.rewards.text import TextRewards

TIE = 0.02  # Scores from 0 to 1 that are nearer than this show no preference.
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\s\u3040-\u30ff\u3400-\u9fff]+")


def words_of(text: str) -> list[str]:
    """In lower case, without punctuation or English articles, unless those are all that there is."""
    text = unicodedata.normalize("NFKC", text).casefold()
    words = _WORD.findall("".join(char for char in text if unicodedata.category(char)[0] not in "PS"))
    return [word for word in words if word not in ("a", "an", "the")] or words or text.split()


def exact_match(reply: str, truth: Any) -> bool:
    return words_of(reply) in map(words_of, right_replies(truth))


def token_f1(reply: str, truth: Any) -> float:
    def against(answer: str) -> float:
        given, true = Counter(words_of(reply)), Counter(words_of(answer))
        return 2 * (given & true).total() / max(1, given.total() + true.total())

    return max(map(against, right_replies(truth)))


def lead(first: float, second: float) -> int:
    """1 if the first score is higher, -1 if the second is, and 0 for a tie."""
    return (first - second > TIE) - (second - first > TIE)


class Pair(NamedTuple):
    """A new reply against an old one. Each number is the new one's `lead`."""

    settled_by: str  # "same", "rule", "judge" or "failed"
    lead: int
    judged: int | None = None  # By the judge alone, if it read them


async def preferences(judge: TextRewards, olds: Sequence[Outcome], news: Sequence[Outcome]) -> list[Pair]:
    """As in training, the rules come first. The judge still reads a pair that the new reply wins by a rule.

    An untrained model seldom keeps the rules, so otherwise there would be no word on what its replies are worth.
    """

    async def settle(pair: tuple[Outcome, Outcome]) -> Pair:
        old, new = (outcome.reviewed for outcome in pair)
        by_rule = lead(new["keeps_rules"], old["keeps_rules"])
        if old["reply"] == new["reply"] and not by_rule:
            return Pair("same", 0)
        if not (new["keeps_rules"] and old["reply"]):
            return Pair("rule", by_rule)
        scores = await judge.totals(new, [new["reply"], old["reply"]])
        judged = lead(*scores) if scores else None
        return Pair("rule", by_rule, judged) if by_rule else Pair("judge" if scores else "failed", judged or 0, judged)

    return [found async for found in ask_each(settle, list(zip(olds, news, strict=True))) if isinstance(found, Pair)]


def preference(pairs: Sequence[Pair]) -> dict[str, Any]:
    """The share that the new reply `wins`, with a tie as a half, and the same of those that were `judged`."""

    def share(name: str, leads: Sequence[int]) -> dict[str, Any]:
        interval = [(1 + end) / 2 for end in paired_interval(leads)] if leads else None
        return {name: (1 + fmean(leads)) / 2 if leads else None, f"{name}_interval": interval, f"{name}_n": len(leads)}

    judged = share("judged", [pair.judged for pair in pairs if pair.judged is not None])
    counts = dict(Counter(pair.settled_by for pair in pairs))
    return {"settled_by": counts, **share("wins", [pair.lead for pair in pairs]), **judged}


async def compare_by_judge(judge: Judge, question: str | None, base: Any, runs: Sequence[Any]) -> list[dict[str, Any]]:
    """Each stored evaluation's `preference` over `base`."""
    rewards = TextRewards(judge, RewardSettings(compare=question or RewardSettings().compare, comparison=1))
    olds, by_id = outcomes_of(base), ({new.id: new for new in outcomes_of(run)} for run in runs)
    return [preference(await preferences(rewards, olds, [news[old.id] for old in olds])) for news in by_id]
