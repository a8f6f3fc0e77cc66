"""Free text against the truth, by SQuAD's exact match and token F1, or where there is none, against other replies."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from evaluation.outcomes import Outcome, paired_interval
from evaluation.result import outcomes_of
from judge.types import Judge, as_text
from problems.label import ask_each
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
    return words_of(reply) in map(words_of, _accepted(truth))


def token_f1(reply: str, truth: Any) -> float:
    def against(answer: str) -> float:
        given, true = Counter(words_of(reply)), Counter(words_of(answer))
        return 2 * (given & true).total() / max(1, given.total() + true.total())

    return max(map(against, _accepted(truth)))


def _accepted(truth: Any) -> list[str]:
    return list(map(as_text, truth if isinstance(truth, list) else [truth]))


def lead(first: float, second: float) -> int:
    """1 if the first score is higher, -1 if the second is, and 0 for a tie."""
    return (first - second > TIE) - (second - first > TIE)


async def preferences(judge: TextRewards, olds: Sequence[Outcome], news: Sequence[Outcome]) -> list[tuple[str, int]]:
    """For each pair, what settled it, and the new reply's `lead`. As in training, the rules come first."""

    async def settle(pair: tuple[Outcome, Outcome]) -> tuple[str, int]:
        old, new = pair
        if old.reviewed and new.reviewed and old.reviewed["reply"] == new.reviewed["reply"]:
            return "same", 0
        if not (old.reviewed and new.reviewed):
            return "rule", lead(bool(new.reviewed), bool(old.reviewed))
        scores = await judge.totals(new.reviewed, [new.reviewed["reply"], old.reviewed["reply"]])
        return ("judge", lead(*scores)) if scores else ("failed", 0)

    return [found async for found in ask_each(settle, list(zip(olds, news, strict=True))) if isinstance(found, tuple)]


def preference(settled: Sequence[tuple[str, int]]) -> dict[str, Any]:
    """The share of pairs that the new reply wins, with a tie as a half: overall, and of those that the judge read."""

    def share(name: str, leads: Sequence[int]) -> dict[str, Any]:
        if not leads:
            return {name: None, f"{name}_interval": None}
        return {name: (1 + fmean(leads)) / 2, f"{name}_interval": [(1 + end) / 2 for end in paired_interval(leads)]}

    counts = {by: sum(by == cause for cause, _ in settled) for by in ("same", "rule", "judge", "failed")}
    wins = share("wins", [ahead for _, ahead in settled]) | share("judged", [n for by, n in settled if by == "judge"])
    return {"n": len(settled), "settled_by": counts, **wins}


async def compare_by_judge(judge: Judge, question: str, base: Any, runs: Sequence[Any]) -> list[dict[str, Any]]:
    """Each stored evaluation's `preference` over `base`. It closes the judge."""
    rewards, olds = TextRewards(judge, RewardSettings(compare=question, comparison=1)), outcomes_of(base)
    try:
        by_id = ({new.id: new for new in outcomes_of(run)} for run in runs)
        return [preference(await preferences(rewards, olds, [news[old.id] for old in olds])) for news in by_id]
    finally:
        await judge.close()
