"""Any judge, with its answers kept in an append-only file, so that nothing is asked twice."""

import asyncio
import hashlib
import json
from pathlib import Path

from judge.log import Log
from judge.types import Judge, JudgeError, JudgeUnusable, Questions, State, Verdict, validated

VERSION = 1


def request_key(judge: str, state: State, questions: Questions) -> str:
    """Options keep their order here, as a judge may answer differently when they swap places."""
    asked = {name: [q.type, q.instructions, list(q.options().items())] for name, q in questions.items()}
    return hashlib.sha256(json.dumps([judge, state, asked], sort_keys=True).encode()).hexdigest()[:32]


class CachedJudge:
    def __init__(self, judge: Judge, path: Path | None) -> None:
        """Without a path, answers are remembered only while this object lives."""
        self.name, self._judge = judge.name, judge
        self._log = Log(path) if path else None
        self._offsets: dict[str, int] = {}
        self._asked: dict[str, asyncio.Task[Verdict]] = {}
        self._refresh()

    async def ask(self, state: State, questions: Questions) -> Verdict:
        key = request_key(self.name, state, questions)
        if key not in self._asked:
            self._asked[key] = asyncio.create_task(self._answer(key, state, questions))
        # Shielded, since a caller that gives up must not cancel the answer for which others wait.
        return await asyncio.shield(self._asked[key])

    async def close(self) -> None:
        await self._judge.close()

    async def _answer(self, key: str, state: State, questions: Questions) -> Verdict:
        if stored := self._stored(key, questions):
            return stored
        verdict = await self._judge.ask(state, questions)
        if self._log:
            record = {"key": key, "judge": self.name, "model": verdict.model, "answers": verdict.answers}
            try:
                self._log.append({"version": VERSION, **record})
            except OSError as error:
                raise JudgeUnusable(f"cannot write the judge's cache {self._log.path}: {error.strerror}") from error
        return verdict

    def _stored(self, key: str, questions: Questions) -> Verdict | None:
        if key not in self._offsets:
            self._refresh()  # Another process may have asked since.
        if self._log is None or key not in self._offsets:
            return None
        record = self._log.read_at(self._offsets[key])
        try:
            validated(questions, record.get("answers"))
        except JudgeError:
            return None
        return Verdict(record["answers"], str(record.get("model")))

    def _refresh(self) -> None:
        if self._log is None:
            return
        try:
            for offset, record in self._log.read_new():
                if not isinstance(record.get("key"), str) or not isinstance(record.get("version"), int):
                    raise JudgeUnusable(f"{self._log.path} is not a judge's cache. Choose another file.")
                if record["version"] > VERSION:
                    raise JudgeUnusable(f"{self._log.path} was written by a newer typed-grpo. Upgrade to open it.")
                self._offsets[record["key"]] = offset
        except OSError as error:
            raise JudgeUnusable(f"cannot read the judge's cache {self._log.path}: {error.strerror}") from error
