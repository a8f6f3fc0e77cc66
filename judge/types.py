"""The three kinds of question, a judge's verdict, and the interface that every judge has.

An answer has two forms. Its *key* is text: an option's name, "true" or "false", or a level's number. Probabilities are
listed by key. Its *value* is what stands in a label or a reply: the name, a boolean or an integer.
"""

import asyncio
import json
import math
from collections.abc import Awaitable, Coroutine, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Protocol, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

State = str | dict[str, JsonValue] | list[JsonValue]
Value = str | bool | int
Probabilities = dict[str, float]
Result = TypeVar("Result")


class JudgeError(Exception):
    """One request has no answer. Others may well succeed."""

    unanswered = False  # Whether the service was out of reach or busy, and so may be down


class Crowded(JudgeError):
    """A comparison is too long for the judge, but one of fewer replies would fit."""


class JudgeUnusable(Exception):
    """No request can succeed until the user changes something."""


class JudgeDown(JudgeUnusable):
    """The service answers nothing just now, not even what it has answered before."""

    transient = True  # The trainer waits for a reward that raises such an error.


class _Question(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    instructions: JsonValue = None


class Choice(_Question):
    type: Literal["choice"] = "choice"
    criteria: Annotated[dict[Annotated[str, Field(min_length=1)], JsonValue], Field(min_length=2, max_length=255)]

    def options(self) -> dict[str, JsonValue]:
        """Each answer's key and description, in the order in which they are shown."""
        return self.criteria

    def value(self, key: str) -> Value:
        return key


class Decision(_Question):
    type: Literal["decision"] = "decision"
    criteria: dict[Literal["true", "false"], JsonValue] | None = None

    def options(self) -> dict[str, JsonValue]:
        described = self.criteria or {}
        return {"true": described.get("true"), "false": described.get("false")}

    def value(self, key: str) -> Value:
        return key == "true"


class Score(_Question):
    type: Literal["score"] = "score"
    criteria: Annotated[list[JsonValue], Field(min_length=2, max_length=10)]  # The levels, lowest first

    def options(self) -> dict[str, JsonValue]:
        return {str(level): description for level, description in enumerate(self.criteria)}

    def value(self, key: str) -> Value:
        return int(key)


def _accept_wire_name(question: Any) -> Any:
    is_noul = isinstance(question, dict) and question.get("type") == "noul"
    return {**question, "type": "decision"} if is_noul else question


Question = Annotated[Choice | Decision | Score, Field(discriminator="type"), BeforeValidator(_accept_wire_name)]
Questions = Mapping[str, Question]


@dataclass(frozen=True)
class Verdict:
    answers: dict[str, Probabilities]  # By question name
    model: str  # The version that answered
    input_tokens: int = field(default=0, compare=False)  # What a local model read
    answered_by: dict[str, str] = field(default_factory=dict, compare=False)  # In a cascade, "student" or "judge"
    unseen: list[str] = field(default_factory=list, compare=False)  # Those that a student's training never asked
    text: str | None = None  # If it was asked to write, its reply; empty if that was cut off


class Judge(Protocol):
    """One that can also write replies has `async write(prompt, max_tokens) -> Verdict`."""

    name: str  # Says all that determines the answers, for the cache is keyed by it
    remote: bool  # Whether it computes elsewhere, so that asking early takes no processor time from the trainer

    async def ask(self, state: State, questions: Questions) -> Verdict:
        """Raises JudgeError if this request has no answer, and JudgeUnusable if no request will."""
        ...

    async def close(self) -> None:
        return None


async def all_of(work: Iterable[Awaitable[Result]]) -> list[Result]:
    """`asyncio.gather` that leaves nothing running when a part fails, and then raises the gravest error."""
    outcomes = await asyncio.gather(*work, return_exceptions=True)
    if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
        raise min(errors, key=lambda error: isinstance(error, JudgeError))
    return outcomes  # type: ignore[return-value]


def finish(work: Coroutine[Any, Any, Result]) -> Result:
    """`asyncio.run`, which also works on a thread that is running a loop already, as a notebook's is."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _on_another_thread(work)
    return asyncio.run(work)


def _on_another_thread(work: Coroutine[Any, Any, Result]) -> Result:
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)
    with closing(loop), ThreadPoolExecutor(1) as elsewhere:
        try:
            return elsewhere.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)  # After an interrupt, no more requests should be paid for.


def key_of(value: Value) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def likeliest(probabilities: Probabilities) -> str:
    """A tie goes by the keys' alphabetical order, so that the order in which options were shown cannot decide it."""
    return max(sorted(probabilities), key=probabilities.__getitem__)


def as_text(value: JsonValue | State) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def validated(questions: Questions, answers: Any) -> dict[str, Probabilities]:
    """For each question, a probability for each of its options, summing to exactly 1; or JudgeError."""
    if not isinstance(answers, dict):
        raise JudgeError("the reply has no answers")
    checked = {}
    for name, question in questions.items():
        given, options = answers.get(name), question.options()
        if not isinstance(given, dict):
            raise JudgeError(f"the question {name!r} was not answered")
        if unknown := given.keys() - options.keys():
            raise JudgeError(f"the answer to {name!r} has an option that was not offered: {min(unknown)[:80]!r}")
        if not all(type(p) in (int, float) and 0 <= p <= 1 + 1e-6 for p in given.values()):
            raise JudgeError(f"the answer to {name!r} has a probability that is not a number from 0 to 1")
        total = math.fsum(given.values())
        # Services round each probability to two decimals.
        if abs(total - 1) > min(0.005 * len(options), 0.25) + 1e-6:
            raise JudgeError(f"the probabilities for {name!r} sum to {total:.3f}")
        checked[name] = {key: given.get(key, 0) / total for key in options}
    return checked
