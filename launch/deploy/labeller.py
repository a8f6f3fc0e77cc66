"""Answering a table's rows, a few hundred at a time, with an account of how each was answered."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from judge.types import JudgeError, Probabilities, Questions, State
from launch.deploy.cascade import Cascade
from launch.deploy.columns import Answer
from launch.deploy.store import Answers
from launch.pipeline.resources import wait
from problems.label import ask_each
from problems.record import Problem

if TYPE_CHECKING:
    from launch.student.model import Student


class Labeller:
    def __init__(self, student: "Student", questions: Questions, store: Answers, cascade: Cascade | None) -> None:
        self._student, self._questions, self._store, self._cascade = student, questions, store, cascade
        self.counts = Counter[str]()  # "empty" counts rows. The others count answers, one to each question of a row.
        self.judge_error: str | None = None

    def answer(self, states: Sequence[State | None]) -> list[tuple[Answer, ...]]:
        """For each row, an answer to each question."""
        self.counts["empty"] += states.count(None)
        return list(zip(*(self._answers_to(name, states) for name in self._questions), strict=True))

    def _answers_to(self, name: str, states: Sequence[State | None]) -> list[Answer]:
        keys = [None if state is None else self._store.key(name, state) for state in states]
        distinct = {key: state for key, state in zip(keys, states, strict=True) if key and state is not None}
        answers = {key: Answer(own, "student" if own else None) for key, own in self._students(name, distinct).items()}
        unsure = {}
        if self._cascade:
            unsure = {key: distinct[key] for key, own in answers.items() if not self._cascade.is_sure(name, own[0])}
            judged = zip(unsure, wait(self._judges(name, list(unsure.values()))), strict=True)
            # If the judge fails, the student's guess is no stand-in: the promised agreement would not cover it.
            answers |= {key: Answer(found, "judge" if found else None) for key, found in judged}

        for key in filter(None, keys):
            self.counts[answers[key].by or ("judge_failed" if key in unsure else "too_long")] += 1
            self.counts["distinct"] += self._store.is_new(key)
        return [answers[key] if key else Answer() for key in keys]

    def _students(self, name: str, states: dict[bytes, State]) -> dict[bytes, Probabilities | None]:
        question, stored = self._questions[name], {key: self._store.get(key) for key in states}
        missing = [key for key, own in stored.items() if own is None]
        problems = [Problem.model_construct(state=states[key], question=question) for key in missing]
        answers = zip(missing, self._student.answers(problems), strict=True)
        fresh = {key: [found[option] for option in question.options()] if found else [] for key, found in answers}
        self._store.add(fresh)
        self.counts["computed"] += len(fresh)
        return {
            key: dict(zip(question.options(), own, strict=True)) if own else None
            for key, own in (stored | fresh).items()
        }

    async def _judges(self, name: str, states: list[State]) -> list[Probabilities | None]:
        assert self._cascade
        answers = [own async for own in ask_each(partial(self._cascade.escalate, name), states, hidden=True)]
        self.judge_error = next((str(own) for own in answers if isinstance(own, JudgeError)), self.judge_error)
        return [None if isinstance(own, Exception) else own for own in answers]
