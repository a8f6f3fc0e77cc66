"""Any judge, with its answers kept in an append-only file, so that nothing is asked twice; or that file alone."""

import asyncio
import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

from judge.batcher import without_stalling
from judge.letters import is_comparison, is_review
from judge.log import Log
from judge.types import (
    Crowded,
    Decision,
    Judge,
    JudgeDown,
    JudgeError,
    JudgeUnusable,
    Questions,
    State,
    Verdict,
    as_text,
    validated,
)

VERSION = 1
# The failure rate is taken over each run of this many distinct requests, in the order in which they were made.
# Taken as they end, it would mislead: failures are retried, so they all end last.
FAILURE_WINDOW = 40
PROBE = "The sky is blue.", {"answer": Decision(instructions="Is that so?")}  # A request that any judge can answer

Send = Callable[[Judge], Awaitable[Verdict]]  # Puts a request that is not on file to the live judge

logger = logging.getLogger(__name__)


class NotRecorded(JudgeUnusable):
    """A replay was asked something that the live run never was."""


def request_key(judge: str, state: State, questions: Questions) -> str:
    """Options keep their order here, as a judge may answer differently when they swap places."""
    asked = {name: [q.type, q.instructions, list(q.options().items())] for name, q in questions.items()}
    return hashlib.sha256(json.dumps([judge, state, asked], sort_keys=True).encode()).hexdigest()[:32]


def _weight(state: State) -> float:
    """In the failure rate. A prompt that the judge cannot read fails with each reply, so a usual group weighs 1."""
    return 1 / 2 if is_comparison(state) else 1 / 8 if is_review(state) else 1


