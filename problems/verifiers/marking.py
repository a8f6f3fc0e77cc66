"""A verifier: a program that marks a reply and says why, with examples by which it is itself tested."""

import inspect
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from judge.thinking import separated
from judge.types import finish
from problems.io.rows import folded
from problems.plain import right_replies
from problems.record import ProblemError

logger = logging.getLogger(__name__)

Message = Mapping[str, Any]
Trajectory = Sequence[Message]  # The whole conversation: the prompt, then every turn and tool result
Example = str | Mapping[str, Any]  # A reply's text, or "text" with a "reference" and a "trajectory"


class Mark(NamedTuple):
    score: float | None  # 1 or more passes. None means that the reply could not be checked.
    reason: str = ""

    @property
    def passed(self) -> bool | None:
        return None if self.score is None else self.score >= 1


@dataclass(frozen=True)
class Verifier:
    """`check(text, reference, trajectory)`, plain or async, returns a score and a reason, or just a score."""

    check: Callable[..., Any]
    name: str = ""
    accepts: Sequence[Example] = ()
    rejects: Sequence[Example] = ()
    needs_reference: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.name or getattr(self.check, "__name__", "verifier"))

    def __call__(self, text: str, reference: Any = None, trajectory: Trajectory = ()) -> Mark:
        try:
            found = self.check(text, reference, trajectory)
            found = finish(found) if inspect.iscoroutine(found) else found
            score, reason = found if isinstance(found, tuple) else (found, "")
            if score is not None and not (hasattr(score, "__float__") and math.isfinite(score)):
                return Mark(None, f"it returned {score!r}, which is no score")
        except (Exception, SystemExit) as error:
            return Mark(None, f"it raised {type(error).__name__}: {error}")
        return Mark(None if score is None else float(score), str(reason))

    def __and__(self, other: "Verifier") -> "Verifier":
        """The lower mark. One that fails settles it, even if the other cannot be checked."""
        return self._with(other, "and", lambda marks: min(marks, key=_rank))

    def __or__(self, other: "Verifier") -> "Verifier":
        """The higher mark. One that passes settles it."""
        return self._with(other, "or", lambda marks: max(marks, key=_rank))

    def __invert__(self) -> "Verifier":
        def check(*reply: Any) -> Mark:
            mark = self(*reply)
            return mark if mark.score is None else Mark(not mark.passed, f"it passes {self.name}" * bool(mark.passed))

        return Verifier(check, f"not_{self.name}", self.rejects, self.accepts, self.needs_reference)

    def test(self) -> None:
        """Raises ProblemError at the first of its examples that it gets wrong."""
        for examples, expected in ((self.accepts, True), (self.rejects, False)):
            for example in examples:
                given = {"text": example} if isinstance(example, str) else {"text": "", **example}
                if unknown := min(given.keys() - {"text", "reference", "trajectory"}, default=None):
                    raise ProblemError(f"{self.name}: an example has text, reference and trajectory, not {unknown}")
                if (mark := self(**given)).passed is not expected:
                    did = {None: "cannot check", False: "rejects the right", True: "accepts the wrong"}[mark.passed]
                    why = f": {mark.reason}" if mark.reason else ""
                    raise ProblemError(f"the verifier {self.name} {did} answer {example!r}{why}")

    def as_reward(self, reference: str | None = None) -> Callable[..., list[Any]]:
        """A reward function for the Trainer. `reference` names the column that holds the reference."""
        return self._function(reference, lambda mark: mark.score)

    def as_gate(self, reference: str | None = None) -> Callable[..., list[Any]]:
        return self._function(reference, lambda mark: mark.passed)

    def _function(self, column: str | None, value: Callable[[Mark], Any]) -> Callable[..., list[Any]]:
        self.test()
        if self.needs_reference and not column:
            raise ProblemError(f"the verifier {self.name} needs the name of the column that holds its reference")
        warned: list[Mark] = []

        def function(prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[Any]:
            references = columns[column] if column else [None] * len(prompts)
            keys, marks = [], dict[str, Mark]()
            texts = final_texts({"completions": completions, **columns})
            for prompt, completion, text, reference in zip(prompts, completions, texts, references, strict=True):
                keys.append(repr((prompt, completion, reference)))  # Replies repeat, and a check may be slow.
                if keys[-1] not in marks:
                    marks[keys[-1]] = self(text, reference, conversation(prompt, completion))
            for mark in marks.values():
                if mark.score is None and mark.reason and not warned:
                    warned.append(mark)
                    logger.warning("Warning: %s left a reply unscored: %s", self.name, mark.reason)
            if "log_extra" in columns:
                rows = zip(map(marks.__getitem__, keys), references, strict=True)
                notes = [None if m.passed else {**m._asdict(), "reference": reference} for m, reference in rows]
                columns["log_extra"](f"rejected/{self.name}", notes)
            return [value(marks[key]) for key in keys]

        function.__name__ = self.name
        return function

    def _with(self, other: "Verifier", word: str, choose: Callable[[list[Mark]], Mark]) -> "Verifier":
        self.test()
        other.test()
        name, needs = f"{self.name}_{word}_{other.name}", self.needs_reference or other.needs_reference
        return Verifier(lambda *reply: choose([self(*reply), other(*reply)]), name, needs_reference=needs)


def verifier(check: Any = None, *, accepts: Sequence[Example] = (), rejects: Sequence[Example] = ()) -> Any:
    """A decorator that makes a Verifier of a function, or adds examples to one."""
    if check is None:
        return partial(verifier, accepts=accepts, rejects=rejects)
    made = check if isinstance(check, Verifier) else Verifier(check)
    return replace(made, accepts=(*made.accepts, *accepts), rejects=(*made.rejects, *rejects))


def conversation(prompt: Any, completion: Any) -> list[Message]:
    asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    answered = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
    return [*asked, *answered]


def final_text(trajectory: Trajectory) -> str:
    said = [turn.get("content") for turn in trajectory if turn.get("role", "assistant") == "assistant"]
    return str(said[-1] or "").strip() if said else ""


def final_texts(columns: Mapping[str, Any]) -> list[str]:
    """From a reward function's keywords, each completion's `final_text`, knowing where its thought ends."""
    texts = [final_text(conversation([], completion)) for completion in columns["completions"]]
    answers = columns.get("completion_answers") or [None] * len(texts)
    return [separated(text, answer and answer.strip()) for text, answer in zip(texts, answers, strict=True)]


def tool_calls(trajectory: Trajectory) -> list[tuple[str, dict[str, Any]]]:
    """Each call's name and arguments, in order."""
    calls = (call.get("function", call) for turn in trajectory for call in turn.get("tool_calls") or ())
    return [(call["name"], call["arguments"]) for call in calls]


def _rank(mark: Mark) -> tuple[int, float]:
    return {False: 0, None: 1, True: 2}[mark.passed], mark.score or 0


def is_reference(reply: str, reference: Any) -> bool:
    """But for case, spacing and a closing full stop."""
    return folded(reply).removesuffix(".") in {folded(right).removesuffix(".") for right in right_replies(reference)}
