"""From a judge's settings to the judge."""

import hashlib
import json
import random
from collections.abc import Callable, Sequence

from judge.batcher import without_stalling
from judge.cache import CachedJudge
from judge.meter import Meter
from judge.settings import OPENROUTER, TYPESAFE, Example, JudgeSettings
from judge.types import Judge, JudgeError, JudgeUnusable, Question, Questions, State, Verdict, as_text

# Any judge, shown the user's guidelines and examples ahead of each state.


class GuidedJudge:
    def __init__(self, judge: Judge, guidelines: str, examples: Sequence[Example]) -> None:
        self._judge, self._brief, self.remote = judge, briefing(guidelines, examples), judge.remote
        self.name = f"{judge.name} brief={hashlib.sha256(self._brief.encode()).hexdigest()[:8]}"

    async def ask(self, state: State, questions: Questions) -> Verdict:
        if isinstance(state, dict) and "brief" not in state:  # Questions may refer to its keys.
            return await self._judge.ask({"brief": self._brief, **state}, questions)
        return await self._judge.ask(f"{self._brief}\n\nNow the text to judge:\n{as_text(state)}", questions)

    async def close(self) -> None:
        await self._judge.close()


def briefing(guidelines: str, examples: Sequence[Example]) -> str:
    return "\n\n".join([f"Guidelines:\n{guidelines}"] * bool(guidelines) + list(map(_shown, examples)))


def _shown(example: Example) -> str:
    answer = ("Yes" if example.answer else "No") if isinstance(example.answer, bool) else example.answer
    asked = [example.question] if example.question else []
    return "\n".join([f"Example: {as_text(example.state)}", *asked, f"Its answer: {answer}"])


# `mock`: arbitrary answers that never change, for dry runs. Training on them shows nothing about learning.


class MockJudge:
    name = "mock"
    remote = False

    async def ask(self, state: State, questions: Questions) -> Verdict:
        def verdict() -> Verdict:
            return Verdict({name: _answer(state, question) for name, question in questions.items()}, "mock")

        return await without_stalling(verdict, state, questions)

    async def close(self) -> None:
        pass


def _answer(state: State, question: Question) -> dict[str, float]:
    seed = json.dumps([state, question.instructions], sort_keys=True)
    weights = {key: random.Random(f"{seed} {key}").random() ** 4 + 1e-6 for key in question.options()}
    return {key: weight / sum(weights.values()) for key, weight in weights.items()}


def default_url(spec: str) -> str | None:
    """None for a judge that needs no network. OpenRouter's names have a publisher in front; TypeSafe's have none."""
    kind, _, model = spec.partition(":")
    return {"chat": OPENROUTER, "systemone": OPENROUTER if "/" in model else TYPESAFE}.get(kind)


def open_judge(
    settings: JudgeSettings, meter: Meter | None = None, open_student: Callable[[str], Judge] | None = None
) -> CachedJudge:
    """`meter` accounts for a hosted judge's requests. Use the judge on one event loop, and close it there."""
    kind, _, model = settings.spec.partition(":")
    meter = meter or Meter()
    if settings.url and kind in ("local", "student", "mock"):
        raise JudgeUnusable(f"a URL makes no sense for {settings.spec}. Did you mean systemone:MODEL or chat:MODEL?")
    if kind == "replay":
        return CachedJudge.replaying(settings.cache, model)
    judge: Judge
    check = None
    url = settings.url or default_url(settings.spec) or ""
    # Imported only when chosen: torch takes seconds to load.
    if kind == "local":
        from judge.local import LocalJudge

        judge = local = LocalJudge(model, settings.orders)
        check = local.check_readable
        try:
            check(briefing(settings.guidelines, settings.examples), {})
        except JudgeError as error:
            raise JudgeUnusable(f"in the guidelines or examples, {error}") from error
    elif kind == "student":
        if not open_student:  # Reading one takes the trainer's code, which this package does not depend on.
            raise JudgeUnusable(f"open {settings.spec} with launch.open_judge")
        if settings.guidelines or settings.examples:
            raise JudgeUnusable("a student reads only the prompt that it was trained on, and no guidelines or examples")
        judge = open_student(model)
    elif kind == "systemone":
        from judge.remote.systemone import SystemOneJudge

        judge = SystemOneJudge(model, url, settings, meter)
    elif kind == "chat":
        from judge.remote.chat import ChatJudge

        judge = ChatJudge(model, url, settings, meter)
    else:
        judge = MockJudge()
    if settings.guidelines or settings.examples:
        judge = GuidedJudge(judge, settings.guidelines, settings.examples)
    return CachedJudge(judge, settings.cache, settings.max_failure_rate, check)
