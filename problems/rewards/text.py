"""The reward for free text: a judge's checks, rubric and comparison, and the rules that are settled without it."""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

from judge.letters import REVIEW
from judge.thinking import spoken
from judge.types import Judge, all_of
from problems.rewards import review
from problems.rewards.settings import Check, RewardSettings, rubric_in
from problems.rewards.typed import groups_in
from problems.verifiers.marking import final_texts, is_reference

FINISHED = "finished"  # The name of the gate against empty and cut-off replies
JUDGED_COLUMNS = "judge_reference", "judge_rubric"
MARKS = tuple("\"'`*_#\u201c\u2018")  # Of quotation and emphasis
SHORT_REPLY, DECORATED = 8, 0.25  # In words, and the share of its reward that it keeps if it opens with such a mark

Row = Mapping[str, Any]  # With "prompt" and those columns
Scores = list[float | None]


class TextRewards:
    """The judge must remember its answers, as each check asks for all of them anew."""

    def __init__(self, judge: Judge, settings: RewardSettings, has_tools: bool = False) -> None:
        self._judge, self._settings, self._has_tools = judge, settings, has_tools
        self._failures = review.Failures()
        self.compares = "comparison" in settings.judged_weights

    def functions(self) -> list[Callable[..., Any]]:
        """In the order of `settings.judged_weights`."""
        return list(map(self._function, self._settings.judged_weights))

    def gates(self) -> list[Callable[..., Any]]:
        return [self._function(check.name) for check in self._settings.asked if check.gate]

    async def totals(self, row: Row, replies: Sequence[str], order: str = "forward") -> list[float] | None:
        """The weighted mean of all that the judge pays for each of these replies. None if it failed on any."""
        weights = self._settings.judged_weights
        parts = await all_of(self._scores(part, row, replies, order) for part in weights)
        if any(None in scores for scores in parts):
            return None
        shares = [weight / sum(weights.values()) for weight in weights.values()]
        return [math.fsum(map(float.__mul__, shares, scores)) for scores in zip(*parts, strict=True)]

    def _function(self, part: str) -> Callable[..., Any]:
        async def function(**columns: Any) -> Scores:
            # Silence breaks no rule, and a reply that is cut off may not have reached its fault. Neither is shown, and
            # nor is a reply that a gate has ruled out compared with the others.
            whole = _whole(columns, self._has_tools)
            passed = columns.get("completion_passed", [True] * len(whole))
            texts = [text if passes else "" for text, passes in zip(whole, passed, strict=True)]

            def group(numbers: list[int]) -> Awaitable[Scores]:
                row = {key: columns[key][numbers[0]] for key in JUDGED_COLUMNS if key in columns}
                replies = [texts[number] for number in numbers]
                return self._scores(part, row | {"prompt": columns["prompts"][numbers[0]]}, replies)

            scores = [score for scores in await all_of(map(group, groups_in(columns))) for score in scores]
            if part == "comparison":
                scores = list(map(_corrected, scores, texts, columns["judge_reference"]))
            columns["log_metric"]("judge/failed", scores.count(None) / len(scores))
            return scores

        vars(function)["after_gates"], function.__name__ = part == "comparison", part
        return function

    async def _scores(self, part: str, row: Row, replies: Sequence[str], order: str = "forward") -> Scores:
        """One part of the reward. It is 0 for an empty reply, and None where the judge failed."""
        about = review.subject(row["prompt"], row["judge_reference"]) | {REVIEW: order}
        distinct, attempt = sorted(set(replies) - {""}), self._failures.attempt
        found: Mapping[str, float | None]
        if part == "comparison":
            found = await attempt(review.compare(self._judge, about, distinct, self._settings.compare)) or {}
        else:
            is_rubric = part == "rubric" and self._settings.rubric
            mark = partial(self._by_rubric, rubric_in(row["judge_rubric"])) if is_rubric else partial(self._check, part)
            marks = await all_of(attempt(mark(about, reply)) for reply in distinct)
            found = dict(zip(distinct, marks, strict=True))
        return [found.get(reply) if reply else 0.0 for reply in replies]

    async def _check(self, name: str, about: review.Subject, reply: str) -> float:
        return (await review.check(self._judge, about, reply, self._settings.asked))[name]

    async def _by_rubric(self, rubric: list[Check], about: review.Subject, reply: str) -> float:
        criteria = [criterion for criterion in rubric if criterion.weight]
        scores = await review.check(self._judge, about, reply, criteria)
        earned = math.fsum(abs(criterion.weight) * scores[criterion.name] for criterion in criteria)
        return earned / math.fsum(abs(criterion.weight) for criterion in criteria)


def _corrected(score: float | None, reply: str, reference: Any) -> float | None:
    """A comparison's score, with two faults of small judges put right."""
    if score is None or not reply:
        return score
    # Shown the reference, a judge still often prefers a near miss to the reference itself.
    if reference is not None and is_reference(reply, reference):
        return 1.0
    # It is all but blind to marks in front of a short answer, so with no cost a student drifts into them.
    return score * DECORATED if len(reply.split()) <= SHORT_REPLY and reply.startswith(MARKS) else score


def rules(word_limit: int | None) -> list[Callable[..., Any]]:
    """Gates that are graded, so that a group in which every reply is too long still teaches brevity."""

    def finished(**columns: Any) -> list[bool]:
        return list(map(bool, _whole(columns)))

    def max_words(**columns: Any) -> list[float]:
        counts = (len(spoken(text).split()) for text in final_texts(columns))
        return [count and min(1.0, (word_limit or 0) / count) for count in counts]  # Silence is no brevity.

    vars(finished)["graded"] = vars(max_words)["graded"] = True
    return [finished, max_words] if word_limit else [finished]


def _whole(columns: Mapping[str, Any], has_tools: bool = False) -> list[str]:
    """Each reply as the judge would read it, or nothing for one that was cut off."""
    replies = zip(columns["completions"], final_texts(columns), columns["completion_truncated"], strict=True)
    return ["" if cut else review.reply_text(completion, final, has_tools) for completion, final, cut in replies]
