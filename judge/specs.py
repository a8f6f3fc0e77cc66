"""From a judge's settings to the judge, and the small judges that need neither a model nor a service."""

import asyncio
import hashlib
import inspect
import json
import random
import runpy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from judge.batcher import without_stalling
from judge.cache import CachedJudge
from judge.meter import Meter
from judge.settings import OPENROUTER, TYPESAFE, Example, JudgeSettings
from judge.types import (
    Judge,
    JudgeError,
    JudgeUnusable,
    Probabilities,
    Question,
    Questions,
    State,
    Verdict,
    all_of,
    as_text,
    key_of,
    validated,
)

WRITERS = ("local:", "chat:")


def open_judge(
    settings: JudgeSettings, meter: Meter | None = None, open_student: Callable[[str], Judge] | None = None
) -> CachedJudge:
    """`meter` accounts for a hosted judge's requests. Use the judge on one event loop, and close it there."""
    kind, _, model = settings.spec.partition(":")
    if kind == "replay":
        return CachedJudge.replaying(settings.cache, model)
    if settings.url and not default_url(settings.spec):
        raise JudgeUnusable(f"a URL makes no sense for {settings.spec}. Did you mean systemone:MODEL or chat:MODEL?")
    url, guidance = settings.url or default_url(settings.spec) or "", briefing(settings.guidelines, settings.examples)
    judge: Judge
    check = None
    # Each kind is imported only when it is chosen, as torch takes seconds to load.
    if kind == "local":
        from judge.local import LocalJudge

        judge = local = LocalJudge(model, settings.orders, settings.cpu_bf16)
        check = local.check_readable
        try:
            check(guidance, {})
        except JudgeError as error:
            raise JudgeUnusable(f"in the guidelines or examples, {error}") from error
    elif kind == "student":
        if not open_student:  # Reading one takes the trainer's code, which this package does not depend on.
            raise JudgeUnusable(f"open {settings.spec} with launch.open_judge")
        if guidance:
            raise JudgeUnusable("a student reads only the prompt that it was trained on, and no guidelines or examples")
        judge = open_student(model)
    elif kind == "systemone":
        from judge.remote.systemone import SystemOneJudge

        judge = SystemOneJudge(model, url, settings, meter or Meter())
    elif kind == "chat":
        from judge.remote.chat import ChatJudge

        judge = ChatJudge(model, url, settings, meter or Meter())
    else:
        judge = MockJudge() if kind == "mock" else FunctionJudge(settings.spec, settings.concurrency)
    judge = GuidedJudge(judge, guidance) if guidance else judge
    return CachedJudge(judge, settings.cache, settings.max_failure_rate, check)


def default_url(spec: str) -> str | None:
    """None for a judge that needs no network. OpenRouter's names have a publisher in front; TypeSafe's have none."""
    kind, _, model = spec.partition(":")
    return {"chat": OPENROUTER, "systemone": OPENROUTER if "/" in model else TYPESAFE}.get(kind)


def can_write(settings: JudgeSettings) -> bool:
    """Whether the judge is a language model, and not only something that chooses among options."""
    return (open_judge(settings).name if settings.spec.startswith("replay") else settings.spec).startswith(WRITERS)


def briefing(guidelines: str, examples: Sequence[Example]) -> str:
    """The user's guidelines and examples, as the text that a judge is shown."""
    parts = [f"Guidelines:\n{guidelines}"] if guidelines else []
    for example in examples:
        answer = ("Yes" if example.answer else "No") if isinstance(example.answer, bool) else example.answer
        asked = f"{example.question}\n" if example.question else ""
        parts.append(f"Example: {as_text(example.state)}\n{asked}Its answer: {answer}")
    return "\n\n".join(parts)


class GuidedJudge:
    """Any judge, shown a briefing ahead of each state."""

    def __init__(self, judge: Any, guidance: str) -> None:
        self._judge, self._guidance, self.remote = judge, guidance, judge.remote
        self.name = f"{judge.name} brief={hashlib.sha256(guidance.encode()).hexdigest()[:8]}"

    async def write(self, prompt: str, max_tokens: int) -> Verdict:
        return await self._judge.write(f"{self._guidance}\n\n{prompt}", max_tokens)

    async def ask(self, state: State, questions: Questions) -> Verdict:
        if isinstance(state, dict) and "brief" not in state:  # Questions may refer to its keys.
            return await self._judge.ask({"brief": self._guidance, **state}, questions)
        return await self._judge.ask(f"{self._guidance}\n\nNow the text to judge:\n{as_text(state)}", questions)

    async def close(self) -> None:
        await self._judge.close()


class FunctionJudge(Judge):
    """`file.py:name`: the user's function of a state and a question, which gives probabilities or one answer."""

    def __init__(self, spec: str, concurrency: int) -> None:
        file, _, name = spec.rpartition(":")
        path = Path(file).expanduser()
        try:
            version = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
            self._function: Any = runpy.run_path(str(path)).get(name)
        except (Exception, SystemExit) as error:
            raise JudgeUnusable(f"cannot load {file}: {type(error).__name__}: {error}") from error
        if not callable(self._function):
            raise JudgeUnusable(f"{file} has no function called {name}")
        self.name = f"{path.name}:{name}@{version}"  # To the cache, an edited file is another judge.
        # An async function is taken to wait for a service. A plain one may not be safe on several threads.
        self.remote = inspect.iscoroutinefunction(self._function)
        self._slots = asyncio.Semaphore(concurrency if self.remote else 1)

    async def ask(self, state: State, questions: Questions) -> Verdict:
        answers = await all_of(self._answer(state, question) for question in questions.values())
        return Verdict(validated(questions, dict(zip(questions, answers, strict=True))), self.name)

    async def _answer(self, state: State, question: Question) -> Probabilities:
        try:
            async with self._slots:
                answer = await asyncio.to_thread(self._function, state, question)
                answer = await answer if inspect.isawaitable(answer) else answer
            given = answer if isinstance(answer, dict) else {answer: 1}
            return {key_of(key): float(probability) for key, probability in given.items()}
        except (JudgeError, JudgeUnusable):
            raise
        except Exception as error:
            raise JudgeError(f"{self.name} raised {type(error).__name__}: {error}") from error


class MockJudge(Judge):
    """`mock`: arbitrary answers that never change, for dry runs. Training on them shows nothing about learning."""

    name, remote = "mock", False

    async def ask(self, state: State, questions: Questions) -> Verdict:
        def verdict() -> Verdict:
            return Verdict({name: _arbitrary(state, question) for name, question in questions.items()}, "mock")

        return await without_stalling(verdict, state, questions)


def _arbitrary(state: State, question: Question) -> Probabilities:
    seed = json.dumps([state, question.instructions], sort_keys=True)
    weights = {key: random.Random(f"{seed} {key}").random() ** 4 + 1e-6 for key in question.options()}
    return {key: weight / sum(weights.values()) for key, weight in weights.items()}
