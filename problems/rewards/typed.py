"""The reward for typed problems, as one function by TRL's convention for each of its parts."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from judge import Decision, Judge, JudgeError, JudgeUnusable, Question
from judge.types import Probabilities, Value, all_of, as_text, key_of, likeliest
from problems.label import Teacher
from problems.parse import FAILURES, Reply, parse_reply
from problems.record import Problem
from problems.rewards import review
from problems.rewards.settings import Check, RewardSettings
from problems.verifiers.marking import final_texts, tool_calls

NEVER = 1e-12  # Stands for a probability of 0, whose logarithm is no reward
SUPPORTED = Decision(instructions="Is the reply's reason true of the text, and does it support the reply's answer?")

Parts = dict[str, Sequence[float | None]]  # By part of the reward, a score for each of a group's replies


def closeness(question: Question, answer: Value, reference: Probabilities) -> float:
    """From 0 to 1: how well an answer matches the judge's, on average over the judge's probabilities."""
    if question.type != "score":
        return reference[key_of(answer)]
    return 1 - sum(p * abs(int(level) - int(answer)) for level, p in reference.items()) / (len(reference) - 1)


async def imitation(teacher: Teacher, problem: Problem, answer: Value | None) -> float | None:
    """An answer's `closeness` to the teacher's: 0 if the reply was malformed, and None if the judge fails."""
    with suppress(JudgeError):
        if reference := await teacher.answer(problem):
            return 0.0 if answer is None else closeness(problem.question, answer, reference)
    return None


def rarities(answers: Sequence[Hashable | None]) -> list[float]:
    """For each of a group's answers, -log of its share among the valid ones; 0 for None, which is a malformed one.

    Their mean is the entropy of the group's answers, so adding them to the reward is maximum-entropy RL. A student
    that cannot yet tell problems apart then does best by spreading its answers, instead of settling on one and leaving
    every group flat. Counting answers, not texts, means that odd spacing or junk earns nothing.
    """
    counts = Counter(answer for answer in answers if answer is not None)
    return [0.0 if answer is None else math.log(counts.total() / counts[answer]) for answer in answers]


def exploration(**columns: Any) -> list[float]:
    """`rarities` as a reward for episodes. An answer is then which tools were called, in order, without a fault."""
    rows = zip(columns["completions"], columns["completion_truncated"], columns["completion_faults"], strict=True)
    plans = [None if cut or faults else tuple(name for name, _ in tool_calls(turns)) for turns, cut, faults in rows]
    return [rarity for group in groups_in(columns) for rarity in rarities([plans[row] for row in group])]


def groups_in(columns: Mapping[str, Any]) -> list[list[int]]:
    numbers = columns["completion_group"]
    return [list(rows) for _, rows in groupby(range(len(numbers)), numbers.__getitem__)]


def against_reference(
    question: Question, replies: Sequence[Reply], reference: Probabilities, settings: RewardSettings
) -> Parts:
    """The parts that need nothing from the judge but its own answer."""

    def each(score: Callable[[Value, Reply], float], malformed: float = 0.0) -> list[float]:
        return [malformed if reply.answer is None else float(score(reply.answer, reply)) for reply in replies]

    def within(answer: Value, _: Reply) -> bool:
        return abs(int(answer) - int(likeliest(reference))) <= settings.score_tolerance

    def calibrated(answer: Value, reply: Reply) -> bool:
        return abs((reply.confidence or 0) - reference[key_of(answer)]) <= settings.confidence_tolerance + 1e-9

    return {
        "imitation": each(lambda answer, _: closeness(question, answer, reference), -settings.malformed_penalty),
        "exploration": rarities([reply.answer for reply in replies]),
        "score_within": each(within) if question.type == "score" else [None] * len(replies),
        "confidence": each(calibrated),
    }


@dataclass(frozen=True)
class Scored:
    replies: list[Reply]
    parts: Parts  # A part that is missing could not be scored
    failed: bool  # Whether a request to the judge did
    all_wrong_yet_ranked: bool | None = None  # By the problem's label, which is used for this figure alone


class TypedRewards:
    """For rows with a `problem_id`. The judge must remember its answers, as each part asks for them anew."""

    def __init__(
        self, problems: Sequence[Problem], teacher: Teacher, judge: Judge | None, settings: RewardSettings
    ) -> None:
        self._problems = {problem.id: problem for problem in problems}
        self._teacher, self._judge, self._settings = teacher, judge, settings
        self._failures = review.Failures()

    def functions(self) -> list[Callable[..., Any]]:
        """In the order of `settings.weights`."""
        functions: list[Any] = [self._function(name) for name in self._settings.weights]
        if self._judge and self._judge.remote:
            functions[0].prefetch, functions[0].preview = self._prefetch, self._preview
        return functions

    def gates(self) -> list[Callable[..., Any]]:
        return [self._function(check.name) for check in self._settings.checks if check.gate]

    def _function(self, part: str) -> Callable[..., Any]:
        async def reward(**columns: Any) -> list[float | None]:
            groups = await self._score(columns)
            if part == "imitation":
                self._log(groups, columns)
            return [value for group in groups for value in group.parts.get(part, [None] * len(group.replies))]

        reward.__name__ = part
        return reward

    async def _prefetch(self, rows: Sequence[Mapping[str, Any]]) -> None:
        with suppress(JudgeError, JudgeUnusable):  # It will come up again when the answer is needed.
            await all_of(self._teacher.answer(self._problems[row["problem_id"]]) for row in rows)

    async def _preview(self, **columns: Any) -> None:
        with suppress(JudgeUnusable):
            await self._score(columns)

    async def _score(self, columns: Mapping[str, Any]) -> list[Scored]:
        problems = [self._problems[id_] for id_ in columns["problem_id"]]
        replies = []
        for problem, text, cut in zip(problems, final_texts(columns), columns["completion_truncated"], strict=True):
            replies.append(parse_reply(text, problem.question, cut, self._settings.fields))
        groups = groups_in(columns)
        return await all_of(self._score_group(problems[rows[0]], [replies[row] for row in rows]) for rows in groups)

    async def _score_group(self, problem: Problem, replies: list[Reply]) -> Scored:
        requests: Sequence[Any] = self._teacher.answer(problem), self._review(problem, replies)
        reference, reviewed = await all_of(map(self._failures.attempt, requests))
        if reference is None:  # The other parts alone, exploration above all, would teach the student to guess.
            return Scored(replies, {}, failed=True)
        parts = self._against(problem.question, replies, reference) | (reviewed or {})
        paid = [name for name in parts if self._settings.weights.get(name) and name != "exploration"]
        valid = {tuple(parts[name][row] for name in paid) for row, reply in enumerate(replies) if not reply.failure}
        misled = len(valid) > 1 and all(reply.answer != problem.label for reply in replies)
        return Scored(replies, parts, reviewed is None, None if problem.label is None else misled)

    async def _review(self, problem: Problem, replies: Sequence[Reply]) -> Parts:
        """The parts for which the judge reads the replies. A malformed one is not shown to it, and scores 0."""
        judge, settings = self._judge, self._settings
        if not (judge and settings.reviews):
            return {}
        checks = [Check(name="reason", question=SUPPORTED)] * bool(settings.reason) + settings.asked
        about, texts = _subject(problem), list(map(_shown, replies))
        distinct = sorted(set(texts) - {""})
        requests: list[Any] = [all_of(review.check(judge, about, text, checks) for text in distinct if checks)]
        requests.append(review.compare(judge, about, distinct if settings.comparison else [], settings.compare))
        checked, compared = await all_of(requests)
        scores = dict(zip(distinct, checked, strict=False))
        parts: Parts = {check.name: [scores[text][check.name] if text else 0.0 for text in texts] for check in checks}
        total = math.fsum(compared.values()) or 1.0
        return parts | {"comparison": [compared.get(text, 0.0) / total for text in texts]}

    def _against(self, question: Question, replies: Sequence[Reply], reference: Probabilities) -> Parts:
        return against_reference(question, replies, reference, self._settings)

    def _log(self, groups: Sequence[Scored], columns: Mapping[str, Any]) -> None:
        log_metric, log_extra = columns["log_metric"], columns["log_extra"]
        log_extra("failure", [reply.failure for group in groups for reply in group.replies])
        for group in groups:
            log_metric("judge/failed", group.failed)
            if group.all_wrong_yet_ranked is not None:
                log_metric("judge/ranks_wrong_groups", group.all_wrong_yet_ranked)
            shares = Counter(reply.failure for reply in group.replies)
            log_metric("malformed", 1 - shares[None] / len(group.replies))
            for failure in FAILURES:
                log_metric(f"malformed/{failure}", shares[failure] / len(group.replies))


def _subject(problem: Problem) -> review.Subject:
    question = problem.question
    described = f"\nThe options: {as_text(question.options())}" if any(question.options().values()) else ""
    return review.subject(f"{as_text(problem.state)}\n\n{as_text(question.instructions)}{described}")


def _shown(reply: Reply) -> str:
    """In one form, so that replies which differ only in spacing are one. Empty if it is malformed."""
    fields = {"answer": reply.answer, "confidence": reply.confidence, "reason": reply.reason}
    given: dict[str, Any] = {name: value for name, value in fields.items() if value is not None}
    return "" if reply.failure else review.quotable(as_text(given))


class ExactRewards(TypedRewards):
    """For exact groups, whose target is the softmax of the rewards. So imitation is a log-probability here."""

    def _against(self, question: Question, replies: Sequence[Reply], reference: Probabilities) -> Parts:
        chances = [0.0 if reply.answer is None else reference[key_of(reply.answer)] for reply in replies]
        logarithms = [math.log(max(chance, NEVER)) for chance in chances]
        return super()._against(question, replies, reference) | {"imitation": logarithms}

    def _log(self, groups: Sequence[Scored], columns: Mapping[str, Any]) -> None:
        for group in groups:
            columns["log_metric"]("judge/failed", group.failed)