class CachedJudge:
    def __init__(
        self,
        judge: Judge | None,
        path: Path | None,
        max_failure_rate: float = 1.0,
        check: Callable[[State, Questions], None] | None = None,
    ) -> None:
        """Without a path, answers are remembered only while this object lives.

        `check` raises JudgeError for a request that the judge cannot read. An answer on file to one is not used.
        """
        self._check = check
        self.name, self.remote = (judge.name, judge.remote) if judge else ("replay", False)
        self.models: list[str] = []  # The versions whose answers have been used, in order
        self.bought = 0  # Answers that were not on file
        self._judge, self._log, self._max_failure_rate = judge, Log(path) if path else None, max_failure_rate
        self._offsets: dict[str, int] = {}
        self._recorded_judges: set[str] = set()
        # Requests in flight, and those that failed: one run gives one outcome for a request, so a replay can too.
        self._asked: dict[str, asyncio.Task[Verdict]] = {}
        self._windows: dict[str, int] = {}  # By request
        self._made, self._failures = defaultdict[int, float](float), defaultdict[int, float](float)  # In `_weight`s
        self._open_window = 0  # All before it are full.
        self._once_failed: set[str] = set()  # In a replay: requests with both a failure and an answer on file
        self._stopped: JudgeUnusable | None = None
        self.tells_outages = False  # Whether to raise JudgeDown in one, in place of a failure for each request
        self._answered: tuple[State, Questions] = PROBE  # The latest request that has an answer
        self._probe: asyncio.Task[Verdict] | None = None
        self._refresh()

    @classmethod
    def replaying(cls, path: Path | None, start_of_name: str = "") -> "CachedJudge":
        if path is None or not path.is_file():
            raise JudgeUnusable(f"replay needs the cache of a live run{f', and there is no {path}' if path else ''}")
        replay = cls(None, path)
        recorded = sorted(replay._recorded_judges)
        if not recorded:
            raise JudgeUnusable(f"{path} holds no answers to replay")
        names = [start_of_name] if start_of_name in recorded else [n for n in recorded if n.startswith(start_of_name)]
        if len(names) != 1:
            raise JudgeUnusable(f"{path} holds answers from {recorded}. Pick one with replay:START-OF-ITS-NAME.")
        replay.name = names[0]
        return replay

    @property
    def asked(self) -> int:
        """How many distinct requests it has had."""
        return len(self._windows)

    async def ask(self, state: State, questions: Questions) -> Verdict:
        if not questions:
            raise JudgeError("a request needs at least one question")
        verdict = await self._request(state, questions, lambda judge: judge.ask(state, questions))
        self._answered = state, questions
        return verdict

    async def write(self, prompt: str, max_tokens: int, live: bool = True) -> str:
        """The judge's own reply, kept as the answer to a request with no questions. Empty if it was cut off."""
        state: State = {"prompt": prompt, "max_tokens": max_tokens}
        send: Send = methodcaller("write", prompt, max_tokens)  # Only some judges have the method.
        verdict = await self._request(state, {}, send) if live else self.recall(state, {})
        return verdict.text or "" if verdict else ""

    async def _request(self, state: State, questions: Questions, send: Send) -> Verdict:
        key = request_key(self.name, state, questions)
        if key not in self._windows:
            while self._made[self._open_window] >= FAILURE_WINDOW:
                self._open_window += 1
            self._windows[key] = self._open_window
            self._made[self._open_window] += _weight(state)
        if key not in self._asked:
            self._asked[key] = asyncio.create_task(self._answer(key, state, questions, send))
            self._asked[key].add_done_callback(lambda task: self._settle(key, task))
        # Shielded, since a caller that gives up must not cancel the answer for which others wait.
        return await asyncio.shield(self._asked[key])

    def recall(self, state: State, questions: Questions) -> Verdict | None:
        """The answer on file, if there is one. Nothing is asked."""
        with suppress(JudgeError):
            return self._stored(request_key(self.name, state, questions), state, questions)
        return None

    def forget_failures(self) -> None:
        """So that what has failed is asked again, as it would be after a restart."""
        errors = {key: task.exception() for key, task in self._asked.items() if task.done()}
        for key, error in errors.items():
            if error and not isinstance(error, Crowded):
                del self._asked[key]
        self._failures.clear()

    async def close(self, patience: float = 0.0) -> None:
        """Requests in flight may be paid for already, so they get `patience` seconds to reach the cache."""
        if waiting := [task for task in self._asked.values() if not task.done()]:
            if patience:
                logger.warning("Waiting up to %g s for %d answers that may be paid for.", patience, len(waiting))
            await asyncio.wait(waiting, timeout=patience)
            for task in waiting:
                task.cancel()
            await asyncio.wait(waiting)
        if self._probe:
            self._probe.cancel()
        if self._judge:
            await self._judge.close()

    def _settle(self, key: str, task: asyncio.Task[Verdict]) -> None:
        if task.cancelled() or (task.exception() is None and self._log) or isinstance(task.exception(), JudgeDown):
            del self._asked[key]

    async def _answer(self, key: str, state: State, questions: Questions, send: Send) -> Verdict:
        verdict = self._stored(key, state, questions) or await self._ask_live(key, state, questions, send)
        if verdict.model not in self.models:
            if self.models:
                logger.warning("Warning: the judge's version changed from %r to %r.", self.models[-1], verdict.model)
            self.models.append(verdict.model)
        return verdict

    async def _ask_live(self, key: str, state: State, questions: Questions, send: Send) -> Verdict:
        if self._judge is None:
            raise NotRecorded("the cache has no answer to a request. A replay must repeat the live run's settings.")
        if self._stopped:
            raise self._stopped
        try:
            if self._check:
                await without_stalling(partial(self._check, state, questions), state, questions)
            verdict = await self._ask_unless_down(self._judge, send)
        except Crowded as error:  # It is neither a failure nor a success, so its parts take its place in the window.
            self._made[self._windows[key]] -= _weight(state)
            self._open_window = min(self._open_window, self._windows[key])
            self._store(key, {"error": str(error), "crowded": True})
            raise
        except JudgeError as error:
            self._store(key, {"error": str(error)} | ({"voids_answer": True} if key in self._offsets else {}))
            self._count_failure(self._windows[key], _weight(state), error)
            if self._stopped:
                raise self._stopped from error
            raise
        self.bought += 1
        written = {} if verdict.text is None else {"text": verdict.text}
        self._store(key, {"model": verdict.model, "answers": verdict.answers, **written})
        return verdict

    def _count_failure(self, window: int, weight: float, error: JudgeError) -> None:
        self._failures[window] += weight
        if self._max_failure_rate < 1 and self._failures[window] >= self._max_failure_rate * FAILURE_WINDOW:
            share = self._failures[window] / FAILURE_WINDOW
            self._stopped = JudgeUnusable(f"the judge failed on {share:.0%} of its recent requests, lately: {error}")

    async def _ask_unless_down(self, judge: Judge, send: Send, tries: int = 2) -> Verdict:
        """A failure is the request's own only if the service answers another, and then fails this one again."""
        try:
            return await send(judge)
        except JudgeError as error:
            if not (error.unanswered and self.tells_outages):
                raise
            if not self._probe or self._probe.done():  # One serves all the requests that fail together.
                self._probe = asyncio.create_task(judge.ask(*self._answered))
            try:
                await asyncio.shield(self._probe)
            except JudgeError:
                raise JudgeDown(f"the judge is down: {error}") from error
            if tries == 1:
                raise
        return await self._ask_unless_down(judge, send, tries - 1)

    def _store(self, key: str, outcome: dict[str, Any]) -> None:
        if self._log:
            try:
                self._log.append({"version": VERSION, "key": key, "judge": self.name, **outcome})
            except OSError as error:
                raise JudgeUnusable(f"cannot write the judge's cache {self._log.path}: {error.strerror}") from error

    def _stored(self, key: str, state: State, questions: Questions) -> Verdict | None:
        if key not in self._offsets:
            self._refresh()  # Another process may have asked since.
        if self._log is None or key not in self._offsets:
            return None
        record = self._log.read_at(self._offsets[key])
        if "error" in record:
            raise (Crowded if record.get("crowded") else JudgeError)(record["error"])
        try:
            if self._check:
                self._check(state, questions)
        except JudgeError:
            return None
        if key in self._once_failed:
            self._once_failed.clear()  # Once is enough.
            logger.warning("Warning: this replay uses an answer that failed in an earlier run, so it may differ.")
        try:
            validated(questions, record.get("answers"))
        except JudgeError as error:
            logger.warning("Warning: %s has a damaged answer, which is not used: %s", self._log.path, error)
            del self._offsets[key]
            return None
        return Verdict(record["answers"], str(record.get("model")), text=as_text(record.get("text")) or None)

    def _refresh(self) -> None:
        if self._log is None:
            return
        try:
            for offset, record in self._log.read_new():
                key, version = record.get("key"), record.get("version")
                if not isinstance(key, str) or not isinstance(version, int):
                    if self._recorded_judges:
                        logger.warning("Warning: %s has a damaged record at byte %d.", self._log.path, offset)
                        continue
                    raise JudgeUnusable(f"{self._log.path} is not a judge's cache. Choose another file.")
                if version > VERSION:
                    raise JudgeUnusable(f"{self._log.path} was written by a newer typed-grpo. Upgrade to open it.")
                self._recorded_judges.add(str(record.get("judge")))
                # A live judge is asked again where it once failed. In a replay, a mere failure hides no answer.
                replaying, failed = self._judge is None, "error" in record
                if replaying and record.get("voids_answer"):
                    self._offsets.pop(key, None)
                if replaying and key in self._offsets and failed != ("error" in self._log.read_at(self._offsets[key])):
                    self._once_failed.add(key)
                if not failed or (replaying and (key not in self._offsets or record.get("crowded"))):
                    self._offsets[key] = offset
            if not self._recorded_judges and not self._log.is_blank_or_torn():
                raise JudgeUnusable(f"{self._log.path} is not a judge's cache. Choose another file.")
        except OSError as error:
            raise JudgeUnusable(f"cannot read the judge's cache {self._log.path}: {error.strerror}") from error
